"""What lives on the actor of one remote env. Nothing here may load JAX."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from flowrl.dataflow.failure import Failure
from flowrl.envs.factory import EnvFactory
from flowrl.envs.vector import Array, VectorEnv


class EnvReply(NamedTuple):
    """What a remote env gave for one call.

    Attributes:
        is_first: The observation begins an episode, so the call was no transition.
        info: The chosen keys of an episode's last info.
    """

    obs: Any
    is_first: bool
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: Mapping[str, Any] | None = None


class EnvFailed(NamedTuple):
    """The env's own code raised. It has been closed, and the next `reset` makes a new one."""

    failure: Failure


class HostedEnv:
    """One env of any kind. The step after an episode's end ignores its action, and begins the next episode."""

    def __init__(self, factory: EnvFactory, info_keys: tuple[str, ...], group: str, index: int, restart: int) -> None:
        self._factory = factory
        self._info_keys = info_keys
        self._label = f"{group}[{index}]"
        self._params: Mapping[str, Any] = {}
        self._ended = False
        # A replacement's env is made by its first reset, where an error can be survived.
        self._env: VectorEnv | None = None if restart else factory.make(1)

    def receive(self, key: str, params: Mapping[str, Any]) -> None:
        """Takes env params, which are all that is published to an env."""
        self._params = params
        if self._env is not None:
            self._set_params(self._env)

    def reset(self, seed: int) -> EnvReply | EnvFailed:
        return self._guard("reset()", self._reset, seed)

    def step(self, action: Array) -> EnvReply | EnvFailed:
        """Takes a batch of one action."""
        return self._guard("reset()" if self._ended else "step()", self._step, action)

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()

    def _reset(self, seed: int) -> EnvReply:
        if self._env is None:
            self._env = self._factory.make(1)
            self._set_params(self._env)
        space = self._env.observation_space
        self._obs = np.zeros((1, *(space.shape or ())), space.dtype)
        self._env.reset(seed, self._obs)
        self._ended = False
        return EnvReply(self._obs[0].copy(), is_first=True)

    def _step(self, action: Array) -> EnvReply:
        env = self._env
        assert env is not None
        action = np.array(action)  # It arrives read-only, and some envs write to theirs.
        if self._ended:
            if not env.resets_at_once:
                env.step(action, self._obs)
            self._ended = False
            return EnvReply(self._obs[0].copy(), is_first=True)
        (reward,), (terminated,), (truncated,) = env.step(action, self._obs)
        self._ended = bool(terminated or truncated)
        obs = env.final_obs(0) if self._ended and env.resets_at_once else self._obs[0]
        info = env.final_info(0, self._info_keys) if self._ended else None
        return EnvReply(np.array(obs), False, float(reward), bool(terminated), bool(truncated), info)

    def _set_params(self, env: VectorEnv) -> None:
        for name, value in self._params.items():
            env.set_attribute(name, value)

    def _guard(self, doing: str, work: Callable[[Any], EnvReply], argument: Any) -> EnvReply | EnvFailed:
        try:
            return work(argument)
        except Exception as error:
            with contextlib.suppress(Exception):  # A broken env may fail to close, too.
                self.close()
            return EnvFailed(Failure.of(error, doing, self._label))
