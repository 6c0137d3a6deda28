"""One run of one contestant: starts it, follows its reports, and ends it when they are enough."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pathlib
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator

import psutil

from . import isolation
from .environments import CannotRunError, Environments, cause
from .field import BENCHMARKS, CONTESTANTS, START_UP_RETURN, Contestant, Settings, Workload
from .figures import Report, Run, first_reaching, first_trained, read_reports, throughput

PATIENCE_S = 180.0
_SCRIPTS = BENCHMARKS / "contestants"
_NOT_INHERITED = (
    "RAY_",
    "JAX_",
    "XLA_",
    "PJRT_",
    "OMP_",
    "MKL_",
    "OPENBLAS_",
    "XDG_",
    "FLOWRL_",
    "PYTHONDONTWRITEBYTECODE",
)
# These free the semaphores and shared memory of the others once those have gone, and then exit.
_JANITORS = ("resource_tracker", "torch_shm_manager")
_STOCK_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback, on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@dataclasses.dataclass(frozen=True)
class Timing:
    """How long a run warms up and is measured, and when a race to a return is given up."""

    warm_up_s: float
    window_s: float
    cap_s: float


def run_once(
    workload: Workload, name: str, settings: Settings, seed: int, timing: Timing, environments: Environments
) -> Run:
    """Raises `CannotRunError` with the reason, if there are no figures."""
    contestant, racing = CONTESTANTS[name], workload.kind == "start-up"
    if (obstacle := isolation.why_unavailable()) and contestant.stock_ray:
        raise CannotRunError(f"its Ray is run only in isolation, and this machine {obstacle}")
    python = environments.python(contestant.environment)
    warm_up_s, window_s = timing.warm_up_s * workload.stretch, timing.window_s * workload.stretch
    limit_s = timing.cap_s if racing else PATIENCE_S + warm_up_s + window_s

    def conclude(reports: list[Report], since_start_s: float) -> Run | None:
        if not contestant.script:  # flowrl counts a row once, however many epochs train on it.
            epochs = workload.work.get("epochs", 1)
            reports = [report | {"trained_rows": report["trained_rows"] * epochs} for report in reports]
        if not racing:
            return throughput(reports, workload.rows_per_env_step, warm_up_s, window_s)
        reached = first_trained(reports) if workload.config else first_reaching(reports, START_UP_RETURN)
        return reached and {"seconds": round(since_start_s, 2), "env_steps": reached["env_steps"]}

    # Ray's sockets go in this folder, and a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="bench", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        folder = pathlib.Path(scratch, "run")
        if contestant.script:
            folder.mkdir()
            job = {"work": workload.work, "settings": settings, "seed": seed, "start_up": racing}
            (folder / "job.json").write_text(json.dumps(job))
            arguments = [str(_SCRIPTS / contestant.script[0]), str(folder), *contestant.script[1:]]
        else:
            arguments = [*_flowrl_train(workload, limit_s), *contestant.flags, f"--seed={seed}", f"--run-dir={folder}"]
        command = [python, *arguments] if obstacle else isolation.isolated([python, *arguments])
        # A race compiles everything afresh. Elsewhere compiling is not timed, so a cache only shortens the wait.
        cache = pathlib.Path(scratch) if racing else environments.folder
        variables = _variables(contestant, scratch) | {"XDG_CACHE_HOME": str(cache / "cache")}
        run = follow(command, variables, folder / "metrics.jsonl", conclude, limit_s)
    if run is None and not racing:
        raise CannotRunError(f"it had not trained for a whole window after {limit_s:.0f} s")
    return {**(run or {"seconds": None, "cap_s": limit_s}), "seed": seed, "settings": settings}


def follow(
    command: list[str],
    variables: dict[str, str],
    reports: pathlib.Path,
    conclude: Callable[[list[Report], float], Run | None],
    limit_s: float,
) -> Run | None:
    """Runs a command until `conclude` makes a run of its reports, or for `limit_s`."""
    log, began, size = reports.parent.parent / "output.log", time.monotonic(), 0
    with _running(command, variables, log) as process:
        while (since_start_s := time.monotonic() - began) < limit_s:
            ended = process.poll() is not None
            if reports.exists() and size != (size := reports.stat().st_size):  # noqa: SIM102
                if run := conclude(read_reports(reports), since_start_s):
                    return run
            if ended:
                output = log.read_text(errors="replace")
                print(output[-3000:], flush=True)
                raise CannotRunError(f"it exited with status {process.returncode}: {cause(output)}")
            time.sleep(0.05)
    return None


def _flowrl_train(workload: Workload, limit_s: float) -> list[str]:
    racing = ["ppo", f"--env={workload.work['env']}", f"--stop-return={START_UP_RETURN}"]
    what = ["--config", str(workload.file)] if workload.config else racing
    return ["-m", "flowrl", "train", *what, f"--stop-seconds={limit_s}"]


def _variables(contestant: Contestant, scratch: str) -> dict[str, str]:
    """Everyone gets the CPU only, an empty home, and none of the caller's thread or Ray settings."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_NOT_INHERITED) and not name.lower().endswith("_proxy")
    }
    inherited = [] if contestant.environment else os.environ.get("PYTHONPATH", "").split(os.pathsep)
    variables["PYTHONPATH"] = os.pathsep.join([*map(os.path.abspath, filter(None, inherited)), str(_SCRIPTS)])
    variables |= {"HOME": scratch, "TMPDIR": scratch, "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    if contestant.stock_ray:
        # With this file, Ray does not even try to ask which cloud it is on.
        pathlib.Path(scratch, "ray_bootstrap_config.yaml").write_text("{}\n")
        variables |= _STOCK_RAY
    return variables


@contextlib.contextmanager
def _running(command: list[str], variables: dict[str, str], log: pathlib.Path) -> Iterator[subprocess.Popen[bytes]]:
    """On leaving, the command and all that it started are ended, so that none takes a core from the next."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env=variables,
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        started = _started_by(process.pid)
        for member in started:
            with contextlib.suppress(psutil.Error):
                if not any(janitor in " ".join(member.cmdline()) for janitor in _JANITORS):
                    member.kill()
        process.wait()
        deadline = time.monotonic() + 5
        while any(map(_busy, started)) and time.monotonic() < deadline:
            time.sleep(0.05)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _started_by(leader: int) -> list[psutil.Process]:
    """The members of the leader's session, which outlasts it, and their children in sessions of their own."""
    members: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == leader:
                members |= {process, *process.children(recursive=True)}
    return list(members)


def _busy(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
