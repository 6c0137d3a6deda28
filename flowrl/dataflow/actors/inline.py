"""The executor that keeps every actor in this process, with no threads."""

from __future__ import annotations

import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NoReturn, Self

from flowrl.dataflow.actors.executor import ActorRef, ActorSpec, Call, Executor, Shared
from flowrl.dataflow.actors.host import REMOTE_METHODS, ActorHost
from flowrl.dataflow.actors.stash import Filed
from flowrl.dataflow.resource import Payload
from flowrl.dataflow.timing import BORROWED
from flowrl.errors import ActorLostError

_REQUESTS = ("serve", "serve_round")


class InlineCall(Call):
    """A call that runs when someone needs its result, or when the runner picks its actor."""

    def __init__(self, actor: InlineActor, method: str, args: tuple[object, ...]) -> None:
        self.method = method
        self.args = args
        self._actor = actor
        self._done = False
        self._value: object = None
        self._callback: Callable[[], None] | None = None

    def finish(self, value: object) -> None:
        self._value, self._done, self.args = value, True, ()
        if self._callback is not None:
            self._callback()

    def done(self) -> bool:
        return self._done

    def wait(self, timeout_s: float | None = None) -> None:
        while not self._done:
            self._actor.run_next()

    def result(self, timeout_s: float | None = None) -> Payload:
        if not self._done:
            self.wait()
        if isinstance(self._value, ActorLostError):
            raise self._value
        return self._value

    def on_done(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        if self._done:
            callback()


class InlineActor(ActorRef):
    """A host in this process. Requests wait for the runner; other calls run at once, after them."""

    def __init__(self, spec: ActorSpec, factory: Shared, restart: int) -> None:
        self.spec = spec
        self._host: ActorHost | None = ActorHost(spec.label, spec.index, factory, restart)
        self._waiting: deque[InlineCall] = deque()
        self._lock = threading.RLock()  # A buffer in the driver may be used from both sides of a Prefetch.

    def call(self, method: str, *args: object) -> Call:
        call = InlineCall(self, method, args)
        with self._lock:
            if method in _REQUESTS:
                self._waiting.append(call)
                return call
            if self._waiting:
                borrowed_s, started = BORROWED.seconds, time.perf_counter()
                while self._waiting:
                    self.run_next()
                BORROWED.seconds = borrowed_s + time.perf_counter() - started
            self._run(call, lose_reply=False)
        return call

    @property
    def alive(self) -> bool:
        return self._host is not None

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    def run_next(self, *, lose_reply: bool = False) -> None:
        """Runs the oldest call, if any is waiting. With `lose_reply` its work is done, but it counts as lost."""
        with self._lock:
            if self._waiting:
                self._run(self._waiting.popleft(), lose_reply=lose_reply)

    def _run(self, call: InlineCall, *, lose_reply: bool) -> None:
        try:
            value = self._killed() if self._host is None else REMOTE_METHODS[call.method](self._host, *call.args)
        except SystemExit:  # On Ray this would end the actor's process, not the run.
            value = ActorLostError(f"{self.spec.label} called sys.exit()")
        except BaseException:
            call.finish(ActorLostError(f"{self.spec.label} was interrupted"))
            raise
        call.finish(self._killed() if lose_reply else value)

    def _killed(self) -> ActorLostError:
        return ActorLostError(f"{self.spec.label} was killed")

    def kill(self) -> None:
        with self._lock:
            host, self._host = self._host, None
            while self._waiting:
                self.run_next()
        if host is not None:
            host.close()  # No process ends here, so nothing else would free its envs.

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self.spec.label} runs inline, and another process would get only a copy of it")


class _Local(Shared):
    def __init__(self, value: object) -> None:
        self._value = value

    def get(self) -> Payload:
        return self._value


class InlineExecutor(Executor):
    """Runs every shard in this process, so that a debugger works and a seed repeats a run exactly."""

    inline = True

    def spawn(self, spec: ActorSpec, factory: Shared, restart: int) -> InlineActor:
        return InlineActor(spec, factory, restart)

    def share(self, value: object) -> Shared:
        return _Local(value)

    def stash(self, value: object) -> Shared:
        return Filed(value)

    def choose(self, waiting: Sequence[InlineActor], rng: random.Random, *, idle: bool) -> int | None:
        """Picks who replies next: an index into `waiting`, which has an entry for each open request.

        Unless the driver is `idle`, None lets it first take something that has already arrived.
        """
        # The coin keeps a source that is always ready from starving the actors.
        return rng.randrange(len(waiting)) if idle or rng.random() < 0.5 else None

    def __repr__(self) -> str:
        return "inline"
