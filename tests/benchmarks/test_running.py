"""Taking turns, resuming, isolating and ending contestants."""

import os
import subprocess
import sys

import psutil
import pytest

from benchmarks.harness import isolation, rounds, trial
from benchmarks.harness.environments import CannotRunError, Environments
from benchmarks.harness.field import WORKLOADS
from benchmarks.harness.results import Results


def recording(calls, run):
    def fake(name, settings, seed):
        calls.append((name, seed))
        if name == "rllib":
            raise CannotRunError("broken")
        return {**run(settings), "settings": settings}

    return fake


def test_contestants_take_turns_and_a_second_call_goes_on_from_the_saved_runs(tmp_path):
    calls, names = [], ["flowrl", "sb3", "rllib"]
    fake = recording(calls, lambda settings: {"env_steps_per_s": 1})
    rounds.measure(Results(WORKLOADS["dqn"], tmp_path), names, 1, fake)
    rounds.measure(results := Results(WORKLOADS["dqn"], tmp_path), names, 2, fake)
    assert calls == [("flowrl", 0), ("sb3", 0), ("rllib", 0), ("sb3", 1), ("flowrl", 1)]
    assert results.entries["rllib"].error == "broken"


def test_probes_are_kept_for_one_machine_and_choose_the_settings(tmp_path):
    calls = []
    fake = recording(calls, lambda settings: {"env_steps_per_s": 2 if settings["threads"] == "all" else 1})
    for processor, expected in (("one", 2), ("one", 2), ("another", 4)):
        results = Results(WORKLOADS["dqn"], tmp_path)
        results.move_to({"processor": processor})
        rounds.probe(results, ["flowrl", "sb3"], fake)
        assert len(calls) == expected
    rounds.measure(results, ["sb3"], 1, fake)
    assert results.entries["sb3"].runs[0]["settings"]["threads"] == "all"


def test_seeds_stop_once_the_median_is_over_the_cap(tmp_path):
    calls = []
    fake = recording(calls, lambda settings: {"seconds": None, "cap_s": 60})
    rounds.measure(Results(WORKLOADS["start-up"], tmp_path), ["sb3"], 5, fake)
    assert len(calls) == 3


def test_every_workload_says_how_much_it_trains():
    expected = {"ppo": 4, "ppo-hopper": 4, "appo": 1, "apex": 4, "dqn": 16, "sac": 256, "appo-pong": 1}
    assert {name: WORKLOADS[name].rows_per_env_step for name in expected} == expected


def test_a_ray_peer_is_refused_where_it_cannot_be_isolated(tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "why_unavailable", lambda: "has no namespaces")
    monkeypatch.setattr(Environments, "python", lambda *_: pytest.fail("it was about to be run"))
    for workload, name in (("ppo", "rllib"), ("apex", "rllib-2.7")):
        with pytest.raises(CannotRunError, match="has no namespaces"):
            trial.run_once(WORKLOADS[workload], name, {}, 0, trial.Timing(1, 1, 1), Environments(tmp_path))


def test_an_isolated_command_has_a_loopback_of_its_own():
    if obstacle := isolation.why_unavailable():
        pytest.skip(obstacle)
    code = (
        "import os, socket; server = socket.create_server(('127.0.0.1', 0)); "
        "socket.create_connection(server.getsockname()); print(os.readlink('/proc/self/ns/net'))"
    )
    inside = subprocess.check_output(isolation.isolated([sys.executable, "-c", code]), text=True)
    assert inside.strip() != os.readlink("/proc/self/ns/net")


def follow(code, folder):
    (folder / "run").mkdir()
    command = [sys.executable, "-c", code]
    return trial.follow(command, {}, folder / "run" / "reports", lambda reports, _: next(iter(reports), None), 60)


def test_a_contestant_is_ended_with_what_it_started(tmp_path):
    code = (
        "import subprocess; child = subprocess.Popen(['/bin/sleep', '60'], start_new_session=True); "
        "open('run/reports', 'w').write('{\"pid\": %d}\\n' % child.pid); child.wait()"
    )
    pid = follow(code, tmp_path)["pid"]
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_failure_gives_its_cause_without_folders(tmp_path):
    with pytest.raises(CannotRunError, match=r"status 1: FileNotFoundError: .* 'rom\.bin'"):
        follow("open('/no/such/rom.bin')", tmp_path)
