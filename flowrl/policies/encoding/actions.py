"""Between a policy's actions, which are always one array, and an env's."""

from __future__ import annotations

import logging
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from flowrl.envs.spaces import (
    LEAF_KINDS,
    NO_BOUND,
    SUPPORTED,
    choice_sizes,
    leaf_spaces,
    map_space,
    middle_and_half_range,
)
from flowrl.errors import ConfigError

logger = logging.getLogger("flowrl")

WIDE_HALF_RANGE = 1e6
"""A Box that reaches this far from its middle was hardly meant to be explored from end to end."""


class ActionDecoder:
    """Makes the env's actions of a policy's, with the space's own structure, dtypes and shapes.

    A Discrete action is one number, counted from 0. Any other is a flat vector: first the discrete choices,
    each counted from 0, then the entries of the Boxes, both in the order of their keys. For a Box, -1 and 1
    stand for the bounds of each bounded dimension, and the action is clipped to the space.

    Attributes:
        shape: Of one of the policy's actions.
        choices: How many values each discrete choice has.
        continuous: How many entries the Boxes have.
        bounded: Whether all of those have both bounds.
        mask_size: The length of an action mask.
    """

    def __init__(self, space: gym.Space[Any]) -> None:
        leaves = [leaf for _, leaf in leaf_spaces(space)]
        if not leaves or not all(isinstance(leaf, LEAF_KINDS) for leaf in leaves):
            raise ConfigError(f"actions must be {SUPPORTED}, but the env has {space}")
        boxes = [leaf for leaf in leaves if isinstance(leaf, gym.spaces.Box)]
        self.space = space
        self.choices = choice_sizes(space)
        self.continuous = sum(box.low.size for box in boxes)
        self.bounded = all(box.is_bounded() for box in boxes)
        self.mask_size = sum(self.choices)
        width = len(self.choices) + self.continuous
        self.shape: tuple[int, ...] = () if isinstance(space, gym.spaces.Discrete) else (width,)
        self._start = space.start if isinstance(space, gym.spaces.Discrete) else None
        starts = {_Choices: 0, _Range: len(self.choices)}

        def part(leaf: Any) -> _Part:
            kind = _Range if isinstance(leaf, gym.spaces.Box) else _Choices
            made = kind(leaf, starts[kind])
            starts[kind] = made.entries.stop
            return made

        self._parts = map_space(part, space)

    def decode(self, actions: NDArray[Any]) -> Any:
        """Takes one action for each env. For a Dict or a Tuple it returns one array for each leaf."""
        space = self.space
        if self._start is not None:
            return actions.astype(space.dtype) + self._start if self._start else actions.astype(space.dtype)
        if isinstance(self._parts, _Part):
            return self._parts.decode(actions)
        return map_space(lambda _, part: part.decode(actions), space, self._parts)


class _Part:
    """One leaf of the space, and its entries in the flat action."""

    def __init__(self, space: Any, start: int) -> None:
        self.entries = slice(start, start + int(np.prod(space.shape)))
        self._space = space

    def decode(self, actions: NDArray[Any]) -> NDArray[Any]:
        return self._values(actions[:, self.entries]).astype(self._space.dtype).reshape(-1, *self._space.shape)

    def _values(self, entries: NDArray[Any]) -> NDArray[Any]:
        raise NotImplementedError


class _Choices(_Part):
    def _values(self, entries: NDArray[Any]) -> NDArray[Any]:
        values: NDArray[Any] = entries.astype(np.int64) + np.ravel(getattr(self._space, "start", 0))
        return values


class _Range(_Part):
    def __init__(self, space: Any, start: int) -> None:
        super().__init__(space, start)
        self._low, self._high = space.low.ravel(), space.high.ravel()
        self._middle, self._half_range = middle_and_half_range(self._low, self._high)

    def _values(self, entries: NDArray[Any]) -> NDArray[Any]:
        scaled = self._middle + entries * self._half_range
        if self._space.dtype.kind != "f":
            scaled = np.rint(scaled)
        clipped: NDArray[Any] = np.minimum(np.maximum(scaled, self._low), self._high)
        return clipped


def warn_of_bounds(policy: str, space: gym.Space[Any]) -> None:
    """Names the Boxes whose bounds give actions of another size than the env is likely to want."""
    for path, box in leaf_spaces(space, "action_space"):
        if not isinstance(box, gym.spaces.Box):
            continue
        low, high = box.low.ravel().astype(np.float64), box.high.ravel().astype(np.float64)
        unscaled = (low <= -NO_BOUND) | (high >= NO_BOUND)
        if (unscaled & np.isfinite(low) & np.isfinite(high)).any():
            problem = "are so large that they count as none, so actions are not scaled to them, and are of about size 1"
        elif (unscaled & ((low >= 1) | (high <= -1))).any():
            problem = "are open on one side, so actions are not scaled to them, and most will be clipped to the other"
        elif (middle_and_half_range(low, high)[1] >= WIDE_HALF_RANGE).any():
            problem = "are very wide, and actions are scaled to them, so the env will get very large actions"
        else:
            continue
        logger.warning(
            "%s: the bounds of %s, %s, %s; give it the range that the env expects", policy, path, box, problem
        )


def require_discrete(space: gym.Space[Any]) -> None:
    """Refuses the spaces whose actions cannot each have a value of their own."""
    if not isinstance(space, gym.spaces.Discrete):
        raise ConfigError(f"Q-learning needs Discrete actions, but the env has {space}; try ppo or appo")


def require_bounded(space: gym.Space[Any], *, or_discrete: bool = False) -> None:
    """Refuses the spaces that a policy which is trained through a critic's gradient cannot act in."""
    if or_discrete and isinstance(space, gym.spaces.Discrete):
        return
    decoder = ActionDecoder(space)
    if decoder.choices:
        wanted = "Discrete or Box actions" if or_discrete else "Box actions"
        raise ConfigError(
            f"this algorithm needs {wanted}, or Dicts and Tuples of Boxes, but the env has {space}; try ppo or appo"
        )
    if not decoder.bounded:
        raise ConfigError(
            f"this algorithm keeps actions within their bounds, but {space} lacks some; give it finite bounds"
        )
