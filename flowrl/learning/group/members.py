"""A `LearnerGroup`'s actors, as the driver sees them. They are called together, and replaced together."""

from __future__ import annotations

import functools
import math
import queue
import time
from collections.abc import Callable, Mapping

import jax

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

GRACE_S = 2.0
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

    def join(self, settings: Mapping[str, object]) -> None:
        """Makes the actors form their group, each with a `Learner` of these settings. See `ask` for its errors."""
        shared = self._share(settings, "its network, loss or optimizer")
        self.ask("join", self.ask("address")[0], self.count, shared)
        self.joined = True

    def ask(self, method: str, *args: object) -> list[Payload]:
        """Calls a method of every member, and returns their answers in order.

        Raises:
            ReplacedError: One was lost, hung or could not reach the others. New ones have yet to `join`.
            ActorLostError: The same, with no restart left.
            StageError: The method raised.
        """
        try:
            return self._answers(method, args)
        except ActorLostError as error:
            self.replace(0, self.members[0].restart, str(error))
            raise ReplacedError(str(error)) from error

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

    def _answers(self, method: str, args: tuple[object, ...]) -> list[Payload]:
        calls = [self.invoke(member, method, args) for member in self.members]
        asked_at, finished = time.monotonic(), queue.SimpleQueue[Member]()
        for member, call in zip(self.members, calls, strict=True):
            call.on_done(functools.partial(finished.put, member))
        answers: dict[int, Payload] = {}
        failures: list[Failure] = []
        while len(answers) < self.count:
            try:
                member = finished.get(timeout=GRACE_S if failures else POLL_S)
            except queue.Empty:
                if failures:
                    self._kill()
                    break
                self._check_in_time([one for one in self.members if one.index not in answers], asked_at)
                continue
            answers[member.index] = answer = calls[member.index].result()
            failures += [answer] if isinstance(answer, Failure) else []
        if failures:
            raise _error_of(failures)
        return [answers[index] for index in range(self.count)]

    def _check_in_time(self, awaited: list[Member], asked_at: float) -> None:
        if late := [member for member in awaited if member.overdue(asked_at, self.timeout_s)]:
            names = ", ".join(member.label for member in late)
            problem = f"sent no reply for {self.timeout_s:g} s" if late[0].built.done() else "did not start"
            raise ActorLostError(f"{names} {problem}")


def _error_of(failures: list[Failure]) -> Exception:
    """XLA raises when a peer is gone or out of reach, or a device is at fault. New members may fare better."""
    for failure in failures:
        if isinstance(failure.error, ConfigError):
            return failure.error
        if not isinstance(failure.error, jax.errors.JaxRuntimeError):
            return failure.to_error()
    return ActorLostError(f"{failures[0].actor} failed in XLA ({failures[0].summary.splitlines()[0]})")
