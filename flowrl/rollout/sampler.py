"""The interface between a worker and its envs."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import NamedTuple

from flowrl.batch import Batch
from flowrl.rollout.episodes import Episode


class Sampled(NamedTuple):
    """What a sampler made for one request.

    Attributes:
        batches: The fragments that it completed, each of one policy, with their `origins`. Their rewards are the
            env's own, in float32 or float64.
        env_steps: The envs' real steps.
        episodes: Those that ended, in the order of their ends.
    """

    batches: list[Batch]
    env_steps: int
    episodes: list[Episode]


class Sampler(abc.ABC):
    """Steps one worker's envs with its policies. Episodes run on from call to call, until a `reset`.

    The `Worker` does the rest: seeds, weights, evaluation, reward clipping and the normalizers' statistics.
    """

    @abc.abstractmethod
    def start(self) -> None:
        """Does what is slow, such as starting actors and compiling. `close` follows, even if this raises."""

    @abc.abstractmethod
    def reset(self, seed: int) -> None:
        """Begins a new episode in every env, and forgets those in progress."""

    @abc.abstractmethod
    def sample(self, length: int) -> Sampled:
        """Explores for fragments of `length` rows. Each column goes on where its last fragment ended."""

    @abc.abstractmethod
    def play(self, steps: int, *, greedy: bool) -> list[Episode]:
        """The episodes that end within at most that many steps of each env. Nothing is kept for training."""

    @abc.abstractmethod
    def unfinished(self) -> list[Episode]:
        """Each env's episode in progress, as far as it has got."""

    @abc.abstractmethod
    def set_env_params(self, params: Mapping[str, object]) -> None:
        """Sets attributes that the envs already have."""

    @abc.abstractmethod
    def close(self) -> None: ...
