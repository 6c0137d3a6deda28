"""Envs that each live on an actor of their own."""

from __future__ import annotations

import dataclasses
import functools
import math
import queue
import random
import time
from collections.abc import Mapping
from typing import NamedTuple, cast

from flowrl.dataflow.actors.executor import Call, Executor
from flowrl.dataflow.actors.group import ActorGroup, Member, unwrap
from flowrl.dataflow.actors.inline import InlineActor, InlineExecutor
from flowrl.dataflow.actors.placement import Placement
from flowrl.dataflow.resource import Resource
from flowrl.envs.remote.host import PARAMS_KEY, EnvFailed, Reply
from flowrl.envs.remote.hosted import HostedEnvs, MakeHost
from flowrl.envs.restarts import EnvRestarts
from flowrl.errors import ActorLostError, ConfigError, check_count, check_positive
from flowrl.trees import Tree

WATCH_EVERY_S = 0.1
"""How often a waiting worker looks for envs that hang."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RemoteEnvs:
    """Puts each of a worker's envs on an actor of its own, for envs that are slow, uneven or apt to crash.

    Attributes:
        asynchronous: Whether the policy acts for whichever envs are ready. If not, every step waits for all.
        min_batch: How many envs must be ready before the policy acts, when asynchronous.
        wait_s: How long a ready env waits for `min_batch` to be reached, before the policy acts anyway.
        placement: What each env reserves on a cluster, and where it goes. By default nothing, anywhere.
            `beside="driver"` means the node of the env's worker, which drives it.
        timeout_s: An env that takes longer over one `step()` or `reset()` counts as hung, and is replaced.
    """

    asynchronous: bool = False
    min_batch: int = 1
    wait_s: float = 0.01
    placement: Placement | None = None
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        if check_count("RemoteEnvs", "min_batch", self.min_batch) > 1 and not self.asynchronous:
            raise ConfigError("RemoteEnvs: lockstep always waits for every env; min_batch needs asynchronous=True")
        if self.wait_s != 0:
            check_positive("RemoteEnvs", "wait_s", self.wait_s)
        if self.timeout_s is not None:
            check_positive("RemoteEnvs", "timeout_s", self.timeout_s)
        if not isinstance(self.placement, Placement | None):
            raise ConfigError(f"RemoteEnvs: placement must be a Placement, not {self.placement!r}")
        if self.placement is not None and isinstance(self.placement.beside, Resource):
            raise ConfigError(
                "RemoteEnvs: workers start their envs themselves, and cannot place them beside another resource; "
                "use beside='driver' for the worker's own node, or ask for a custom resource"
            )


class _OpenCall(NamedTuple):
    member: Member
    call: Call
    submitted_at: float


class EnvActors(ActorGroup, HostedEnvs[Reply]):
    """One worker's remote envs. It restarts those that are lost or hang, and may restart those that raise."""

    def __init__(
        self,
        name: str,
        make: MakeHost[Reply],
        settings: RemoteEnvs,
        *,
        count: int,
        executor: Executor,
        seed: int,
        env_restarts: EnvRestarts,
        restart_on_error: bool,
        max_restarts: int,
    ) -> None:
        has_gpus = settings.placement is not None and settings.placement.gpus > 0
        super().__init__(
            name,
            count=count,
            executor=executor,
            placement=settings.placement,
            default_cpus=0.0,
            env_vars={} if has_gpus else {"JAX_PLATFORMS": "cpu"},
            timeout_s=settings.timeout_s,
            max_restarts=max_restarts,
        )
        self._make = make
        self._min_batch = settings.min_batch if settings.asynchronous else count
        self._wait_s = settings.wait_s if settings.asynchronous else math.inf
        self._env_restarts = env_restarts
        self._restarts_after_errors = env_restarts if restart_on_error else None
        self._order = random.Random(seed)
        self._open: dict[int, _OpenCall] = {}
        self._answered: queue.SimpleQueue[tuple[int, _OpenCall]] = queue.SimpleQueue()
        self._owed_resets: dict[int, int] = {}
        self._steps = [0] * count
        self._watched_at = 0.0

    def factory(self) -> MakeHost[Reply]:
        return self._make

    def set_params(self, params: Mapping[str, object]) -> None:
        self.publish(PARAMS_KEY, params)

    def reset(self, seed: int) -> None:
        """What is in flight is dropped when it arrives."""
        for index in range(self.count):
            if index in self._open:
                self._owed_resets[index] = seed + index
            else:
                self._submit(index, "reset", seed + index)

    def step(self, index: int, action: Tree) -> None:
        self._steps[index] += 1
        self._submit(index, "step", action)

    def collect(self) -> dict[int, Reply]:
        """Waits for a minimum batch, or for the wait time from the first reply."""
        replies: dict[int, Reply] = {}
        wanted, deadline = min(self._min_batch, len(self._open)), math.inf
        while self._open:
            index = self._next(deadline if len(replies) < wanted else -math.inf)
            if index is None:
                break
            if (reply := self._settle(index)) is not None:
                replies[index] = reply
                deadline = min(deadline, time.monotonic() + self._wait_s)
        return replies

    def _submit(self, index: int, method: str, argument: object) -> None:
        member = self.members[index]
        call = self.invoke(member, method, (argument,))
        self._open[index] = open_call = _OpenCall(member, call, time.monotonic())
        if not self.executor.inline:
            call.on_done(functools.partial(self._answered.put, (index, open_call)))

    def _next(self, deadline: float) -> int | None:
        """An env whose call is done or overdue, or None if there is none by the deadline."""
        if isinstance(self.executor, InlineExecutor):  # No clock takes part, so that a seed repeats the order.
            if deadline == -math.inf:
                return None
            waiting = [cast(InlineActor, open_call.member.ref) for open_call in self._open.values()]
            return list(self._open)[self.executor.choose(waiting, self._order, idle=True) or 0]
        while True:
            now = time.monotonic()
            if now - self._watched_at > WATCH_EVERY_S:
                for index, open_call in self._open.items():
                    if open_call.member.overdue(open_call.submitted_at, self.timeout_s):
                        return index
                self._watched_at = now
            try:
                index, open_call = self._answered.get(timeout=max(0.0, min(deadline - now, WATCH_EVERY_S)))
            except queue.Empty:
                if deadline - now <= WATCH_EVERY_S:
                    return None
            else:
                if self._open.get(index) is open_call:  # Else it was settled as overdue.
                    return index

    def _settle(self, index: int) -> Reply | None:
        """The env's reply, or None if it has been asked to reset instead."""
        member, call, _ = self._open.pop(index)
        seed = self._owed_resets.pop(index, None)
        try:
            if not call.done():
                raise ActorLostError(f"{member.label} did not answer in time (timeout_s={self.timeout_s})")
            reply: Reply | EnvFailed = unwrap(call.result())
        except ActorLostError as lost:
            self.replace(index, member.restart, str(lost))
            seed = self._env_restarts.next_seed()
        else:
            if isinstance(reply, EnvFailed):
                seed = reply.restart_seed(self._restarts_after_errors, index, self._steps[index])
            elif seed is None:
                if not reply.is_first:  # An env that resets, and then dies at every step, is still fruitless.
                    member.fruitless = 0
                return reply
        self._submit(index, "reset", seed)
        return None
