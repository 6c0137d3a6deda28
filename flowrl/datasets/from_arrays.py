"""Makes a dataset of logs that are NumPy arrays, with one row for each step."""

from __future__ import annotations

import itertools
import logging
import math
import operator
from collections.abc import Mapping

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from flowrl.datasets.dataset import Dataset
from flowrl.datasets.episodes import StoredEpisode
from flowrl.datasets.places import DatasetName
from flowrl.datasets.writer import DatasetWriter
from flowrl.envs.factory import Spaces
from flowrl.envs.spaces import Space, map_space, misfits, parts_of
from flowrl.errors import ConfigError
from flowrl.trees import Array, Tree, map_leaves, named_leaves

logger = logging.getLogger("flowrl")

_IN_ORDER = "put the rows of each episode together and in order, with one episode or env after another"


def write_dataset(
    name: DatasetName,
    *,
    obs: Tree,
    action: Tree,
    reward: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None = None,
    next_obs: Tree = None,
    action_mask: ArrayLike | None = None,
    action_space: Space,
    observation_space: Space | None = None,
) -> Dataset:
    """Writes N logged steps as a new Minari dataset.

    Each array has one row for each step, and the episodes follow one another. An episode ends at a row that is
    terminated or truncated, and at the last row. If you give `next_obs`, an episode also ends wherever `next_obs`
    differs from the next row's `obs`. Without `next_obs`, the last row of an episode that did not terminate has no
    successor, so that row only supplies the episode's final observation.

    For the logs of a vector env, put one env's rows after another's, and set `truncated` at each env's last row. Leave
    out the rows in which an env was only reset, and give each episode's real final observation as its last `next_obs`.

    Observations and actions may be of any space that flowrl supports. The keys of a Dict must be text without a slash.
    Images are stored byte for byte, without compression.

    Args:
        name: A Minari id, such as `"plant/logs-v0"`, or the path of a new folder.
        obs: [N, ...], the observations from which the actions were chosen. For a Dict or a Tuple space, give a dict or
            a tuple of arrays.
        action: [N, ...], the actions in the env's own units, as they were applied.
        reward: [N], the reward for each step.
        terminated: [N], whether the step reached a state after which no reward can follow.
        truncated: [N], whether a time limit or the end of a recording cut the episode off after the step.
        next_obs: [N, ...], the observations that the steps led to, in the same form as `obs`.
        action_mask: [N, options], which actions were allowed at each step.
        action_space: The Gymnasium space of the actions. A policy that learns from the dataset keeps to its bounds.
        observation_space: The Gymnasium space of the observations. By default, a `uint8` array is taken for pixels, and
            any other array for an unbounded Box. Give the space if observations are discrete.

    Returns:
        The new `Dataset`.

    Raises:
        ConfigError: A dataset of that name exists, or an array does not fit its space or holds a NaN. Nothing is
            written in that case.
    """
    spaces = Spaces(_space_of(obs) if observation_space is None else observation_space, action_space)
    for argument, space in spaces._asdict().items():
        if not isinstance(space, gym.Space):
            raise ConfigError(f"write_dataset: {argument} must be a Gymnasium space, not {type(space).__name__}")
    reward = _array("reward", reward)
    if reward.shape[1:] not in ((), (1,)):  # Flattened as they are, the rows of several envs would alternate.
        raise ConfigError(
            f"write_dataset: reward has the shape {reward.shape}, but needs one row for each step; {_IN_ORDER}, "
            "and set truncated at each env's last row"
        )
    if not (rows := reward.size):
        raise ConfigError("write_dataset: reward is empty, so there is no step to write")
    rewards, terminations = _column("reward", reward, rows), _column("terminated", terminated, rows) != 0
    truncations = np.zeros(rows, bool) if truncated is None else _column("truncated", truncated, rows) != 0
    obs, action = _rows("obs", spaces[0], obs, rows), _rows("action", spaces[1], action, rows)
    masks = None if action_mask is None else _array("action_mask", action_mask)
    if masks is not None and (masks.ndim != 2 or len(masks) != rows):
        raise ConfigError(f"write_dataset: action_mask has the shape {masks.shape}, but needs ({rows}, options)")
    ends = terminations | truncations
    ends[-1] = True
    if next_obs is not None:
        next_obs = _rows("next_obs", spaces[0], next_obs, rows)
        ends[:-1] |= _gaps(obs, next_obs, ends)

    def episode(start: int, stop: int) -> StoredEpisode:
        last, dropped = stop - 1, next_obs is None and not terminations[stop - 1]
        own = slice(start, stop - dropped)
        final = obs if next_obs is None else next_obs  # No value is taken of a terminal observation, so any will do.
        observations = map_leaves(lambda now, after: np.concatenate([now[own], after[last:stop]]), obs, final)
        cut = truncations[own].copy()
        cut[-1:] = truncations[last]
        allowed = None
        if masks is not None:
            allowed = np.concatenate([masks[own], masks[last:stop] if dropped else np.ones_like(masks[:1])])
        actions = map_leaves(operator.itemgetter(own), action)
        return StoredEpisode(observations, actions, rewards[own], terminations[own], cut, allowed)

    with DatasetWriter(name, spaces, keep_partial=False) as writer:
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(ends) + 1).tolist()]):
            if len((one := episode(start, stop)).rewards):
                try:
                    writer.add(one)
                except ConfigError as error:
                    raise ConfigError(f"{error} (the episode begins at row {start})") from None
        if not writer.episodes:
            raise ConfigError("write_dataset: no row has a successor; give next_obs, or episodes of two rows or more")
    return Dataset(name)


def _gaps(obs: Tree, next_obs: Tree, ends: Array) -> Array:
    """For each row but the last, whether its episode breaks off although it has no flag."""
    gaps = np.zeros(len(ends) - 1, bool)
    for (_, now), (_, after) in zip(named_leaves(obs), named_leaves(next_obs), strict=True):
        if now.dtype.kind == after.dtype.kind == "f":  # Logs may hold one of the two in less precision.
            narrower = min(now.dtype, after.dtype, key=lambda dtype: dtype.itemsize)
            now, after = now.astype(narrower, copy=False), after.astype(narrower, copy=False)
        gaps |= (now[1:] != after[:-1]).any(axis=tuple(range(1, now.ndim)))
    gaps &= ~ends[:-1]
    if gaps.sum() > len(ends) / 2:
        logger.warning(
            "write_dataset: in %d of %d rows next_obs is not the next row's obs, so an episode ends at each of them, "
            "and n-step returns, returns-to-go and sequences end there too; %s",
            gaps.sum(),
            len(ends),
            _IN_ORDER,
        )
    return gaps


def _array(name: str, values: ArrayLike) -> Array:
    try:
        return np.asarray(values)
    except ValueError:
        raise ConfigError(
            f"write_dataset: {name} is ragged; each row needs the same shape. np.concatenate joins a list of episodes"
        ) from None


def _space_of(obs: Tree) -> Space:
    if isinstance(obs, Mapping):
        return gym.spaces.Dict({key: _space_of(part) for key, part in obs.items()})
    if isinstance(obs, tuple):
        return gym.spaces.Tuple(map(_space_of, obs))
    array = _array("obs", obs)
    if array.dtype == np.uint8:
        return gym.spaces.Box(0, 255, array.shape[1:], np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, array.shape[1:], np.float32)


def _column(name: str, values: ArrayLike, rows: int) -> Array:
    array = _array(name, values)
    if array.shape not in ((rows,), (rows, 1)):
        raise ConfigError(f"write_dataset: {name} has the shape {array.shape}, but needs the shape ({rows},)")
    if name != "reward" and not (binary := np.isin(array, (0, 1))).all():
        row = int(binary.argmin())
        raise ConfigError(f"write_dataset: {name} holds {array.item(row)!r} at row {row}, but must be true or false")
    return array.reshape(rows)


def _rows(name: str, space: Space, tree: Tree, rows: int) -> Tree:
    if parts_of(space) is None and math.prod(shape := space.shape or ()) == 1:
        array = _array(name, tree)  # One number for each row may be a column or a plain list, as a reward may.
        tree = array.reshape(rows, *shape) if array.shape in ((rows,), (rows, 1)) else array
    for _, misfit in misfits(space, tree, name, (rows,)):
        raise ConfigError(f"write_dataset: {misfit}, since reward has {rows} rows")
    return map_space(lambda _, leaf: np.asarray(leaf), space, tree)
