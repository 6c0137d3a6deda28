"""Every use of Ray's private parts. None of them has a public counterpart.

`patch.object` raises if a later Ray has renamed what it replaces, so no patch can fail silently.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pathlib
import secrets
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias
from unittest import mock

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

Handle: TypeAlias = "ActorHandle[Any]"
Ref: TypeAlias = "ObjectRef[Any]"

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}

# With no dashboard nobody reads them, and every call would pay for them.
_NO_STATISTICS = {
    "enable_metrics_collection": False,
    "enable_timeline": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Despite its name, it works on Linux too.
_MAX_TMPDIR_LENGTH = 38  # Ray's sockets lie below it, and a socket's path has at most 107 bytes.


def init_private(cpus: int) -> None:
    """Starts a Ray of this process's own. Without `address="local"` it would join any cluster that it finds."""
    import ray

    options = {**_NO_STATISTICS, "preload_python_modules": ["flowrl.runtime.embedded.worker_start"]}
    ray.init(
        address="local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR, _system_config=options
    )


def in_actor() -> bool:
    """Whether Ray started this process."""
    import ray

    return bool(ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def on_completed(ref: Ref, callback: Callable[[object], None]) -> None:
    """Gives `callback` the value or the error. This is what `ref.future()` uses, without the cost of a Future."""
    ref._on_completed(callback)


def actor_id(handle: Handle) -> str:
    return str(handle._actor_id.hex())


def free_resources() -> Mapping[str, Mapping[str, float]]:
    """What is free on each node, by the node's id."""
    from ray._private.state import available_resources_per_node

    free: Mapping[str, Mapping[str, float]] = available_resources_per_node()
    return free


def preferring(node: str) -> NodeAffinitySchedulingStrategy:
    """Places an actor on this node, or on another if it is full. A plain soft affinity would wait for room."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Makes every Ray process that is started inside bind to loopback, and report no usage."""
    from ray._private import ray_constants

    settings = {**QUIET, **_LOOPBACK_ONLY}
    if len(tempfile.gettempdir()) > _MAX_TMPDIR_LENGTH and "RAY_TMPDIR" not in os.environ:
        settings["RAY_TMPDIR"] = "/tmp"
    _create_token()
    # Ray's other processes read the variable; this one read it when it first imported Ray.
    with environment(settings), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextlib.contextmanager
def without_dashboard() -> Iterator[None]:
    """Keeps Ray from starting its dashboard process, which queries cloud metadata addresses.

    It does so even with `include_dashboard=False` and usage statistics off.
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
def without_crash_handler() -> Iterator[None]:
    """Keeps Ray's core from taking this process's SIGTERM, on which it would print a stack dump."""
    from ray._private import ray_constants

    with mock.patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True):
        yield


@contextlib.contextmanager
def marking_processes(mark: Mapping[str, str]) -> Iterator[None]:
    """Gives these variables to Ray's processes, and to no other that this process starts meanwhile."""
    from ray._private import services

    class Marked(subprocess.Popen[bytes]):
        def __init__(self, command: list[str], *, env: Mapping[str, str], **options: Any) -> None:
            # Without SPT_NOENV, a worker's title overwrites the environment that other processes can read.
            super().__init__(command, env={**env, **mark, "SPT_NOENV": "1"}, **options)

        def terminate(self) -> None:
            self.kill()  # It has SIGTERM blocked, and Ray would wait a second for each process.

    with mock.patch.object(services, "ConsolePopen", Marked):
        yield


@contextlib.contextmanager
def keeping_loopback_address() -> Iterator[None]:
    """Ray would swap a loopback address for this machine's outer one, where a private cluster does not listen."""
    from ray._private import services

    with mock.patch.object(services, "resolve_ip_for_localhost", lambda host: host):
        yield


@contextlib.contextmanager
def logging_ray_notices() -> Iterator[None]:
    """Ray prints a paragraph to stdout for each lost actor. This logs it instead; what actors print still shows."""
    from ray._private import worker

    def log(notice: Mapping[str, list[str]], ignore_prefix: bool) -> None:
        logging.getLogger("flowrl.ray").debug("%s", "\n".join(notice["lines"]))

    with mock.patch.object(worker, "print_to_stdstream", log):
        yield


@contextlib.contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Sets these variables inside the block. Changes to others outlast it."""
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
