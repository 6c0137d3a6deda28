"""A whole dataset in memory, as flat arrays in a policy's terms."""

from __future__ import annotations

import math
from collections.abc import Iterator

import gymnasium as gym
import numpy as np

from flowrl.datasets.dataset import Dataset
from flowrl.datasets.episodes import StoredEpisode, choices_of, leaves_with_spaces
from flowrl.envs.factory import Spaces
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.previous import Previous
from flowrl.envs.spaces import leaf_spaces, map_space, middle_and_half_range
from flowrl.errors import ConfigError
from flowrl.limits import check_memory
from flowrl.policies.encoding.actions import ActionDecoder
from flowrl.policies.moments import Moments
from flowrl.trees import Array, Tree, map_leaves, named_leaves

_MOMENT_VALUES = 2**16
"""Moments are taken of about this many values at a time, so that their float64 copies stay small."""


class EpisodeTable:
    """Episodes one after another. Each has one observation more than steps, and every observation is held once.

    Step t of episode e is row `starts[e] + t`, and its observation is at `starts[e] + t + e`.

    Args:
        dataset: What to load.
        spaces: The env's own, which actions are scaled by and all values are checked against.
        observe_previous: Whether observations get the previous action and reward.
        clip_rewards: Whether rewards are cut off at -1 and 1.

    Attributes:
        starts: [episodes + 1], each episode's first row, and then the number of rows.
        terminated: [episodes], the flag of each one's last step.
        truncated: Likewise.
        masks: One for each observation, or None if the infos had none.
    """

    def __init__(self, dataset: Dataset, spaces: Spaces, *, observe_previous: bool, clip_rewards: bool) -> None:
        self._previous = Previous(*spaces) if observe_previous else None
        self._decoder = decoder = ActionDecoder(spaces.action_space)
        seen = spaces.observation_space if self._previous is None else self._previous.observation_space
        steps, slots = dataset.steps, dataset.steps + dataset.episodes
        slot_bytes = sum(math.prod(leaf.shape) * _held_dtype(leaf).itemsize for _, leaf in leaf_spaces(seen))
        needed = slots * slot_bytes + steps * 4 * (2 + math.prod(decoder.shape))
        check_memory(f"the {steps:,} steps of {dataset!r}", needed, "train on a part of it")
        self.obs: Tree = map_space(lambda leaf: np.empty((slots, *leaf.shape), _held_dtype(leaf)), seen)
        self.action: Array = np.empty((steps, *decoder.shape), np.float32 if decoder.continuous else np.int32)
        self.reward: Array = np.empty(steps, np.float32)
        self.masks: Array | None = None
        self.starts: Array = np.zeros(dataset.episodes + 1, np.int64)
        self.terminated: Array = np.zeros(dataset.episodes, bool)
        self.truncated: Array = np.zeros(dataset.episodes, bool)
        for number, episode in enumerate(dataset.read(spaces)):
            if not number and episode.masks is not None:
                self.masks = np.empty((slots, decoder.mask_size), bool)
            if (episode.masks is None) != (self.masks is None):
                state = "is missing, though episode 0 has it" if episode.masks is None else "is missing in episode 0"
                raise ConfigError(f"{dataset!r}, episode {number}: infos/{MASK_KEY} {state}")
            self._put(number, episode)
        if clip_rewards:
            self.reward.clip(-1, 1, out=self.reward)

    def returns_to_go(self, gamma: float) -> Array:
        """For each row, the discounted sum of the rewards from there to its episode's end."""
        returns = np.empty_like(self.reward)
        for rows in self._episode_rows():
            returns[rows] = _discounted_sums(self.reward[rows][::-1], gamma)[::-1]
        return returns

    def moments(self, name: str, gamma: float | None) -> Moments:
        """The statistics that workers would have taken for a normalizer: `return`, or an observation's leaf."""
        parts: Iterator[Array]
        if name == "return":
            assert gamma is not None
            parts = (_discounted_sums(self.reward[rows], gamma) for rows in self._episode_rows())
            total = Moments.empty()
        else:
            leaf = dict(named_leaves(self.obs, "obs"))[name]
            parts, total = self._acted_on(leaf), Moments.empty(leaf.shape[1:])
        for part in parts:
            total = total.merge(Moments.of(part))
        return total

    def _episode_rows(self) -> Iterator[slice]:
        return map(slice, self.starts[:-1], self.starts[1:])

    def _acted_on(self, leaf: Array) -> Iterator[Array]:
        most = max(1, _MOMENT_VALUES // max(1, leaf[0].size))
        for number, rows in enumerate(self._episode_rows()):
            own = leaf[rows.start + number : rows.stop + number]
            yield from (own[start : start + most] for start in range(0, len(own), most))

    def _put(self, number: int, episode: StoredEpisode) -> None:
        start, steps = int(self.starts[number]), len(episode.rewards)
        self.starts[number + 1] = stop = start + steps
        slots = slice(start + number, stop + number + 1)
        observations = episode.observations
        if self._previous is not None:
            action = np.zeros((steps + 1, self._previous.size), np.float32)
            action[1:] = self._previous.encode(episode.actions) if steps else 0
            observations = self._previous.add(observations, action, np.append(0.0, episode.rewards)[:, None])
        map_leaves(lambda held, own: np.copyto(held[slots], own, casting="unsafe"), self.obs, observations)
        if self.masks is not None:
            self.masks[slots] = episode.masks
        if steps:
            self.action[start:stop] = self._as_drawn(episode.actions)
            self.reward[start:stop] = episode.rewards
            self.terminated[number], self.truncated[number] = episode.terminations[-1], episode.truncations[-1]

    def _as_drawn(self, actions: Tree) -> Array:
        """The policy's actions that `ActionDecoder` turns into these."""
        decoder = self._decoder
        parts = [choices_of(decoder.space, actions)] if decoder.choices else []
        for _, box, leaf in leaves_with_spaces(decoder.space, actions):
            if isinstance(box, gym.spaces.Box):
                middle, half_range = middle_and_half_range(box.low.astype(np.float64), box.high.astype(np.float64))
                scaled = (leaf.clip(box.low, box.high) - middle) / np.where(half_range > 0, half_range, 1)
                parts.append(scaled.reshape(len(leaf), -1))
        return np.concatenate(parts, axis=1).reshape(-1, *decoder.shape)


def _held_dtype(space: gym.Space[Array]) -> np.dtype:
    """Networks take float32, so float64 would only double the memory."""
    return np.dtype(np.float32 if space.dtype == np.float64 else space.dtype)


def _discounted_sums(rewards: Array, gamma: float) -> Array:
    """sums[t] = rewards[t] + gamma * sums[t - 1]. Each pass doubles the number of terms."""
    sums, span = rewards.astype(np.float64), 1
    while span < len(sums):
        sums[span:] += gamma**span * sums[:-span]
        span *= 2
    return sums
