"""Reads action masks from an env's infos, and checks that they leave something to choose."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping

import gymnasium as gym
import numpy as np

from flowrl.envs.notices import EnvContractError
from flowrl.envs.spaces import Space, choice_sizes, mask_size
from flowrl.errors import quoted
from flowrl.trees import Array, Tree

MASK_KEY = "action_mask"
STUCK_REMEDY = "allow at least one option of each choice, or end the episode there"
_NOT_BINARY = "an action_mask holds values other than 0 and 1"
_BINARY_REMEDY = "give only 0 and 1: 1 for an allowed action and 0 for any other, not indices or logits"

logger = logging.getLogger("flowrl")


def flatten_mask(mask: Tree, rows: tuple[int, ...] = (), *, strict: bool = False) -> Array:
    """Joins a mask's parts, in key order, after the leading axes `rows`. A part that is None is left out.

    Unless `strict`, counts such as the cards in a hand pass too, and allow every action that is not 0.
    """
    if isinstance(mask, Mapping):
        mask = tuple(mask[key] for key in sorted(mask))
    if isinstance(mask, tuple) or (isinstance(mask, list) and not rows and not all(map(np.isscalar, mask))):
        parts = [flatten_mask(part, rows, strict=strict) for part in mask if part is not None]
        return np.concatenate(parts, axis=-1) if parts else np.zeros((*rows, 0), bool)
    given = np.asarray(mask)
    allowed = given.astype(bool)
    # Comparing the bytes is the quick way, and misses only a negative zero.
    if given.dtype != bool and allowed.astype(given.dtype).tobytes() != given.tobytes() and np.any(allowed != given):
        if (
            strict
            or given.dtype.kind not in "iuf"
            or not np.all((given >= 0) & (given == np.floor(given)) & (given < np.inf))
        ):
            raise EnvContractError(f"{_NOT_BINARY}: {quoted(given.tolist())}", _BINARY_REMEDY)
        _warn_of_counts()
    return allowed.reshape(*rows, -1)


@functools.cache
def _warn_of_counts() -> None:
    logger.warning("%s, so each action above 0 counts as allowed; %s", _NOT_BINARY, _BINARY_REMEDY)


def check_mask_size(size: int, action_space: Space, source: str = "info['action_mask']") -> None:
    wanted = mask_size(action_space)
    if not wanted:
        raise EnvContractError(
            f"the env gives {source}, but {action_space} has no discrete actions to mask", "remove it"
        )
    if size != wanted:
        raise EnvContractError(
            f"{source} has {size} entries, but {action_space} needs {wanted}: one for each option of each choice"
        )


class InfoMasks:
    """The masks that go with some envs' latest observations. The first reset decides whether there are any.

    Attributes:
        current: [envs, mask size], or None for envs that give no masks. It is overwritten at each step.
    """

    def __init__(self, action_space: Space, count: int) -> None:
        self.current: Array | None = None
        self._space = action_space
        self._shape = count, mask_size(action_space)
        self._decided = False

    def read(self, index: int, mask: Tree, *, final: bool = False) -> None:
        """Takes one env's mask, or None if its info had none."""
        if not self._decided:
            self._decided, self.current = True, None if mask is None else np.ones(self._shape, bool)
        if self.current is not None:
            self.current[index] = self.parse(mask, final=final)
        elif mask is not None:
            raise EnvContractError(
                "the env gave info['action_mask'], but not at its first reset()", "give one with every observation"
            )

    def read_batch(self, masks: Array) -> None:
        """Takes an array with a mask for every env."""
        if masks.shape[:1] != self._shape[:1] and masks.shape != (self._shape[0] * self._shape[1],):
            raise EnvContractError(f"the action masks have the shape {masks.shape}, but need the shape {self._shape}")
        flat = flatten_mask(masks, self._shape[:1])
        if self.current is None or flat.shape != self._shape or not flat.size:
            self.read(0, flat[0])  # It takes the first mask, or says what is wrong.
        if self.current is not None:
            self.current[...] = flat

    def parse(self, mask: Tree, *, final: bool) -> Array:
        """One mask as a flat array. Nothing is chosen at a final observation, so that may go without."""
        if mask is None:
            if not final:
                raise EnvContractError(
                    "info['action_mask'] is missing, though the env's first reset() gave one",
                    "give one with every observation but an episode's last",
                )
            return np.ones(self._shape[1], bool)
        flat = flatten_mask(mask)
        if len(flat) != self._shape[1] or not len(flat):
            check_mask_size(len(flat), self._space)
        return flat


class Choices:
    """An action space's discrete choices, and the masks on them from an observation and from its info.

    Attributes:
        sizes: The options of each choice.
        in_observation: Whether observations carry a mask.
    """

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.sizes = choice_sizes(action_space)
        self.in_observation = isinstance(observation_space, gym.spaces.Dict) and MASK_KEY in observation_space.spaces
        self._starts = np.cumsum([0, *self.sizes[:-1]])

    def allowed(self, obs: Tree, mask: Array | None, rows: int) -> Array | None:
        """What both sources allow, for a batch of observations. None if there is no mask."""
        if not self.in_observation:
            return mask
        own = flatten_mask(obs[MASK_KEY], (rows,))
        return own if mask is None else own & mask

    def stuck(self, allowed: Array) -> Array:
        """The rows in which some choice has no option left."""
        return ~np.asarray(np.logical_or.reduceat(allowed, self._starts, axis=-1).all(axis=-1))

    def check(self, obs: Tree, mask: Array | None, acting: Array, worker: int, step: int | Array) -> None:
        """Raises if one of the `acting` envs has no action. `step` is one number, or one for each env."""
        allowed = self.allowed(obs, mask, len(acting))
        if allowed is not None and (stuck := self.stuck(allowed) & acting).any():
            env = int(stuck.argmax())
            raise ValueError(
                f"the action_mask of env {env} allows no action at step {np.broadcast_to(step, len(acting))[env]} of "
                f"worker {worker}; {STUCK_REMEDY}"
            )
