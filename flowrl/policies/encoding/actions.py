"""Between a policy's actions, which are always one array, and an env's."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import TypeAlias

import gymnasium as gym
import numpy as np

from flowrl.envs.spaces import (
    NO_BOUND,
    SUPPORTED,
    Space,
    choice_sizes,
    is_supported,
    leaf_spaces,
    map_space,
    middle_and_half_range,
)
from flowrl.errors import ConfigError
from flowrl.trees import Array, Tree, map_leaves

logger = logging.getLogger("flowrl")

_Leaf: TypeAlias = gym.spaces.Box | gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary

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

    def __init__(self, space: Space) -> None:
        leaves = [leaf for _, leaf in leaf_spaces(space)]
        if not leaves or not is_supported(space):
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
        starts = {False: 0, True: len(self.choices)}

        def decoder(leaf: _Leaf) -> Callable[[Array], Array]:
            is_box = isinstance(leaf, gym.spaces.Box)
            entries = slice(starts[is_box], starts[is_box] + math.prod(shape := leaf.shape or ()))
            starts[is_box], values = entries.stop, _to_values(leaf)
            return lambda actions: values(actions[:, entries]).astype(leaf.dtype).reshape(-1, *shape)

        self._decoders = map_space(decoder, space)

    def decode(self, actions: Array) -> Tree:
        """Takes one action for each env. For a Dict or a Tuple it returns one array for each leaf."""
        space = self.space
        if self._start is not None:
            return actions.astype(space.dtype) + self._start if self._start else actions.astype(space.dtype)
        if callable(self._decoders):
            return self._decoders(actions)
        return map_leaves(lambda decode: decode(actions), self._decoders)


def _to_values(space: _Leaf) -> Callable[[Array], Array]:
    """What makes the env's values of one leaf's entries in the flat action."""
    if not isinstance(space, gym.spaces.Box):
        start = np.ravel(getattr(space, "start", 0))
        return lambda entries: entries.astype(np.int64) + start
    low, high = space.low.ravel(), space.high.ravel()
    middle, half_range = middle_and_half_range(low, high)

    def scale(entries: Array) -> Array:
        scaled = middle + entries * half_range
        clipped: Array = np.minimum(np.maximum(scaled if low.dtype.kind == "f" else np.rint(scaled), low), high)
        return clipped

    return scale


def warn_of_bounds(policy: str, space: Space) -> None:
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


def require_discrete(space: Space) -> None:
    """Refuses the spaces whose actions cannot each have a value of their own."""
    if not isinstance(space, gym.spaces.Discrete):
        raise ConfigError(f"Q-learning needs Discrete actions, but the env has {space}; try ppo or appo")


def require_bounded(space: Space, *, or_discrete: bool = False) -> None:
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
