"""Rollout workers that need no env and no network."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from flowrl.batch import DEFAULT_POLICY
from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.resource import Payload
from flowrl.errors import ConfigError, check_count
from flowrl.policies.weights import Weights
from flowrl.rollout.episodes import Episode
from flowrl.rollout.group import ENV_PARAMS_KEY, Fragments, WorkerGroup
from flowrl.runtime.executor import as_executor
from flowrl.testing.batches import CountingEnvs
from flowrl.testing.learner import FakePolicy
from flowrl.trees import State


class FakeWorkers(WorkerGroup):
    """Stands in for `RolloutWorkers`, without an env or a network. Each worker makes the fragments of `fake_batches`.

    A fragment records the version of the weights that its worker had, and episodes carry the env params in their
    `info`. A worker raises `AssertionError` if it is sent anything but finite `Weights`, or weights that are older than
    those it has.

    >>> from flowrl import BroadcastWeights, ParallelRollouts, SyncGather, Take, TrainOneStep
    >>> from flowrl.testing import FakeLearner
    >>> learner = FakeLearner()
    >>> workers = FakeWorkers(learner.policy, num_workers=2)
    >>> plan = ParallelRollouts(workers, fragment_length=4) | SyncGather() | TrainOneStep(learner)
    >>> [result.weights_lag for result in plan | BroadcastWeights(learner, workers) | Take(4)]
    [0, 1, 0, 1]

    Args:
        policy: The `policy` of a `FakeLearner`. It may be left out if no stage sends the workers weights.
        num_workers: The number of workers.
        envs_per_worker: The number of columns in each fragment.
        episode_length: The number of steps in an episode of each worker's first env. Each further env takes one more.
        executor: `"inline"`, `"ray"` or an executor.
        name: The resource's name.

    Attributes:
        env_steps: The number of steps that all the workers together have made.
        env_params: The values that `set_env_params` has been given.

    Raises:
        ConfigError: `policy` is not a fake learner's, or a count is below 1.
    """

    policy: FakePolicy

    def __init__(
        self,
        policy: FakePolicy | None = None,
        *,
        num_workers: int = 2,
        envs_per_worker: int = 2,
        episode_length: int = 5,
        executor: str | Executor = "inline",
        name: str = "workers",
    ) -> None:
        if not isinstance(policy, FakePolicy | None):
            raise ConfigError(f"FakeWorkers takes a FakeLearner's .policy, not {type(policy).__name__}")
        super().__init__(name, count=check_count(name, "num_workers", num_workers), executor=as_executor(executor))
        self.policy = policy or FakePolicy(DEFAULT_POLICY)
        self.envs_per_worker = self.columns = check_count(name, "envs_per_worker", envs_per_worker)
        self.episode_length = check_count(name, "episode_length", episode_length)
        self.env_steps = 0
        self.env_params: dict[str, object] = {}

    def set_env_params(self, **params: object) -> None:
        """Sends the keyword arguments `params` to the workers, whose episodes then carry them in their `info`."""
        self.env_params = {**self.env_params, **params}
        self._publish_env_params(params)

    def start(self) -> None:
        self.env_steps, self.env_params = 0, {}
        super().start()

    def factory(self) -> Callable[[int, int], _FakeWorker]:
        return functools.partial(_FakeWorker, self.policy.handle(), self.envs_per_worker, self.episode_length)

    def receive(self, message: int) -> None:
        self.env_steps += message

    def get_state(self) -> State:
        return {"env_steps": self.env_steps, "env_params": self.env_params} | self._own_env_params_state()

    def set_state(self, state: State) -> None:
        self.env_steps = state["env_steps"]
        self.set_env_params(**state["env_params"])
        self._restore_own_env_params(state)


class _FakeWorker:
    def __init__(self, policy: FakePolicy, columns: int, episode_length: int, index: int, restart: int) -> None:
        self._envs = CountingEnvs(
            columns=columns, episode_length=episode_length, worker=index, policy=policy.name, restart=restart
        )
        self._weights_key = policy.weights_key
        self._version = 0
        self._params: dict[str, object] = {}

    def receive(self, key: str, value: Payload) -> None:
        if key == ENV_PARAMS_KEY:
            self._params = value
        elif key == self._weights_key:
            if not isinstance(value, Weights):
                raise AssertionError(f"workers take a learner's weights(), not a {type(value).__name__}")
            if not all(np.isfinite(array).all() for array in value.params.values()):
                raise AssertionError(f"the weights of update {value.version} are not finite")
            if value.version < self._version:
                raise AssertionError(f"it has the weights of update {self._version}, and was sent {value.version}")
            self._version = value.version

    def sample(self, length: int) -> Fragments:
        batch = self._envs.sample(length, self._version)
        ended = np.nonzero(batch.terminated | batch.truncated)[1].tolist()
        return Fragments([batch], batch.env_steps, [self._episode(env) for env in ended])

    def evaluate(self, quotas: list[int], greedy: bool, max_episode_steps: int) -> list[Episode]:
        return [self._episode(env) for env, quota in enumerate(quotas) for _ in range(quota)]

    def _episode(self, env: int) -> Episode:
        return self._envs.episode(env)._replace(info=self._params)
