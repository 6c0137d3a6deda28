"""Holds one env for a worker, on an actor or in its process. Nothing here may load JAX."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from flowrl.dataflow.failure import Failure
from flowrl.envs.factory import EnvFactory
from flowrl.envs.interfaces import Info
from flowrl.envs.multi_agent import MultiAgentEnv
from flowrl.envs.restarts import EnvRestarts
from flowrl.envs.vector import VectorEnv
from flowrl.trees import Array, Tree, map_leaves

Env = TypeVar("Env", bound=VectorEnv | MultiAgentEnv)
Reply = TypeVar("Reply", bound="_Reply")

PARAMS_KEY = "env_params"


class _Reply(Protocol):
    @property
    def is_first(self) -> bool: ...


class EnvReply(NamedTuple):
    """What a remote env gave for one call.

    Attributes:
        obs: One row of the observations' `Layout`.
        mask: The observation's action mask, if the env's infos have them.
        is_first: The observation begins an episode, so the call was no transition.
        info: The chosen keys of an episode's last info.
        packed_info: The step's `info_fields`, if there are any.
    """

    obs: Array
    mask: Array | None
    is_first: bool
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: Info | None = None
    packed_info: Array | None = None


class EnvFailed(NamedTuple):
    """The env's own code raised. It has been closed, and the next `reset` makes a new one."""

    failure: Failure

    def restart_seed(self, restarts: EnvRestarts | None, index: int, step: int) -> int:
        """The seed for that reset. Raises the env's error if `restarts` is None or used up."""
        if restarts is None:
            raise self.failure.to_error()
        return restarts.after_error(f"env {index}", step, self.failure.to_error())


class Host(abc.ABC, Generic[Env, Reply]):
    """Holds one env for a worker: keeps its params, and after an error closes it and makes it again.

    The step after an episode's end ignores its action, and begins the next episode.
    """

    def __init__(
        self, factory: EnvFactory, info_keys: tuple[str, ...], group: str, worker: int, index: int, restart: int
    ) -> None:
        self._factory, self._worker, self._index = factory, worker, index
        self._info_keys = info_keys
        self._label = f"{group}[{index}]"
        self._notices = factory.notices(worker, index)
        self._params: Mapping[str, object] = {}
        self._ended = False
        # A replacement's env is made by its first reset, where an error can be survived.
        self._env: Env | None = None if restart else self._make()

    def receive(self, key: str, params: Mapping[str, object]) -> None:
        """Takes env params, which are all that is published to an env."""
        self._params = params
        if self._env is not None:
            self._set_params(self._env)

    def reset(self, seed: int) -> Reply | EnvFailed:
        try:
            if self._env is None:
                self._env = self._make()
                self._set_params(self._env)
            return self._reset(self._env, seed)
        except Exception as error:
            return self._failed(error, "reset()")

    def step(self, action: Tree) -> Reply | EnvFailed:
        assert self._env is not None
        doing = "reset()" if self._ended else "step()"
        try:
            return self._step(self._env, action)
        except Exception as error:
            return self._failed(error, doing)

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()

    @abc.abstractmethod
    def _make(self) -> Env: ...

    @abc.abstractmethod
    def _reset(self, env: Env, seed: int) -> Reply: ...

    @abc.abstractmethod
    def _step(self, env: Env, action: Tree) -> Reply: ...

    def _set_params(self, env: Env) -> None:
        for name, value in self._params.items():
            env.set_attribute(name, value)

    def _failed(self, error: Exception, doing: str) -> EnvFailed:
        with contextlib.suppress(Exception):  # A broken env may fail to close, too.
            self.close()
        return EnvFailed(Failure.of(error, doing, self._label))


class EnvHost(Host[VectorEnv, EnvReply]):
    """An env with a single agent. Its `step` takes a batch of one action."""

    def _make(self) -> VectorEnv:
        return self._factory.make(1, worker_index=self._worker, first_env_index=self._index)

    def _reset(self, env: VectorEnv, seed: int) -> EnvReply:
        self._obs = env.layout.zeros(1)
        env.reset(seed, self._obs)
        self._ended = False
        return EnvReply(*self._current(env), is_first=True)

    def _step(self, env: VectorEnv, action: Tree) -> EnvReply:
        action = map_leaves(np.array, action)  # It arrives read-only, and some envs write to theirs.
        if self._ended:
            if not env.resets_at_once:
                env.step(action, self._obs)
            self._ended = False
            return EnvReply(*self._current(env), is_first=True)
        (reward,), (terminated,), (truncated,) = env.step(action, self._obs)
        self._ended = bool(terminated or truncated)
        obs, mask = self._current(env)
        if self._ended and env.resets_at_once:
            obs, mask = env.final_obs(0), None if mask is None else env.final_mask(0)
        info = env.final_info(0, self._info_keys) if self._ended else None
        packed_info = None if env.infos is None else env.infos.current[0].copy()
        return EnvReply(obs, mask, False, float(reward), bool(terminated), bool(truncated), info, packed_info)

    def _current(self, env: VectorEnv) -> tuple[Array, Array | None]:
        masks = env.masks.current
        return self._obs[0, ...].copy(), None if masks is None else masks[0].copy()
