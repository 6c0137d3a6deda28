"""EnvPool's tasks, as Gymnasium vector envs."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import batch_space

from flowrl.envs.interfaces import EnvKwargs, ResetResult, VectorStepResult
from flowrl.errors import ConfigError, suggest
from flowrl.trees import Tree

PREFIX = "envpool/"


class PoolTask:
    """Makes vector envs of the task that `envpool/<its id>` names."""

    def __init__(self, env_id: str) -> None:
        import envpool

        self.id = env_id
        if env_id.removeprefix(PREFIX) not in (tasks := envpool.list_all_envs()):
            raise ConfigError(f"unknown env {env_id!r}; {suggest(env_id, [PREFIX + task for task in tasks])}")

    def __call__(self, num_envs: int, **kwargs: object) -> gym.vector.VectorEnv:
        for name in ("batch_size", "seed"):
            if name in kwargs:
                raise ConfigError(f"{self.id}: flowrl sets {name} itself, so it cannot be among the env's kwargs")
        return _Pool(self.id.removeprefix(PREFIX), num_envs, kwargs)


class _Pool(gym.vector.VectorEnv):
    def __init__(self, task: str, count: int, kwargs: EnvKwargs) -> None:
        import envpool

        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.num_envs = count
        self._task = task
        self._kwargs = {"num_threads": 1, **kwargs}  # Each worker has one core.
        self._pool: Any = None
        spec = envpool.make_spec(task, **self._kwargs)
        with _without_precision_warnings():
            self.single_observation_space = spec.gymnasium_observation_space
            self.single_action_space = spec.gymnasium_action_space
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)

    def reset(self, *, seed: int | None = None, options: object = None) -> ResetResult:
        import envpool

        with _without_precision_warnings():  # A pool makes its own spaces at its first reset.
            if seed is not None or self._pool is None:  # It takes a seed only when it is made.
                self.close_extras()
                self._pool = envpool.make_gymnasium(self._task, num_envs=self.num_envs, seed=seed or 0, **self._kwargs)
            obs, info = self._pool.reset()
        return obs, info

    def step(self, actions: Tree) -> VectorStepResult:
        returned: VectorStepResult = self._pool.step(actions)
        return returned

    def close_extras(self, **kwargs: object) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()


@contextlib.contextmanager
def _without_precision_warnings() -> Iterator[None]:
    """EnvPool gives its float32 spaces float64 bounds, which the user can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*precision lowered by casting")
        yield
