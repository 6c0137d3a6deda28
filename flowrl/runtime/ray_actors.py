"""Ray's actors, behind the dataflow's executor interface."""

from __future__ import annotations

import os
import sys
import threading
from concurrent.futures import Future

import ray
from ray.actor import ActorMethod

from flowrl.dataflow.actors.executor import ActorRef, ActorSpec, Call, Shared
from flowrl.dataflow.actors.placement import PlacementError
from flowrl.errors import ActorLostError
from flowrl.runtime.health import RayLostError
from flowrl.runtime.local_modules import collect
from flowrl.runtime.placement.placing import POLL_S, GroupState, NodeSearch, PlacedActor
from flowrl.runtime.placement.reservations import SETTLE_S, Reservation
from flowrl.runtime.ray_calls import Packed, RayCall
from flowrl.runtime.ray_compat import Handle, actor_id
from flowrl.runtime.ray_host import ProcessSetup, RayHost
from flowrl.runtime.session import SESSION

# Ray's head would keep a record of every call, which grows to hundreds of megabytes.
_RemoteHost = ray.remote(enable_task_events=False)(RayHost)  # type: ignore[call-overload]


class RayActor(PlacedActor):
    """An actor, as the process that started it holds it. Calls queue here until it has room."""

    def __init__(self, spec: ActorSpec, factory: Shared, restart: int) -> None:
        self.label = spec.label
        self.group_state = GroupState.of(spec)
        self.handle: Handle | None = None
        self._entry: ActorMethod | None = None
        self._error: BaseException | None = None
        self._reservation: Reservation | None = None
        self._queued: list[tuple[RayCall, str, tuple[object, ...]]] = []
        self._open: dict[int, RayCall] = {}
        self._milestones: dict[str, RayCall] = {}
        self._lock = threading.Lock()
        self._stop, tried = threading.Event(), threading.Event()
        SESSION.raise_if_lost(ask=restart > 0)  # The actor that it replaces may have gone with Ray.
        SESSION.add_dependent(self)
        arguments = spec, (factory, restart, self._process_setup(spec)), tried
        self._search = threading.Thread(
            target=self._find_room, args=arguments, name=f"flowrl {self.label}", daemon=True
        )
        self._search.start()
        try:
            tried.wait(2 * SETTLE_S)  # So that actors take free room in the order in which they were started.
            if self._error is not None:
                raise self._error
        except BaseException:
            self.kill()
            raise

    def call(self, method: str, *args: object) -> Call:
        call = RayCall(self.label)
        if method in ("build", "close"):
            self._milestones[method] = call
        with self._lock:
            if (error := self._error) is None:
                if self._entry is None:
                    self._queued.append((call, method, args))
                else:
                    call.send(self._entry, method, args)
                self._open[id(call)] = call
        if error is not None:
            call.fail(type(error)(*error.args))
        else:
            key = id(call)  # A callback that held the call would keep its reply in memory until a collection.
            call.on_done(lambda: self._forget(key))
        return call

    def starting(self) -> bool:
        if isinstance(self._error, PlacementError | RayLostError):
            raise self._error
        return "build" in self._milestones and not self._milestones["build"].done()

    def kill(self) -> None:
        if self._stop.is_set():
            return
        self._stop.set()
        while self._search.is_alive() and SESSION.lost is None:
            self._search.join(POLL_S)
        closed = "close" in self._milestones and self._milestones["close"].succeeded()
        self.give_up(ActorLostError(f"{self.label} was killed"))
        if self.handle is not None and ray.is_initialized() and SESSION.lost is None:
            ray.kill(self.handle)
            if not closed:
                Reservation.release_those_of(actor_id(self.handle))
        if self._reservation is not None:
            self._reservation.release()

    def __reduce__(self) -> tuple[object, ...]:
        return RayPeer, (self.label, self.handle, self.handle is None or self.starting())

    def _process_setup(self, spec: ActorSpec) -> ProcessSetup:
        if SESSION.embedded:
            return ProcessSetup(env_vars=spec.env_vars, paths=[os.path.abspath(p) for p in sys.path], modules=None)
        self.group_state.modules = self.group_state.modules or Packed(collect())
        return ProcessSetup(env_vars=spec.env_vars, paths=None, modules=self.group_state.modules)

    def _find_room(self, spec: ActorSpec, for_host: tuple[Shared, int, ProcessSetup], tried: threading.Event) -> None:
        try:
            options, self._reservation = NodeSearch(spec, self.group_state, self._stop, tried.set).run()
            handle = _RemoteHost.options(**options).remote(spec.label, spec.index, *for_host)
            if self._reservation is not None:
                self.node = self._reservation.node
            else:
                handle.node.remote().future().add_done_callback(self._located)
            with self._lock:
                self.handle, self._entry = handle, handle.enter
                for call, method, args in self._queued:
                    call.send(handle.enter, method, args)
                self._queued.clear()
        except Exception as error:
            self.give_up(ActorLostError(f"{self.label} was killed") if self._stop.is_set() else error)
        finally:
            tried.set()

    def _forget(self, key: int) -> None:
        self._open.pop(key, None)

    def _located(self, future: Future[str]) -> None:
        if future.exception() is None:
            self.node = future.result()
        else:
            self.gone = True

    def give_up(self, error: BaseException) -> None:
        """Fails the open calls now. Ray may take long to, if the actor is hung or its node is cut off."""
        with self._lock:
            self.gone, self._error = True, self._error or error
            self._queued.clear()
            unanswered = list(self._open.values())
        for call in unanswered:
            call.fail(error)


class RayPeer(ActorRef):
    """An actor, as other actors hold it."""

    def __init__(self, label: str, handle: Handle | None, starting: bool) -> None:
        self.label = label
        self.handle = handle
        self._entry = None if handle is None else handle.enter
        self._starting = starting

    def __reduce__(self) -> tuple[object, ...]:
        return RayPeer, (self.label, self.handle, self._starting)

    def call(self, method: str, *args: object) -> Call:
        call = RayCall(self.label)
        if self._entry is None:
            call.fail(ActorLostError(f"{self.label} is waiting for room on the cluster"))
        else:
            call.send(self._entry, method, args)
        return call

    def starting(self) -> bool:
        return self._starting

    def kill(self) -> None:
        if self.handle is not None:
            ray.kill(self.handle)
