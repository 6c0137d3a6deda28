"""A `LearnerGroup`'s actors, as the driver sees them. They are called together, and replaced together."""

from __future__ import annotations

import functools
import math
import queue
import time
from collections.abc import Callable, Mapping

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.actors.group import ActorGroup, Member, ReplacedError, unwrap
from flowrl.dataflow.actors.placement import Placement
from flowrl.dataflow.failure import Failure
from flowrl.dataflow.resource import Payload
from flowrl.errors import ActorLostError, ConfigError
from flowrl.learning.group.member import GroupMember
from flowrl.limits import JAX_ACTOR_BYTES, check_processes
from flowrl.runtime.locality import on_this_machine

POLL_S = 1.0

GRACE_S = 10.0
"""After one member has raised, how long the others get to answer. They may be waiting for it, for ever."""


class Members(ActorGroup):
    """Actors in one `jax.distributed` group. JAX cannot go on without one, so one loss is one restart of them all.

    Attributes:
        joined: Whether the present actors have formed their group.
    """

    def __init__(
        self,
        name: str,
        *,
        count: int,
        executor: Executor,
        placement: Placement | None,
        timeout_s: float | None,
        max_restarts: int,
    ) -> None:
        super().__init__(
            name, count=count, executor=executor, placement=placement, timeout_s=timeout_s, max_restarts=max_restarts
        )
        threads = str(max(1, math.ceil(self.cpus)))
        # JAX's preemption service would take over SIGTERM.
        self.env_vars = {"JAX_ENABLE_PREEMPTION_SERVICE": "0", "OMP_NUM_THREADS": "1"}
        if not self.placement.gpus:
            self.env_vars |= {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": threads}
        self.joined = False

    def check(self) -> None:
        if not self.executor.inline and on_this_machine(self.executor):
            check_processes(self.name, self.count, each_bytes=JAX_ACTOR_BYTES, setting="num_learners")

    def factory(self) -> Callable[[int, int], GroupMember]:
        return GroupMember

    def wait_until_ready(self) -> None:
        """The group waits for them in `join`, once it has made its first weights."""

    def close(self) -> None:
        if not self.joined:
            self._kill()  # They could not leave their group in order, and would only be waited for.
        self.joined = False
        super().close()

    def join(self, settings: Mapping[str, object], num_devices: int | None) -> bool:
        """Makes the actors form their group, each with a `Learner` of these settings. See `ask` for its errors.

        Returns:
            Whether they train on accelerators.
        """
        shared = self._share(settings, "its network, loss or optimizer")
        coordinator = self.ask("address", together=False)[0]
        on_accelerators: bool = self.ask("join", coordinator, self.count, num_devices, shared)[0]
        self.joined = True
        return on_accelerators

    def ask(self, method: str, *args: object, together: bool = True) -> list[Payload]:
        """Calls a method of every member, and returns their answers in order.

        `together` says that the method needs the other members. JAX raises errors of any type when one is gone, so an
        error then counts as a loss, unless all members have raised and can still reach one another.

        Raises:
            ReplacedError: One was lost, hung or could not reach the others. New ones have yet to `join`.
            ActorLostError: The same, with no restart left.
            StageError: The method raised.
        """
        try:
            answers = self._answers(method, args, self.timeout_s)
            failures = [answer for answer in answers if isinstance(answer, Failure)]
            if not failures:
                return answers
            for failure in failures:
                if isinstance(failure.error, ConfigError):
                    self._kill()
                    raise failure.error
            if together and not (len(failures) == self.count and self._are_linked()):
                raise ActorLostError(f"{failures[0].actor} failed ({failures[0].summary.splitlines()[0]})")
        except ActorLostError as error:
            self.replace(0, self.members[0].restart, str(error))
            raise ReplacedError(str(error)) from error
        raise failures[0].to_error()

    def ask_first(self, method: str, timeout_s: float) -> Payload:
        """Calls a method of the first member. It raises `ActorLostError` or `TimeoutError`, and replaces nobody."""
        return unwrap(self.invoke(self.members[0], method, ()).result(timeout_s))

    def note_progress(self) -> None:
        """Says that these actors have trained, so that their loss does not count as one more failed start."""
        for member in self.members:
            member.fruitless = 0

    def replace(self, index: int, restart: int, reason: str) -> None:
        with self._lock:
            if self.members[index].restart != restart:
                return
            self._kill()
            super().replace(0, restart, reason)
            for lost in self.members[1:]:
                self.members[lost.index] = self._spawn(lost.index, restart + 1, lost.fruitless + 1)

    def _replaced(self) -> str:
        return f"all {self.count} {self.name}"

    def _kill(self) -> None:
        self.joined = False
        for member in reversed(self.members):  # The coordinator goes last, or the others would dump their stacks.
            member.ref.kill()

    def _are_linked(self) -> bool:
        return self._answers("is_linked", (), GRACE_S) == [True] * self.count

    def _answers(self, method: str, args: tuple[object, ...], timeout_s: float | None) -> list[Payload]:
        """In order. After a `Failure`, some may be missing. Raises `ActorLostError` if a member is lost or late."""
        calls = [self.invoke(member, method, args) for member in self.members]
        asked_at, finished = time.monotonic(), queue.SimpleQueue[int]()
        for index, call in enumerate(calls):
            call.on_done(functools.partial(finished.put, index))
        answers: dict[int, Payload] = {}
        while len(answers) < self.count:
            failed = any(isinstance(answer, Failure) for answer in answers.values())
            try:
                index = finished.get(timeout=GRACE_S if failed else POLL_S)
            except queue.Empty:
                if failed:
                    break
                _check_in_time([one for one in self.members if one.index not in answers], asked_at, timeout_s)
            else:
                answers[index] = calls[index].result()
        return [answers[index] for index in sorted(answers)]


def _check_in_time(awaited: list[Member], asked_at: float, timeout_s: float | None) -> None:
    if late := [member for member in awaited if member.overdue(asked_at, timeout_s)]:
        names = ", ".join(member.label for member in late)
        problem = f"sent no reply for {timeout_s:g} s" if late[0].built.done() else "did not start"
        raise ActorLostError(f"{names} {problem}")
