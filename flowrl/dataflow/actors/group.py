"""A group of like actors: starting them, publishing values to them, and replacing the ones that are lost."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import pickle
import queue
import threading
import weakref
from collections.abc import Callable, Mapping

from flowrl.dataflow.actors.executor import ActorSpec, Call, Executor, Shared
from flowrl.dataflow.actors.member import START_TIMEOUT_S, Invocation, Member, ReplacedError, tell_all, unwrap
from flowrl.dataflow.actors.placement import Placement
from flowrl.dataflow.actors.publications import Publications
from flowrl.dataflow.context import ActorObject
from flowrl.dataflow.resource import Payload, Resource, start_resources
from flowrl.errors import ActorLostError, ConfigError, check_count, check_positive
from flowrl.limits import MAX_ACTORS
from flowrl.visibility import internal, internal_attributes

__all__ = ["START_TIMEOUT_S", "ActorGroup", "Invocation", "Member", "ReplacedError", "start_on", "unwrap"]

logger = logging.getLogger("flowrl")

MAX_FRUITLESS_RESTARTS = 3
"""How many replacements in a row may be lost before their first reply."""


@internal_attributes("own_executor", "publications")
class ActorGroup(Resource):
    """Actors that each hold one object. Subclasses say how it is made, in `factory()`."""

    thread_safe = True

    _cleanup: contextlib.ExitStack | None = None

    def __init__(
        self,
        name: str,
        *,
        count: int,
        executor: Executor,
        placement: Placement | None = None,
        default_cpus: float = 1.0,
        env_vars: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
        max_restarts: int = 100,
    ) -> None:
        super().__init__(name)
        self.count = check_count(name, "count", count, maximum=MAX_ACTORS)
        self.executor = self.own_executor = executor
        if not isinstance(placement, Placement | None):
            raise ConfigError(f"{name}: placement must be a Placement, not {placement!r}")
        self.placement = placement or Placement()
        self._companions: weakref.WeakSet[ActorGroup] = weakref.WeakSet()
        if isinstance(beside := self.placement.beside, ActorGroup):
            self._beside = beside  # Holding it makes it start first.
            beside._companions.add(self)
        self.cpus = default_cpus if self.placement.cpus is None else self.placement.cpus
        self.env_vars = dict(env_vars or {})
        self.timeout_s = None if timeout_s is None else check_positive(name, "timeout_s", timeout_s)
        self.max_restarts = check_count(name, "max_restarts", max_restarts, minimum=0)
        self.restarts = 0
        self.members: list[Member] = []
        self._executor_notes: dict[str, object] = {}

    @internal
    def factory(self) -> Callable[[int, int], ActorObject]:
        """Returns a function of (index, restart number) that makes one actor's object. It is sent there."""
        raise NotImplementedError

    @internal
    def on_replaced(self, index: int) -> None:
        """Called on the driver once an actor has been replaced by an empty one."""

    @internal
    def prefer_executor(self, executor: Executor | None) -> None:
        """Says where a run wants its actors. None leaves that to the group."""
        self.executor = executor or self.own_executor

    @internal
    def executor_under(self, chosen: Executor | None) -> Executor:
        """Where its actors are, or would go in a run with this choice."""
        return self.executor if self.running else chosen or self.own_executor  # `executor` keeps a past run's choice.

    @property
    @internal
    def members_lock(self) -> threading.RLock:
        """Held from reading a member until a request to it has been sent, so that it is not replaced in between."""
        return self._lock

    def acquire(self, executor: Executor | None = None) -> None:
        if not self.running:
            self.prefer_executor(executor)
        super().acquire()

    def start(self) -> None:
        self._lock = threading.RLock()
        self.publications = Publications(self._share)
        self.restarts = 0
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(self.executor)
        self._cleanup.callback(self._stop_members)
        self._factory = self._share(self.factory(), "what makes its objects, such as an env, a network or a class,")
        for index in range(self.count):
            self.members.append(self._spawn(index, restart=0, fruitless=0))

    def wait_until_ready(self) -> None:
        """Takes the actors as they finish, so that a slow one does not hide another's failure."""
        finished: queue.SimpleQueue[Member] = queue.SimpleQueue()
        waiting = {member.index: member for member in self.members}
        for member in waiting.values():
            member.built.on_done(functools.partial(finished.put, member))
        while waiting:
            first = next(iter(waiting.values()))
            try:
                member = finished.get(timeout=first.start_limit_s)
            except queue.Empty:
                raise ActorLostError(f"{first.label} did not start within {first.start_limit_s:g} s") from None
            try:
                unwrap(waiting.pop(member.index).built.result())
            except ActorLostError as error:
                self.replace(member.index, member.restart, f"during start-up, {error}")
                waiting[member.index] = member = self.members[member.index]
                member.built.on_done(functools.partial(finished.put, member))

    def close(self) -> None:
        self._executor_notes = {}
        if self._cleanup is not None:  # A subclass's start() may have failed before it got to this one's.
            self._cleanup.close()
        for name in ("_lock", "publications", "_factory", "_cleanup"):
            vars(self).pop(name, None)

    def handle(self) -> Payload:
        return Resource.without_state(self, "count")

    def publish(self, key: str, value: object, *, index: int | None = None) -> None:
        """Sends a copy of a value along with each actor's next request, and with the first request of any replacement.

        On the actor, the value is passed to the object's `receive(key, value)`, if the object has that method. Stages
        on the actor can read the value with `context.published(key)`.

        Args:
            key: The value's name. A later value under the same key replaces this one.
            value: Anything that can be pickled.
            index: If given, only this actor and its replacements get the value, until `key` is next published to all.

        Raises:
            ConfigError: The group is not running, has no actor `index`, or the value cannot be pickled.
        """
        self._require_running()
        if index is not None:
            index = self.check_index(index)
        snapshot = value if type(value) in (int, float, str) else copy.deepcopy(value)
        with self._lock:
            self.publications.add(key, snapshot, index)

    @internal
    def end_own_values(self, prefix: str) -> None:
        """Gives every actor the value for all again, under each key that begins with `prefix`."""
        with self._lock:
            self.publications.restore_common(prefix)

    @internal
    def check_index(self, index: int) -> int:
        """Returns an actor's index as an `int`, or raises `ConfigError` if the group has no such actor."""
        return check_count(self.name, "an actor's index", index, minimum=0, maximum=self.count - 1)

    def call(self, index: int, method: str, *args: object) -> Invocation:
        """Starts a call of a method of one actor's object. The call runs after that actor's open requests.

        Args:
            index: The actor's index.
            method: The method's name.
            *args: The method's arguments.

        Returns:
            The call in progress. Its `done()` says whether it has ended, and its `result()` waits for the value.
            `result()` raises `StageError` if the method raised. It raises `ActorLostError` if the actor died or hung,
            in which case the actor is replaced and you may call again.

        Raises:
            ConfigError: The group is not running.
        """
        self._require_running()
        with self._lock:
            member = self.members[index]
            return Invocation(member, self.invoke(member, method, args), self.timeout_s, self.replace)

    def call_all(self, method: str, *args: object) -> list[Payload]:
        """Calls a method of every actor's object in parallel, and waits for all the calls.

        Args:
            method: The method's name.
            *args: The method's arguments, which are the same for every actor.

        Returns:
            The results, in the order of the actors' indices.

        Raises:
            ConfigError: The group is not running.
            StageError: The method raised on an actor.
            ActorLostError: An actor died or hung.
        """
        return [call.result() for call in [self.call(index, method, *args) for index in range(self.count)]]

    @internal
    def invoke(self, member: Member, method: str, args: tuple[object, ...]) -> Call:
        """Starts a call as `call()` does, for a caller that deals with timeouts and losses itself."""
        return member.ref.call("invoke", method, args, self.publications.lacking(member.index, member.sent))

    @internal
    def replace(self, index: int, restart: int, reason: str) -> None:
        """Replaces the given incarnation of an actor, unless that has been done. Raises past the caps."""
        with self._lock:
            lost = self.members[index]
            if lost.restart != restart:
                return
            lost.ref.kill()
            if self.restarts >= self.max_restarts:
                raise ActorLostError(
                    f"{reason}, and {self.name} has used up its {self.max_restarts} restarts (max_restarts)"
                )
            if lost.fruitless >= MAX_FRUITLESS_RESTARTS:
                raise ActorLostError(
                    f"{reason}; it is replacement {lost.fruitless} in a row to be lost before its first "
                    "reply, so the fault is unlikely to pass"
                )
            self.restarts += 1
            message = "%s; replacing %s (restart %d of %d)"
            logger.warning(message, reason, self._replaced(), self.restarts, self.max_restarts, extra={"restart": True})
            self.members[index] = self._spawn(index, restart + 1, lost.fruitless + 1)
            self.on_replaced(index)

    def _replaced(self) -> str:
        """What a warning says is replaced when one actor is lost."""
        return "it"

    def _spawn(self, index: int, restart: int, fruitless: int) -> Member:
        spec = self._spec(index)
        ref = self.executor.spawn(spec, self._factory, restart)
        built = ref.call("build")
        member = Member(index, restart, spec.label, ref, built, fruitless, START_TIMEOUT_S + self.placement.wait_s)

        def started() -> None:
            member.touch()
            if restart:
                self.handle_version += 1  # Handles on other actors still say that it is starting.

        built.on_done(started)
        return member

    def _spec(self, index: int) -> ActorSpec:
        return ActorSpec(
            group=self.name,
            index=index,
            count=self.count,
            cpus=self.cpus,
            env_vars=self.env_vars,
            placement=self.placement,
            companions=tuple(group._spec(0) for group in self._companions),
            notes=self._executor_notes,
        )

    def _share(self, value: object, what: str) -> Shared:
        try:
            return value if isinstance(value, Shared) else self.executor.share(value)
        except (TypeError, pickle.PicklingError) as error:
            raise ConfigError(
                f"{self.name}: {what} cannot be sent to its actors ({error}); "
                "make open files, locks and connections on the actor, not in a global or a closure"
            ) from error

    def _stop_members(self) -> None:
        members, self.members = self.members, []
        try:
            if not self.executor.inline:
                tell_all(members, "close")
        finally:
            for member in members:
                member.ref.kill()

    def _require_running(self) -> None:
        if not self.running:
            raise ConfigError(
                f"{self.name} is not running here; use it from a stage after the gather, or in a with block"
            )


def start_on(executor: Executor | None, resources: list[Resource]) -> None:
    """Starts resources as `start_resources` does, with all actors on `executor`, or else where each group chooses."""
    start_resources(resources, lambda one: one.acquire(executor) if isinstance(one, ActorGroup) else one.acquire())
