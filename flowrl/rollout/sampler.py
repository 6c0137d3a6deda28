"""The interface between a worker and its envs."""

from __future__ import annotations

import abc
from collections.abc import Mapping

from flowrl.rollout.episodes import Episode
from flowrl.rollout.group import Fragments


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
    def sample(self, length: int) -> Fragments:
        """Explores for fragments of `length` rows. Each column goes on where its last fragment ended.

        It gives the batches, `env_steps` and `episodes`, and the worker adds the rest. A batch has its `origins`, and
        the env's own rewards, in float32 or float64.
        """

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
