"""One logged episode, and the checks that it passes when it is written and when it is read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from flowrl.envs.factory import Spaces
from flowrl.envs.masks import MASK_KEY, Choices, flatten_mask
from flowrl.envs.notices import EnvContractError
from flowrl.envs.spaces import LeafSpace, Space, bounds, leaf_spaces, map_space, mask_size, misfits
from flowrl.errors import ConfigError
from flowrl.trees import Array, Tree, named_leaves

BOUND_TOLERANCE = 1e-5
"""An action may pass its Box's bound by this share of the bound's size, as rounding can make it do."""

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MASK_FIELD = f"infos/{MASK_KEY}"


class StoredEpisode(NamedTuple):
    """T steps, in the env's own units, under Minari's names. One whose last step has neither flag was cut off.

    Attributes:
        observations: [T + 1, ...] in each leaf, with the final observation last.
        actions: [T, ...] in each leaf, as the env got them.
        rewards: [T].
        terminations: [T].
        truncations: [T].
        masks: [T + 1, mask size], the `action_mask` of each observation's info, if the env gave any.
    """

    observations: Tree
    actions: Tree
    rewards: Array
    terminations: Array
    truncations: Array
    masks: Tree = None


def checked(episode: StoredEpisode, spaces: Spaces, where: str) -> StoredEpisode:
    """The episode as arrays, with each leaf in its space's dtype and the masks flat.

    Raises:
        ConfigError: It does not fit the spaces, or holds a NaN. The message begins with `where` and names the field.
    """
    try:
        return _checked(episode, spaces)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None


def choices_of(space: Space, actions: Tree) -> Array:
    """The discrete entries of T actions, each counted from 0, as [T, choices]."""
    parts = [
        (leaf.astype(np.int64) - bounds(own)[0]).reshape(len(leaf), -1)
        for _, own, leaf in leaves_with_spaces(space, actions)
        if not isinstance(own, gym.spaces.Box)
    ]
    return np.concatenate(parts, axis=1)


def leaves_with_spaces(space: Space, tree: Tree, path: str = "") -> Iterator[tuple[str, LeafSpace, Array]]:
    """Each leaf's path, space and values, in key order."""
    leaves = named_leaves(map_space(lambda _, leaf: np.asarray(leaf), space, tree))
    return ((name, own, leaf) for (name, own), (_, leaf) in zip(leaf_spaces(space, path), leaves, strict=True))


def _checked(episode: StoredEpisode, spaces: Spaces) -> StoredEpisode:
    rewards = _numbers("rewards", episode.rewards)
    if rewards.ndim == 0 or rewards.size != len(rewards):
        raise ConfigError(f"rewards has the shape {rewards.shape}, but needs one number for each step")
    steps = len(rewards)
    observations = _in_space("observations", spaces.observation_space, episode.observations, steps + 1, steps)
    actions = _in_space("actions", spaces.action_space, episode.actions, steps, steps)
    for path, space, leaf in leaves_with_spaces(spaces.action_space, actions, "actions"):
        _check_bounds(path, space, leaf)
    flags = _flags("terminations", episode.terminations, steps), _flags("truncations", episode.truncations, steps)
    whole = StoredEpisode(observations, actions, rewards.reshape(steps), *flags, _masks(episode.masks, spaces, steps))
    _check_allowed(whole, spaces)
    return whole


def _numbers(path: str, values: Tree) -> Array:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ConfigError(f"{path} is ragged") from None
    if array.dtype.kind not in "biuf":
        raise ConfigError(f"{path} holds {array.dtype} values, which are not numbers")
    # The least and the greatest show a NaN too, and need no array of the data's size.
    if array.dtype.kind == "f" and array.size and not max(-float(array.min()), float(array.max())) <= _FLOAT32_MAX:
        bad = ~(np.abs(array.astype(np.float64)) <= _FLOAT32_MAX)
        raise _at_first(path, array, bad, "networks need finite numbers that fit float32")
    return array


def _in_space(field: str, space: Space, tree: Tree, rows: int, steps: int) -> Tree:
    for _, misfit in misfits(space, tree, field, (rows,)):
        raise ConfigError(f"{misfit}; the episode has {steps} rewards, so it needs {rows} {field}")
    paths = iter(leaf_spaces(space, field))

    def convert(own: LeafSpace, leaf: Tree) -> Array:
        array = _numbers(path := next(paths)[0], leaf)
        if not isinstance(own, gym.spaces.Box):  # An observation outside its Box is common, and does no harm.
            _check_bounds(path, own, array)
        converted = array.astype(own.dtype, copy=False)
        if converted is not array and converted.dtype.kind != "f" and (changed := converted != array).any():
            raise _at_first(path, array, changed, f"its space holds {own.dtype} values")
        return converted

    return map_space(convert, space, tree)


def _check_bounds(path: str, space: LeafSpace, values: Array) -> None:
    low, high = bounds(space)
    if values.dtype.kind == "f" and isinstance(space, gym.spaces.Box):
        low, high = low.astype(np.float64), high.astype(np.float64)
        low, high = low - BOUND_TOLERANCE * (1 + np.abs(low)), high + BOUND_TOLERANCE * (1 + np.abs(high))
    if (outside := (values < low) | (values > high)).any():
        advice = "; store actions as the env applied them, after any clipping" * isinstance(space, gym.spaces.Box)
        raise _at_first(path, values, outside, f"that is outside {space}{advice}")


def _flags(field: str, values: Tree, steps: int) -> Array:
    array = _numbers(field, values)
    if array.size != steps:
        raise ConfigError(f"{field} has the shape {array.shape}, but the episode has {steps} rewards")
    flags: Array = array.reshape(steps) != 0
    if flags[:-1].any():
        raise ConfigError(f"{field} is set at step {flags.argmax()}, but the episode goes on for {steps} steps")
    return flags


def _masks(masks: Tree, spaces: Spaces, steps: int) -> Array | None:
    if masks is None:
        return None
    wanted = (steps + 1, mask_size(spaces.action_space))
    parts = [_numbers(path, leaf) for path, leaf in named_leaves(masks, _MASK_FIELD)]
    if any(part.shape[:1] != wanted[:1] for part in parts) or sum(part[0].size for part in parts) != wanted[1]:
        raise ConfigError(
            f"{_MASK_FIELD} has the shape {' and '.join(str(part.shape) for part in parts)}, but needs the shape "
            f"{wanted}: for each observation, one entry for each option of {spaces.action_space}"
        )
    try:
        return flatten_mask(masks, wanted[:1])
    except EnvContractError:
        raise ConfigError(f"{_MASK_FIELD} holds values other than 0 and 1") from None


def _check_allowed(episode: StoredEpisode, spaces: Spaces) -> None:
    """A masked action has no probability, so no loss on it would mean anything."""
    choices, steps = Choices(*spaces), len(episode.rewards)
    allowed = choices.allowed(episode.observations, episode.masks, steps + 1) if choices.sizes and steps else None
    if allowed is None or allowed.shape[1] != sum(choices.sizes):  # The policy refuses a mask of another size.
        return
    options = choices_of(spaces.action_space, episode.actions) + np.cumsum([0, *choices.sizes[:-1]])
    if (forbidden := ~np.take_along_axis(allowed[:-1], options, axis=1).all(axis=1)).any():
        raise ConfigError(
            f"actions has an action at step {forbidden.argmax()} that the step's {MASK_KEY} forbids; "
            "if the masks were only advice, store the episodes without them"
        )


def _at_first(path: str, values: Array, bad: Array, reason: str) -> ConfigError:
    index = np.unravel_index(bad.argmax(), bad.shape)
    return ConfigError(f"{path} holds {values[index]} at step {index[0] if index else 0}; {reason}")
