"""Signals and hangs, on a plan that needs no JAX. What ends the process runs in a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import flowrl
from flowrl.cli.main import main
from flowrl.runs import training
from flowrl.runs.saving.checkpoints import find_checkpoint
from flowrl.runs.stopping.cut_off import in_update, stack_at
from flowrl.runs.stopping.watchdog import CutOff, Stop, stopping
from flowrl.runtime.health import RayLostError
from tests.runs.counting import plan, train
from tests.runtime.apart import environment
from tests.runtime.toys import survivors


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    monkeypatch.setattr(training, "ITEM_S", 0.2)
    monkeypatch.setattr(training, "UPDATE_S", 0.2)
    monkeypatch.setattr(training, "CLOSE_S", 0.5)
    monkeypatch.setattr("flowrl.runs.train.CLOSE_S", 0.5)
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Tests may run under nohup.
    yield
    signal.signal(signal.SIGHUP, before)


def hang():
    if not Stop.active.requested:  # A second signal would end the tests' process.
        signal.raise_signal(signal.SIGTERM)
    threading.Event().wait()


def saved_updates(run_dir):
    return [json.loads(path.read_text())["summary"]["updates"] for path in run_dir.glob("checkpoints/0*/manifest.json")]


def at(wanted, action):
    return flowrl.Tap(lambda item: item == wanted and action())


def status_of(*args, **options):
    with pytest.raises(SystemExit) as ended:
        train(*args, **options)
    return ended.value.code


def test_sighup_saves_and_exits_with_129(tmp_path):
    assert status_of(plan() | at(4, lambda: signal.raise_signal(signal.SIGHUP)), run_dir=tmp_path) == 129
    assert saved_updates(tmp_path) == [4]
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL


@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda number, frame: None])
def test_sighup_that_is_ignored_or_handled_does_not_stop_the_run(handler):
    signal.signal(signal.SIGHUP, handler)
    outcome = train(plan() | at(2, lambda: signal.raise_signal(signal.SIGHUP)), stop_updates=5)
    assert outcome.stopped_by == "stop_updates"


def test_a_signal_that_a_wrapper_repeats_at_once_counts_once(tmp_path):
    def twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(plan() | at(4, twice), run_dir=tmp_path)
    assert saved_updates(tmp_path) == [4]


def test_a_stage_that_hangs_is_cut_off_and_named(tmp_path, caplog):
    assert status_of(plan() | at(4, hang), run_dir=tmp_path) == 143
    assert saved_updates(tmp_path) == [4]
    assert f"dropped at {__file__}" in caplog.text
    assert "in hang" in caplog.text


class Pair(flowrl.Operator):
    """Its two counts are equal between items."""

    def __init__(self, hang_at=None):
        self.hang_at, self.counts = hang_at, [0, 0]

    def process(self, item):
        self.counts[0] += 1
        if item == self.hang_at:
            hang()
        self.counts[1] += 1
        yield tuple(self.counts)

    def get_state(self):
        return list(self.counts)

    def set_state(self, state):
        self.counts = state


def test_the_state_of_a_stage_that_was_cut_off_half_way_is_not_saved(tmp_path, caplog):
    train(plan() | Pair(), run_dir=tmp_path, stop_updates=2)
    assert status_of(plan() | Pair(hang_at=4), run_dir=tmp_path, resume=True) == 143
    assert "Pair" in caplog.text
    seen = []
    train(plan() | Pair() | flowrl.Tap(seen.append), run_dir=tmp_path, resume=True, stop_updates=5)
    assert seen == [(3, 3)]


def test_a_slow_call_of_a_stage_with_a_state_gets_the_time_of_an_update(tmp_path, monkeypatch):
    class Slow(Pair):
        def process(self, item):
            if item == 2:
                signal.raise_signal(signal.SIGTERM)
                overdue.wait()
            yield from super().process(item)

    def busy(self, frame):
        answer = original(self, frame)
        if answer:
            overdue.set()
        return answer

    overdue, original = threading.Event(), training.Training._busy
    monkeypatch.setattr(training.Training, "_busy", busy)
    monkeypatch.setattr(training, "UPDATE_S", 20.0)
    assert status_of(plan() | Slow(), run_dir=tmp_path) == 143
    assert find_checkpoint(tmp_path).load()["stages"]["Slow"]["state"] == [2, 2]


def test_a_reporter_that_hangs_does_not_cost_the_checkpoint(tmp_path):
    def reporter(report):
        if report.get("updates"):
            hang()

    assert status_of(plan(), run_dir=tmp_path, reporters=[reporter], report_every_s=1e-9) == 143
    assert saved_updates(tmp_path) == [1]


class Stuck(flowrl.Resource):
    def __init__(self, where):
        super().__init__("stuck")
        self.where, self.closed, self.asked = where, False, 0

    def start(self):
        if self.where == "start":
            hang()

    def get_state(self):
        self.asked += 1
        if self.where == "get_state" and self.asked > 1:  # The first is the check at the start.
            hang()
        return 1

    def close(self):
        self.closed = True
        if self.where == "close":
            hang()


class Holds(flowrl.Operator):
    def __init__(self, resource):
        self.resource = resource

    def process(self, item):
        yield item


@pytest.mark.parametrize(("where", "saved"), [("start", []), ("get_state", [3]), ("close", [3])])
def test_a_resource_that_hangs_is_cut_off_and_closed(tmp_path, where, saved):
    stuck = Stuck(where)
    assert status_of(plan() | Holds(stuck), run_dir=tmp_path, stop_updates=3) == 143
    assert (saved_updates(tmp_path), stuck.closed) == (saved, True)


def test_one_ctrl_c_never_ends_a_users_program(monkeypatch):
    def goes_on(*arguments):
        checks.append(enforce(*arguments))
        if len(checks) == 5:
            watched.set()

    def stubborn():
        signal.raise_signal(signal.SIGINT)
        while not watched.is_set():
            with contextlib.suppress(CutOff):
                watched.wait()

    checks, watched, enforce = [], threading.Event(), Stop._enforce
    monkeypatch.setattr(Stop, "_enforce", goes_on)
    with pytest.raises(KeyboardInterrupt), stopping() as stop:
        stop.attempt(stubborn, limit_s=0.0, unwind_s=0.0)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_cut_off_that_strikes_in_a_finalizer_is_repeated(tmp_path):
    class Garbage:
        def __del__(self):
            hang()

    assert status_of(plan() | at(4, lambda: (bool(Garbage()), hang())), run_dir=tmp_path) == 143
    assert saved_updates(tmp_path) == [4]


@pytest.mark.parametrize("inside", [True, False])
def test_a_started_run_saves_on_a_signal_that_nobody_handles(tmp_path, inside):
    def hang_up():
        signal.raise_signal(signal.SIGHUP)

    with flowrl.start(plan() | at(3 if inside else None, hang_up), run_dir=tmp_path) as run:
        next(run), next(run)
        with pytest.raises(SystemExit, match="129"):
            next(run) if inside else hang_up()
    assert saved_updates(tmp_path) == [3 if inside else 2]


def test_a_started_run_saves_though_a_closing_terminal_repeats_its_signal(tmp_path):
    def hang_up():
        assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL  # Or it would end the tests' process.
        signal.raise_signal(signal.SIGHUP)

    class HangsUp(Pair):
        def get_state(self):
            if self.counts[0]:
                hang_up()
            return super().get_state()

    with pytest.raises(SystemExit, match="129"):
        list(flowrl.start(plan() | at(3, lambda: (hang_up(), hang_up())) | HangsUp(), run_dir=tmp_path))
    assert find_checkpoint(tmp_path).load()["stages"]["HangsUp"]["state"] == [3, 3]


def test_a_second_sigterm_does_not_wait_for_a_started_runs_item(tmp_path, monkeypatch):
    monkeypatch.setattr("flowrl.runtime.embedded.reaper.ECHO_S", -1.0)
    twice = at(3, lambda: [signal.raise_signal(signal.SIGTERM) for _ in range(2)])
    with pytest.raises(SystemExit, match="143"):
        list(flowrl.start(plan() | twice, run_dir=tmp_path))
    assert saved_updates(tmp_path) == []


def test_sighup_saves_a_training_run_while_a_started_one_is_open(tmp_path):
    with flowrl.start(plan(), run_dir=tmp_path / "started"):
        assert status_of(plan() | at(4, lambda: signal.raise_signal(signal.SIGHUP)), run_dir=tmp_path / "run") == 129
    assert saved_updates(tmp_path / "run") == [4]


def test_a_started_run_gives_the_signals_back_when_it_ends(tmp_path):
    list(flowrl.start(plan() | flowrl.Take(1), run_dir=tmp_path))
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL


def test_a_handler_that_a_simulator_installs_at_its_start_is_replaced(tmp_path):
    class Simulator(flowrl.Resource):
        def start(self):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    stopped = plan() | Holds(Simulator("simulator")) | at(4, lambda: signal.raise_signal(signal.SIGTERM))
    assert status_of(stopped, run_dir=tmp_path, stop_updates=9) == 143


def test_an_update_is_waited_for_but_not_users_code_inside_one():
    learner = {"__name__": "flowrl.learning.learner", "sys": sys}
    exec("def update(loss): return sys._getframe(), loss()", learner)
    own, users = learner["update"](lambda: sys._getframe())
    assert (in_update(stack_at(own)), in_update(stack_at(users))) == (True, False)


@pytest.mark.parametrize(
    ("error", "saved"), [(RayLostError("gone"), [4]), (flowrl.ActorLostError("gone"), [4]), (ValueError("gone"), [])]
)
@pytest.mark.parametrize("run", [train, lambda plan, **options: list(flowrl.start(plan, **options))])
def test_losing_ray_or_actors_saves_and_an_error_in_code_does_not(tmp_path, run, error, saved):
    def fail():
        raise error

    with pytest.raises(flowrl.StageError, match="gone"):
        run(plan() | at(4, fail), run_dir=tmp_path)
    assert saved_updates(tmp_path) == saved


def test_watching_leaves_no_thread_process_or_wakeup():
    before = set(threading.enumerate()), psutil.Process().children()
    with stopping():
        pass
    assert set(threading.enumerate()) <= before[0]
    assert set(psutil.Process().children()) <= set(before[1])
    assert signal.set_wakeup_fd(-1) == -1


def test_the_command_line_shows_the_users_lines_behind_an_error(monkeypatch, capsys):
    def users_check():
        raise AssertionError

    def run(arguments):
        try:
            users_check()
        except AssertionError as error:
            raise flowrl.ConfigError("the config was refused") from error

    monkeypatch.setattr("flowrl.cli.plans.run", run)
    assert main(["plans"]) == 2
    assert "in users_check" in capsys.readouterr().err


SCRIPT = """
import contextlib, ctypes, multiprocessing, subprocess, sys, threading, time
import flowrl
from flowrl.runs import training
from flowrl.runs.stopping.watchdog import stopping
from tests.runs.counting import plan, train

def in_c():
    libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)

def with_the_gil():
    libc, lock = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)

def stubbornly():
    while True:
        try:
            time.sleep(1000)
        except BaseException:
            pass

def stage(item):
    if item == 2:  # A signal to a forked child must end the child, and not the run.
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(1000,))
        child.start(), time.sleep(0.2), child.terminate(), child.join()
    if item == 4:
        print(subprocess.Popen(["sleep", "1000"]).pid, flush=True)
        globals()[sys.argv[1]]()

training.ITEM_S = float(sys.argv[2])
with stopping(owns_process=True) if sys.argv[2] == "0.2" else contextlib.nullcontext():
    train(plan() | flowrl.Tap(stage), run_dir="run")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "signals", "status", "saved"),
    [
        ("in_c", [signal.SIGTERM], 143, [4]),
        ("in_c", [signal.SIGINT], 130, [4]),
        ("stubbornly", [signal.SIGHUP], 129, [4]),
        ("with_the_gil", [signal.SIGTERM], -9, []),
        ("in_c", [signal.SIGTERM] * 2, 143, []),
        ("stubbornly", [signal.SIGINT] * 2, 130, []),
        ("with_the_gil", [signal.SIGTERM] * 2, -9, []),
    ],
)
def test_code_that_cannot_be_interrupted_is_ended_with_all_it_started(tmp_path, how, signals, status, saved):
    command = [sys.executable, "-c", SCRIPT, how, "0.2" if len(signals) == 1 else "1000"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment(tmp_path), stdout=subprocess.PIPE, start_new_session=True
    ) as job:
        try:
            simulator = int(job.stdout.readline())
            started = psutil.Process(job.pid).children(recursive=True)
            for number in signals:
                with pytest.raises(subprocess.TimeoutExpired):
                    job.wait(1)
                os.kill(job.pid, number)
            assert job.wait(60) == status
        finally:
            job.kill()
    assert simulator in [process.pid for process in started]
    assert (saved_updates(tmp_path / "run"), survivors(started, timeout_s=10)) == (saved, [])
