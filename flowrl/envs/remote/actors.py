"""Envs that live on actors of their own, one or several on each."""

from __future__ import annotations

import dataclasses
import functools
import math
import queue
import random
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

from flowrl.dataflow.actors.executor import Call, Executor
from flowrl.dataflow.actors.group import ActorGroup, Member, unwrap
from flowrl.dataflow.actors.inline import InlineActor, InlineExecutor
from flowrl.dataflow.actors.placement import Placement
from flowrl.dataflow.resource import Resource
from flowrl.envs.remote.host import PARAMS_KEY, EnvFailed, Reply
from flowrl.envs.remote.hosted import ActorEnvs, HostedEnvs, MakeHost
from flowrl.envs.restarts import EnvRestarts
from flowrl.errors import ActorLostError, ConfigError, check_count, check_positive
from flowrl.limits import MAX_ACTORS, MAX_ENVS
from flowrl.trees import Tree
from flowrl.visibility import internal

WATCH_EVERY_S = 0.1
"""How often a waiting worker looks for envs that hang."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RemoteEnvs:
    """Settings that put a worker's envs on actors of their own, for envs that are slow, uneven or apt to crash.

    Pass them to `RolloutWorkers` as `remote_envs`. The worker keeps the policy, and the actors do not load JAX. With
    `num_workers=0`, the worker stays in this process and only its envs go to Ray. On the inline executor the envs stay
    in this process too: the seed decides the order of their replies, so a run repeats exactly, and `wait_s` and
    `timeout_s` have no effect.

    Each env is still one column of a fragment, with its own seed, `env_index`, wrappers and masks. An env that comes
    only as a vector env is made once for each copy, with `num_envs=1`.

    An actor that dies or hangs is replaced, whatever `on_env_error` says. Each of its envs loses its episode, and adds
    1 to `env_restarts`. In lockstep the other envs wait for the replacement, and asynchronous envs go on. With
    `on_env_error="restart"`, an env that raises is made again alone, and the others on its actor lose no step. Envs
    are closed when their worker closes. If the worker is killed, their processes end without `close()`.

    Attributes:
        asynchronous: Whether the policy acts for whichever envs are ready. A fragment then ends when its first column
            is full, and filler pads the others. Its `weights_version` is that of the oldest weights that chose one of
            its steps, so even a synchronous plan can see a lag above 0. If False, the envs step in lockstep: every
            step waits for all, and the fragments equal those of local envs.
        min_batch: How many envs must be ready before the policy acts, when asynchronous.
        wait_s: How long a ready env waits for `min_batch` to be reached, before the policy acts anyway.
        placement: What each actor reserves on a cluster, and where it goes. By default it reserves nothing and goes
            to any node. `beside="driver"` means the node of the env's worker. The reservation is for the whole actor,
            so if each env needs a licence, ask for `envs_per_actor` licences.
        timeout_s: An actor that takes longer over one `step()` or `reset()` of all its envs counts as hung, and is
            replaced.
        envs_per_actor: How many envs of one worker share an actor, and so share the cost of each call. They step one
            after another and reply together, so a slow env holds up the others. A worker's last actor may have fewer.

    Raises:
        ConfigError: A number is out of range, `min_batch` is above 1 in lockstep, or `placement` is beside a resource.
    """

    asynchronous: bool = False
    min_batch: int = 1
    wait_s: float = 0.01
    placement: Placement | None = None
    timeout_s: float | None = None
    envs_per_actor: int = 1

    def __post_init__(self) -> None:
        check_count("RemoteEnvs", "envs_per_actor", self.envs_per_actor, maximum=MAX_ENVS)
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

    @internal
    def actors_for(self, envs: int) -> int:
        """How many actors hold that many envs of one worker."""
        return -(-envs // self.envs_per_actor)

    @internal
    def check_sizes(self, name: str, *, workers: int, envs_per_worker: int) -> None:
        """Raises `ConfigError` unless these settings suit that group of workers."""
        remedy = f"with envs_per_worker={envs_per_worker}; lower the one or raise the other"
        if self.min_batch > envs_per_worker:
            raise ConfigError(f"{name}: min_batch={self.min_batch} envs can never be ready, {remedy}")
        if self.envs_per_actor > envs_per_worker:
            raise ConfigError(
                f"{name}: an actor holds the remote envs of one worker, so it cannot have {self.envs_per_actor} "
                f"(envs_per_actor), {remedy}"
            )
        actors = "num_workers x envs_per_worker" + " / envs_per_actor" * (self.envs_per_actor > 1)
        check_count(
            name, f"{actors}, with remote envs,", workers * self.actors_for(envs_per_worker), maximum=MAX_ACTORS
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
            count=settings.actors_for(count),
            executor=executor,
            placement=settings.placement,
            default_cpus=0.0,
            env_vars={} if has_gpus else {"JAX_PLATFORMS": "cpu"},
            timeout_s=settings.timeout_s,
            max_restarts=max_restarts,
        )
        self._make = make
        self._envs_per_actor = each = settings.envs_per_actor
        self._shares = [range(first, min(first + each, count)) for first in range(0, count, each)]
        self._min_batch = settings.min_batch if settings.asynchronous else count
        self._wait_s = settings.wait_s if settings.asynchronous else math.inf
        self._env_restarts = env_restarts
        self._restarts_after_errors = env_restarts if restart_on_error else None
        self._order = random.Random(seed)
        self._open: dict[int, _OpenCall] = {}
        self._answered: queue.SimpleQueue[tuple[int, _OpenCall]] = queue.SimpleQueue()
        self._owed_resets: dict[int, dict[int, int]] = {}
        self._unsent: dict[int, dict[int, Tree]] = {}
        self._held: dict[int, dict[int, Reply]] = {}  # Replies that wait for an env on their actor to be restarted.
        self._steps = [0] * self.count
        self._watched_at = 0.0

    def factory(self) -> Callable[[int, int], ActorEnvs[Reply]]:
        return functools.partial(ActorEnvs, self._make, self._shares)

    def set_params(self, params: Mapping[str, object]) -> None:
        self.publish(PARAMS_KEY, params)

    def reset(self, seed: int) -> None:
        """What is in flight is dropped when it arrives."""
        for actor, share in enumerate(self._shares):
            seeds = {env: seed + env for env in share}
            if actor in self._open:
                self._owed_resets[actor] = seeds
            else:
                self._submit(actor, "reset", seeds)

    def step(self, index: int, action: Tree) -> None:
        actor = index // self._envs_per_actor
        actions = self._unsent.setdefault(actor, {})
        actions[index] = action
        if len(actions) == len(self._shares[actor]):
            self._steps[actor] += 1
            self._submit(actor, "step", self._unsent.pop(actor))

    def collect(self) -> dict[int, Reply]:
        """Waits for a minimum batch, or for the wait time from the first reply."""
        replies: dict[int, Reply] = {}
        deadline = math.inf
        while self._open:
            actor = self._next(deadline if len(replies) < self._min_batch else -math.inf)
            if actor is None:
                break
            if settled := self._settle(actor):
                replies |= settled
                deadline = min(deadline, time.monotonic() + self._wait_s)
        # With many agents the order decides who gets which column, and lockstep must not depend on timing.
        return dict(sorted(replies.items())) if self._wait_s == math.inf else replies

    def _submit(self, actor: int, method: str, argument: object) -> None:
        member = self.members[actor]
        call = self.invoke(member, method, (argument,))
        self._open[actor] = open_call = _OpenCall(member, call, time.monotonic())
        if not self.executor.inline:
            call.on_done(functools.partial(self._answered.put, (actor, open_call)))

    def _next(self, deadline: float) -> int | None:
        """An actor whose call is done or overdue, or None if there is none by the deadline."""
        if isinstance(self.executor, InlineExecutor):  # No clock takes part, so that a seed repeats the order.
            if deadline == -math.inf:
                return None
            waiting = [cast(InlineActor, open_call.member.ref) for open_call in self._open.values()]
            return list(self._open)[self.executor.choose(waiting, self._order, idle=True) or 0]
        while True:
            now = time.monotonic()
            if now - self._watched_at > WATCH_EVERY_S:
                for actor, open_call in self._open.items():
                    if open_call.member.overdue(open_call.submitted_at, self.timeout_s):
                        return actor
                self._watched_at = now
            try:
                actor, open_call = self._answered.get(timeout=max(0.0, min(deadline - now, WATCH_EVERY_S)))
            except queue.Empty:
                if deadline - now <= WATCH_EVERY_S:
                    return None
            else:
                if self._open.get(actor) is open_call:  # Else it was settled as overdue.
                    return actor

    def _settle(self, actor: int) -> dict[int, Reply]:
        """The replies of all the actor's envs, or none if some have been asked to reset instead."""
        member, call, _ = self._open.pop(actor)
        share, seeds, replies = self._shares[actor], self._owed_resets.pop(actor, {}), self._held.pop(actor, {})
        try:
            if not call.done():
                raise ActorLostError(f"{member.label} did not answer in time (timeout_s={self.timeout_s})")
            answer: dict[int, Reply | EnvFailed] = unwrap(call.result())
        except ActorLostError as lost:
            held = f", with the envs {share[0]} to {share[-1]}" if len(share) > 1 else ""
            self.replace(actor, member.restart, f"{lost}{held}")
            seeds = {env: self._env_restarts.next_seed() for env in share}
        else:
            for env, reply in answer.items():
                if isinstance(reply, EnvFailed):
                    seeds[env] = reply.restart_seed(self._restarts_after_errors, env, self._steps[actor])
                elif env not in seeds:
                    replies[env] = reply
                    if not reply.is_first:  # An env that resets, and then dies at every step, is still fruitless.
                        member.fruitless = 0
        if not seeds:
            return replies
        self._held[actor] = replies  # The reply to a reset takes the place of the env's earlier one.
        self._submit(actor, "reset", seeds)
        return {}
