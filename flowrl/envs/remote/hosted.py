"""One way to drive a worker's envs one by one, whether they are on actors or in its own process."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeAlias

from flowrl.dataflow.resource import Resource
from flowrl.envs.remote.host import PARAMS_KEY, EnvFailed, Host, Reply
from flowrl.envs.restarts import EnvRestarts
from flowrl.trees import Tree

MakeHost: TypeAlias = Callable[[int, int], Host[Any, Reply]]
"""Makes the host of an env, given the env's index and how often its actor has been replaced."""


class HostedEnvs(Resource, abc.ABC, Generic[Reply]):
    """Envs that each have at most one call open. One that is restarted replies with a new episode's beginning.

    Envs that share an actor reply together, and their steps start once each has been given its action.
    """

    @abc.abstractmethod
    def set_params(self, params: Mapping[str, object]) -> None:
        """Sets attributes of the envs, at the latest with each one's next call."""

    @abc.abstractmethod
    def reset(self, seed: int) -> None:
        """Makes every env's next reply a new episode's first."""

    @abc.abstractmethod
    def step(self, index: int, action: Tree) -> None:
        """Starts a step of an env whose last reply has been collected."""

    @abc.abstractmethod
    def collect(self) -> dict[int, Reply]:
        """Waits until enough envs have replied, and returns all replies that are there, by env."""


class LocalEnvs(HostedEnvs[Reply]):
    """Envs in this process. With `restarts`, one that raises is restarted."""

    def __init__(self, name: str, make: MakeHost[Reply], count: int, restarts: EnvRestarts | None) -> None:
        super().__init__(name)
        self._make, self._restarts = make, restarts
        self._steps = [0] * count
        self._replies: dict[int, Reply] = {}
        self._closing = contextlib.ExitStack()

    def start(self) -> None:
        hosts = (contextlib.closing(self._make(index, 0)) for index in range(len(self._steps)))
        self._hosts = [self._closing.enter_context(host) for host in hosts]

    def close(self) -> None:
        self._closing.close()

    def set_params(self, params: Mapping[str, object]) -> None:
        for host in self._hosts:
            host.receive(PARAMS_KEY, params)

    def reset(self, seed: int) -> None:
        for index, host in enumerate(self._hosts):
            self._keep(index, host.reset(seed + index))

    def step(self, index: int, action: Tree) -> None:
        self._steps[index] += 1
        self._keep(index, self._hosts[index].step(action))

    def collect(self) -> dict[int, Reply]:
        replies, self._replies = self._replies, {}
        return replies

    def _keep(self, index: int, reply: Reply | EnvFailed) -> None:
        while isinstance(reply, EnvFailed):
            reply = self._hosts[index].reset(reply.restart_seed(self._restarts, index, self._steps[index]))
        self._replies[index] = reply


class ActorEnvs(Generic[Reply]):
    """What lives on one actor: its share of a worker's envs, which answer a call one after another.

    Arguments and replies are dicts by the env's index on its worker.
    """

    def __init__(self, make: MakeHost[Reply], shares: Sequence[range], actor: int, restart: int) -> None:
        with contextlib.ExitStack() as closing:
            self._hosts = {env: closing.enter_context(contextlib.closing(make(env, restart))) for env in shares[actor]}
            self._closing = closing.pop_all()

    def receive(self, key: str, params: Mapping[str, object]) -> None:
        for host in self._hosts.values():
            host.receive(key, params)

    def reset(self, seeds: Mapping[int, int]) -> dict[int, Reply | EnvFailed]:
        return {env: self._hosts[env].reset(seed) for env, seed in seeds.items()}

    def step(self, actions: Mapping[int, Tree]) -> dict[int, Reply | EnvFailed]:
        return {env: self._hosts[env].step(action) for env, action in actions.items()}

    def close(self) -> None:
        self._closing.close()
