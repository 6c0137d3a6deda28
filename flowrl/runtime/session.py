"""This process's one connection to Ray: embedded, attached to a cluster, or the user's own."""

from __future__ import annotations

import contextlib
import logging
import os
import pathlib
import secrets
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

from flowrl.errors import ConfigError, FlowrlError
from flowrl.runtime.address import check_answers, is_loopback, same_address
from flowrl.runtime.reaper import reaping

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Despite its name, it works on Linux too.
# With no dashboard nobody reads them, and every call would pay for them.
_NO_STATISTICS = {
    "enable_metrics_collection": False,
    "enable_timeline": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
}
_MAX_TMPDIR_LENGTH = 38  # Ray's sockets lie below it, and a socket's path has at most 107 bytes.


class Session:
    """Connects for the first user and disconnects after the last. A Ray that the user started is left up."""

    def __init__(self) -> None:
        self.embedded = False
        self._users = 0
        self._owns_connection = False
        self._address: str | None = None
        self._cleanup = contextlib.ExitStack()
        self._lock = threading.Lock()

    def acquire(self, address: str | None) -> None:
        with self._lock:
            if self._users == 0:
                try:
                    self._connect(address)
                except BaseException:
                    self._cleanup.close()
                    raise
                self._address = address
            elif address not in (None, self._address) and self._owns_connection:
                current = self._address or "a Ray of its own"
                raise ConfigError(f"cannot attach to {address}: this process is already using {current}")
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._cleanup.close()

    def _connect(self, address: str | None) -> None:
        self._cleanup.enter_context(_environment(_QUIET))
        import ray

        self._owns_connection = not ray.is_initialized()
        if ray.is_initialized():
            context = ray.get_runtime_context()
            if context.worker.mode != ray.WORKER_MODE:  # An actor's host has set `embedded` as its driver has it.
                if address is not None and address != "auto" and not same_address(address, context.gcs_address):
                    raise ConfigError(f"cannot attach to {address}: ray.init() has connected to {context.gcs_address}")
                self.embedded = False
            return
        self.embedded = address is None
        with contextlib.ExitStack() as during_start:
            if address is None:
                self._cleanup.enter_context(loopback_only())
                during_start.enter_context(without_dashboard())
                during_start.enter_context(without_autoscaler())
            elif address != "auto":
                check_answers(address)
                if is_loopback(address):
                    during_start.enter_context(_keeping_loopback_address())
            # Ray's processes are forked only to exec at once, which JAX's threads cannot disturb.
            during_start.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
            during_start.enter_context(_keeping_sigterm_handler())
            self._init_on_own_thread(address)
            if address is None:
                self._cleanup.enter_context(reaping(_raylet_children()))
        self._cleanup.enter_context(_logging_ray_notices())

    def _init_on_own_thread(self, address: str | None) -> None:
        """Ray's processes die with the thread that started them, so that thread must outlive the caller's."""
        import ray

        options: dict[str, Any] = {}
        if address is None:
            options = {"include_dashboard": False, "_system_config": dict(_NO_STATISTICS)}
        errors: list[Exception] = []
        started, stop = threading.Event(), threading.Event()

        def hold() -> None:
            try:
                ray.init(address=address or "local", logging_level=logging.ERROR, **options)
            except Exception as error:
                errors.append(error)
            started.set()
            stop.wait()

        def shut_down() -> None:
            started.wait()
            try:
                ray.shutdown(wait_for_processes=True)
            finally:
                stop.set()
                thread.join()

        thread = threading.Thread(target=hold, name="flowrl ray", daemon=True)
        thread.start()
        self._cleanup.callback(shut_down)
        if address is None:
            _wait_through_interrupts(started)  # Leaving now would lift the settings that keep this Ray private.
        started.wait()
        if errors:
            doing = "start Ray" if address is None else f"attach to the Ray cluster at {address}"
            hint = "" if address is None else " (the driver must run on one of its nodes, with its token)"
            raise FlowrlError(f"could not {doing}{hint}: {errors[0]}") from errors[0]


SESSION = Session()


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Makes every Ray process that is started inside bind to loopback, and report no usage."""
    from ray._private import ray_constants

    settings = {**_QUIET, **_LOOPBACK_ONLY}
    if len(tempfile.gettempdir()) > _MAX_TMPDIR_LENGTH and "RAY_TMPDIR" not in os.environ:
        settings["RAY_TMPDIR"] = "/tmp"
    _create_token()
    # Ray's other processes read the variable; this one read it when it first imported Ray.
    with _environment(settings), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextlib.contextmanager
def without_dashboard() -> Iterator[None]:
    """Keeps Ray from starting its dashboard process, which queries cloud metadata addresses.

    It does so even with `include_dashboard=False` and usage statistics off, and no public switch stops it.
    `patch.object` raises if a later Ray has renamed the method, so this cannot fail silently.
    """
    from ray._private.node import Node

    with mock.patch.object(Node, "start_api_server", return_value=None):
        yield


@contextlib.contextmanager
def without_autoscaler() -> Iterator[None]:
    """Leaves out the process that reports on scaling. With fixed nodes it only costs a start and prints tips."""
    from ray._private.node import Node

    with mock.patch.object(Node, "start_monitor", return_value=None):
        yield


@contextlib.contextmanager
def _keeping_loopback_address() -> Iterator[None]:
    """Ray would swap a loopback address for this machine's outer one, where a private cluster does not listen."""
    from ray._private import services

    with mock.patch.object(services, "resolve_ip_for_localhost", lambda host: host):
        yield


@contextlib.contextmanager
def _logging_ray_notices() -> Iterator[None]:
    """Ray prints a paragraph to stdout for each lost actor. This logs it instead; what actors print still shows."""
    from ray._private import worker

    def log(notice: dict[str, Any], ignore_prefix: bool) -> None:
        logging.getLogger("flowrl.ray").debug("%s", "\n".join(notice["lines"]))

    with mock.patch.object(worker, "print_to_stdstream", log):
        yield


def _wait_through_interrupts(event: threading.Event) -> None:
    """Raises what a signal handler raised meanwhile, but only once the event is set."""
    interrupt = None
    while not event.is_set():
        try:
            event.wait()
        except BaseException as error:
            interrupt = error
    if interrupt is not None:
        raise interrupt


def _raylet_children() -> list[int]:
    import psutil  # Ray brings its own copy.
    from ray._private import worker

    node: Any = worker._global_node
    return [child.pid for child in psutil.Process(node.all_processes["raylet"][0].process.pid).children()]


def _create_token() -> None:
    """Writes the token that Ray would write on its first start, when it would also print a log line."""
    path = pathlib.Path.home() / ".ray" / "auth_token"
    if path.exists() or "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        return
    with contextlib.suppress(OSError):  # Ray then tries by itself, and says what is wrong.
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # Readable by its owner only.
            draft.write(secrets.token_hex(32))
            draft.flush()
            os.link(draft.name, path)


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Ray's core installs a SIGTERM handler that prints a stack dump; this puts the earlier one back."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
