"""What the runtime makes of the machine, the job and the Ray around it."""

import contextlib
import importlib
import os
import socket
import subprocess
import sys

import psutil
import pytest

from flowrl import RayExecutor
from flowrl.limits import usable_cpus
from flowrl.runtime import health, local_modules
from flowrl.runtime.embedded import reaper
from flowrl.runtime.health import Server
from flowrl.runtime.locality import on_this_machine
from flowrl.runtime.session import Session
from tests.runtime.apart import environment
from tests.runtime.toys import survivors


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


V2 = {"proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/step/cpu.max": "max 100000\n"}
V1 = {"proc/self/cgroup": "3:cpu,cpuacct:/job\n2:memory:/job\n", "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 6),
        (V2, 6),
        (V2 | {"sys/fs/cgroup/job/cpu.max": "250000 100000\n"}, 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        (V2 | {"sys/fs/cgroup/cpu.max": "900000 100000\n"}, 6),
        (V1 | {"sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "300000\n"}, 3),
        (V1 | {"sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "-1\n"}, 6),
    ],
)
def test_the_usable_cpus_are_the_least_of_affinity_and_quotas(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)), raising=False)
    write(tmp_path, files)
    assert usable_cpus(tmp_path) == cpus


def test_libraries_on_the_python_path_are_not_sent_and_a_projects_own_sources_are(tmp_path, monkeypatch):
    files = {
        "target/wheeled/__init__.py": "",
        "target/single.py": "",
        "target/other_name-1.0.dist-info/RECORD": "wheeled/__init__.py,,\nsingle.py,,\n",
        "target/unlisted/__init__.py": "",
        "target/unlisted-2.0.dist-info/METADATA": "Name: unlisted\n",
        "target/beside.py": "import wheeled, single, unlisted, from_module, developed",
        "module/site-packages/from_module.py": "",
        "checkout/developed/__init__.py": "",
        "checkout/developed.egg-info/top_level.txt": "developed\n",
    }
    write(tmp_path, files)
    for folder in ("target", "module/site-packages", "checkout"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.setattr(local_modules, "_ON_EVERY_NODE", {name.partition(".")[0] for name in sys.modules})
    importlib.import_module("beside")
    try:
        sent = [name for files in local_modules.collect().values() for name in files]
    finally:
        for name in ("beside", "wheeled", "single", "unlisted", "from_module", "developed"):
            del sys.modules[name]
    assert sorted(sent) == ["beside.py", "developed/__init__.py"]


@pytest.fixture
def addresses(monkeypatch):
    """Where sessions would connect to, with None for a private Ray. Nothing starts."""
    asked = []
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("flowrl.runtime.session.check_answers", lambda address: None)
    monkeypatch.setattr("flowrl.runtime.ray_compat.loopback_only", contextlib.nullcontext)
    monkeypatch.setattr(Session, "_init_on_own_thread", lambda self, address: asked.append(address))
    monkeypatch.setattr(Session, "_servers", lambda self: [Server("the head", "127.0.0.1:1")])
    for watch in ("Health", "NodeWatch"):
        monkeypatch.setattr(f"flowrl.runtime.session.{watch}", lambda *arguments: contextlib.nullcontext())
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    return asked


def test_a_ray_job_joins_its_cluster_unless_it_is_given_another(addresses, monkeypatch, caplog):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    session = Session()
    for address in (None, "127.0.0.1:2"):
        session.acquire(address)
        session.release()
    assert (addresses, session.embedded, caplog.text) == (["127.0.0.1:1", "127.0.0.1:2"], False, "")
    assert not on_this_machine(RayExecutor())


def test_outside_a_job_ray_address_is_named_once_as_unused(addresses, caplog):
    session = Session()
    for _ in range(2):
        session.acquire(None)
        session.release()
    assert addresses == [None, None]
    assert caplog.text.count("RAY_ADDRESS=127.0.0.1:1 is not used") == 1


@pytest.mark.parametrize(
    ("may_return", "patience_s", "reason"), [(False, 60, "has ended"), (True, 60, None), (True, 0, "has not answered")]
)
def test_a_server_that_has_ended_is_lost_at_once_unless_it_may_return(may_return, patience_s, reason):
    reasons = []
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server = health.Server("the head", f"127.0.0.1:{deaf.getsockname()[1]}", may_return)
        watch = health.Health([server], patience_s, reasons.append)
        watch.check()
        watch.check()
    assert [reason in text for text in reasons] == ([True] if reason else [])


def test_reaping_ends_the_marked_processes_and_no_other(tmp_path):
    mark = str(tmp_path)
    marked, other = (subprocess.Popen(["sleep", "100"], env={**os.environ, reaper.MARK: m}) for m in (mark, mark + "x"))
    with marked, other:
        with reaper.reaping(mark):
            pass
        statuses = marked.wait(10), other.poll()
        other.kill()
    assert statuses == (-9, None)


ON_RAY = """
import flowrl, subprocess

class Counter:
    def __init__(self, index):
        simulator = subprocess.Popen(["sleep", "100"])
        simulator.terminate()
        assert simulator.wait(30) == -15

    def one(self):
        return 1

actors = flowrl.Actors(Counter, count=1, max_restarts=1)
plan = flowrl.ParallelCalls(actors, "one") | flowrl.AsyncGather()
flowrl.train(plan, run_dir="run", progress=False, reporters=[lambda report: print("reported", flush=True)])
"""


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["raylet", "gcs_server", "everyone"])
def test_a_run_saves_and_leaves_no_process_when_ray_dies_or_every_process_is_signalled(tmp_path, victim):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", ON_RAY], cwd=tmp_path, env=environment(tmp_path), **pipes) as job:
        try:
            assert job.stdout.readline() == "reported\n"
            started = psutil.Process(job.pid).children(recursive=True)
            if victim == "everyone":
                for process in (*started, job):
                    process.terminate()
            else:
                next(process for process in started if process.name() == victim).kill()
            errors = job.communicate(timeout=120)[1]
        finally:
            job.kill()
    assert (job.returncode, errors) == (143, "") if victim == "everyone" else "RayLostError: Ray is lost" in errors
    assert (tmp_path / "run/checkpoints/000001/manifest.json").exists()
    assert survivors(started, timeout_s=0) == []
