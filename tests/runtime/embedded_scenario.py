"""Uses embedded Ray in a fresh process, and notes what happened. `test_session.py` judges the notes."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

import psutil

from flowrl import Actors, AsyncGather, Map, ParallelCalls, StageError, SyncGather, Take
from tests.runtime.apart import write_notes
from tests.runtime.toys import Probe, survivors, warnings_logged


class Watcher(threading.Thread):
    """Keeps looking at this process and its descendants, from before Ray starts."""

    def __init__(self):
        super().__init__(daemon=True)
        self.stop = threading.Event()
        self.processes, self.commands, self.listening, self.peers = set(), set(), set(), set()

    def run(self):
        while not self.stop.wait(0.1):
            self.look()

    def look(self):
        children = psutil.Process().children(recursive=True)
        self.processes.update(children)
        for process in [psutil.Process(), *children]:
            with contextlib.suppress(psutil.Error):
                self.commands.add(" ".join(os.path.basename(word) for word in process.cmdline()[:3])[:80])
                for connection in process.net_connections("inet"):
                    if connection.raddr:
                        self.peers.add(connection.raddr.ip)
                    elif connection.status == psutil.CONN_LISTEN or connection.status == psutil.CONN_NONE:
                        self.listening.add(connection.laddr.ip)


def ask_with_another_token():
    import ray

    address = ray.get_runtime_context().gcs_address
    code = f"import ray._raylet as r; r.GcsClient(address={address!r}).get_all_job_info(timeout=20)"
    settings = {**os.environ, "RAY_AUTH_TOKEN": "0" * 64, "RAY_py_gcs_connect_timeout_s": "2"}
    done = subprocess.run([sys.executable, "-c", code], env=settings, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stderr[-600:]


def main():
    notes, watcher, before = {}, Watcher(), dict(os.environ)
    watcher.start()

    def left():
        threads = [thread.name for thread in threading.enumerate() if thread not in (threading.main_thread(), watcher)]
        return survivors(list(watcher.processes), timeout_s=10) + threads

    probes = Actors(Probe, count=1)
    with warnings_logged() as notes["warnings"], probes:
        notes["stranger"] = ask_with_another_token()
        with contextlib.suppress(Exception):
            probes.call(0, "exit").result()
        notes["after_a_death"] = len(list(ParallelCalls(probes, "pid") | AsyncGather() | Take(3)))
        notes["sigterm_is_default"] = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        watcher.look()
    notes["left_after_a_run"] = left()

    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 1}'  # So that this costs the same on a large machine.
    crowd, pids = Actors(Probe, count=3, name="crowd"), []

    def fail_after_a_round(pid):
        pids.append(pid)
        watcher.look()
        return 1 / (3 - len(pids))

    with warnings_logged() as notes["crowd_warnings"]:
        try:
            list(ParallelCalls(crowd, "pid") | SyncGather() | Map(fail_after_a_round))
        except StageError as error:
            notes["error"] = str(error)
    del os.environ["RAY_OVERRIDE_RESOURCES"]
    notes["left_after_an_error"] = left()
    watcher.stop.set()
    watcher.join()
    changed = {name for name, _ in before.items() ^ os.environ.items() if name.startswith("RAY_")}
    changed.discard("RAY_CLIENT_MODE")  # Importing Ray sets it.
    seen = {key: sorted(getattr(watcher, key)) for key in ("commands", "listening", "peers")}
    write_notes({**notes, **seen, "crowd": len(set(pids)), "changed": sorted(changed)})


if __name__ == "__main__":
    main()
