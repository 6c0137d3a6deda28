import contextlib
import json
import os
import pathlib
import pty
import re
import signal
import subprocess
import sys

import pytest

from flowrl.cli.main import main
from flowrl.cli.train import _new_folder
from flowrl.dataflow.runner.run import Run
from flowrl.runtime.session import Session

SMALL = [
    "--hidden-sizes",
    "8",
    "--envs-per-worker",
    "2",
    "--fragment-length",
    "8",
    "--epochs",
    "1",
    "--minibatches",
    "1",
]
REQUIRED = {"elapsed_s", "env_steps", "trained_rows", "updates", "episodes", "episode_return_mean"}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def last_report(run_dir):
    return json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[-1])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian ppo", "did you mean 'train'"),
        ("train", "name a plan"),
        ("train apx", "did you mean 'apex'"),
        ("train nowhere:plan", "no module 'nowhere'"),
        ("train flowrl_plans:apo", "did you mean"),
        ("train appo --env CartPole", "did you mean 'CartPole-v1'"),
        ("train appo --env nowhere:make", "no module 'nowhere'"),
        ('train appo --env-kwargs {"gravty":1}', "could not make CartPole-v1"),
        ("train appo --learning-rat 1", "did you mean '--learning-rate'"),
        ("train appo --workers 1", "did you mean '--num-workers'"),
        ("train appo --quagmires 3", "no option --quagmires; --help lists the settings"),
        ("train pqn --quantiles 3", "no option --quantiles; it is a setting of apex, dqn, ppo-dqn, r2d2, tqc"),
        ("train appo --gamma 1.5", "gamma must be at most 1"),
        ("train appo --num-workers -1", "at least 0"),
        ("train appo --num-workers two", "--num-workers must be a whole number"),
        ("train appo --executor rai", "did you mean 'ray'"),
        ("train appo --seed", "expected one argument"),
        ("train appo extra", "unexpected argument 'extra'"),
        ("train appo --envs-per-worker 32 --fragment-length 32 --batch-rows 1000", "such as 1024"),
        ("train appo --envs-per-worker 8 --minibatches 3", "minibatches=3 does not divide"),
        ("train ppo --num-workers 2 --envs-per-worker 4 --fragment-length 8 --batch-rows 32", "whole rounds of 64"),
        ("train apex --capacity 9000 --warmup-rows 10000", "more than the buffer's capacity"),
        ("train apex --capacity 100 --warmup-rows 10", "one fragment in each shard"),
        ("train apex --env Pendulum-v1", "needs Discrete actions"),
        ("train appo --num-devices 64", "JAX finds"),
        ("train appo --executor inline --address auto", "no effect"),
        ("train appo --resume", "resume needs run_dir"),
        ("train --resume --run-dir typo", "there is no typo/config.json to resume from"),
        ("train run.yaml", "put --config before it"),
        ("train --config a.yaml --config b.yaml", "--config is given twice"),
        ("train appo --config missing.yaml", "No such file"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_before_ray_starts(command, message, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(Session, "acquire", lambda *args: pytest.fail("Ray was started"))
    monkeypatch.setattr(Run, "open", lambda *args: pytest.fail("the run was started"))
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_an_unknown_key_names_the_file_and_the_nearest_key(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text("plan: PPO\nepoch: 3\n")
    assert main(["train", "--config", "run.yaml"]) == 2
    assert "run.yaml: ppo has no setting 'epoch'; did you mean 'epochs'?" in capsys.readouterr().err


def test_flags_win_over_the_file_and_a_resume_keeps_the_stored_settings(tmp_path, capsys):
    (tmp_path / "run.toml").write_text('plan = "ppo"\nenv = "Pendulum-v1"\nseed = 1\nstop-updates = 99\ngamma = 0.9\n')
    flags = ["--seed", "2", "--stop_updates=3", "--no-normalize-obs", "--stop-return", "-1e-3", *SMALL]
    assert main(["train", "--config", "run.toml", *flags]) == 0
    (run_dir,) = (tmp_path / "runs").iterdir()
    stored = json.loads((run_dir / "config.json").read_text())
    assert (stored["seed"], stored["gamma"], stored["normalize_obs"], stored["stop_return"]) == (2, 0.9, False, -0.001)
    report = last_report(run_dir)
    assert report.keys() >= REQUIRED
    assert (report["updates"], report["env_steps"], report["episode_return_mean"]) == (3, 48, None)
    output = capsys.readouterr().out
    assert "Reached --stop-updates" in output
    assert "\x1b" not in output

    assert main(["train", "--config", "run.toml", "--run-dir", str(run_dir)]) == 2
    assert main(["train", "--resume", "--run-dir", str(run_dir), "--stop-env-steps", "80"]) == 0
    assert (last_report(run_dir)["updates"], last_report(run_dir)["env_steps"]) == (5, 80)
    assert json.loads((run_dir / "config.json").read_text())["env"] == "Pendulum-v1"
    assert json.loads((run_dir / "config.1.json").read_text()) == stored


OWN_PLAN = '''
from __future__ import annotations
import dataclasses, enum, itertools, flowrl

@dataclasses.dataclass
class Settings:
    size: int
    fail: bool = False

class Count(flowrl.Operator):
    def __init__(self, config):
        self.config = config
    def process(self, item):
        if self.config.fail:
            raise KeyError("my own mistake")
        self.context.count("updates", self.config.size)
        self.context.log("[bold]seed", self.context.seed)
        yield item

def plan(config: Settings):
    """Counts."""
    return itertools.count() | Count(config)

def on_ray(config: Settings):
    counters = flowrl.Actors(itertools.count, count=1, executor="ray")
    return flowrl.ParallelCalls(counters, "__next__") | flowrl.AsyncGather() | Count(config)

class Speed(enum.StrEnum):
    FAST = "fast"

@dataclasses.dataclass
class Unusual(Settings):
    env: object = Count
    speed: Speed = Speed.FAST
    pay: dict = dataclasses.field(default_factory=dict)

configs = []

def unusual(config: Unusual):
    configs.append(config)
    return plan(config)

def untyped(config):
    pass
'''


def test_a_plan_from_the_current_folder_with_a_plain_dataclass(tmp_path, capsys):
    (tmp_path / "my_own_plan.py").write_text(OWN_PLAN)
    assert main(["train", "my_own_plan:plan", "--size", "5", "--stop-updates", "12", "--run-dir", "a"]) == 0
    assert last_report(tmp_path / "a")["updates"] == 15
    assert main(["train", "my_own_plan:plan"]) == 2
    assert "'size' is required" in capsys.readouterr().err
    assert main(["train", "my_own_plan:untyped"]) == 2
    assert "annotate its first parameter" in capsys.readouterr().err
    assert main(["train", "my_own_plan:plan", "--size", "1", "--fail"]) == 1
    error = capsys.readouterr().err
    assert "Count failed: KeyError: 'my own mistake'" in error
    assert "my_own_plan.py" in error


def test_a_resume_gets_the_same_config_where_json_cannot_say_it(tmp_path):
    (tmp_path / "unusual_plan.py").write_text(OWN_PLAN)
    first = ["unusual_plan:unusual", "--size", "1", "--pay", "{0: 1e-5, 1: 'no'}", "--stop-updates", "1"]
    assert main(["train", *first, "--run-dir", "a"]) == 0
    assert main(["train", "--resume", "--run-dir", "a", "--stop-updates", "2"]) == 0
    before, after = sys.modules["unusual_plan"].configs
    assert before.pay == {0: 1e-5, 1: "no"}
    assert repr(after) == repr(before)


def test_resuming_under_another_plan_is_pointed_out(tmp_path, capsys):
    (tmp_path / "my_own_plan.py").write_text(OWN_PLAN)
    resume = ["--size", "1", "--resume", "--run-dir", "a", "--stop-updates"]
    assert main(["train", "my_own_plan:plan", *resume, "1"]) == main(["train", *resume, "2"]) == 0
    assert not capsys.readouterr().err
    assert main(["train", "my_own_plan:unusual", *resume, "3"]) == 0
    assert "had the plan my_own_plan:plan, and goes on with my_own_plan:unusual" in capsys.readouterr().err


def test_runs_that_start_together_choose_different_folders(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda pattern: "now")
    assert _new_folder("ppo", "CartPole-v1") != _new_folder("ppo", "CartPole-v1")


@pytest.mark.parametrize("env", ["../../up", "a\x1b[2J\n$(b) *", "\N{MATHEMATICAL BOLD CAPITAL A}" * 300, "\udcff"])
def test_any_env_name_gives_one_plain_folder_under_runs(env):
    folder = pathlib.Path(_new_folder("ppo", env))
    folder.mkdir(parents=True)
    assert folder.parent == pathlib.Path("runs")
    assert re.fullmatch(r"ppo[-\w.]+", folder.name)


def test_a_tilde_that_no_shell_has_expanded_means_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "my_own_plan.py").write_text(OWN_PLAN)
    assert main(["train", "my_own_plan:plan", "--size=1", "--stop-updates=1", "--run-dir=~/a"]) == 0
    assert main(["train", "--resume", "--stop-updates=2", "--run-dir=~/a"]) == 0
    assert last_report(tmp_path / "home" / "a")["updates"] == 2


@pytest.mark.parametrize("display", ["pipe", "terminal"])
def test_a_run_whose_reader_is_gone_still_saves_on_a_signal(tmp_path, display):
    """Ctrl-C on `flowrl train ... 2>&1 | tee log` ends tee first."""
    (tmp_path / "my_own_plan.py").write_text(OWN_PLAN)
    reader, writer = os.pipe() if display == "pipe" else pty.openpty()
    command = [sys.executable, "-m", "flowrl", "train", "my_own_plan:plan", "--size", "1", "--run-dir", "a"]
    with subprocess.Popen(command, stdout=writer, stderr=writer, env={**os.environ, "TERM": "xterm"}) as job:
        try:
            os.close(writer)
            shown = b""
            while b"env steps" not in shown:
                shown += (block := os.read(reader, 4096))
                assert block, shown
            os.close(reader)
            job.send_signal(signal.SIGINT)
            assert job.wait(timeout=120) == 130
        finally:
            job.kill()
    assert (tmp_path / "a/checkpoints/000001/manifest.json").exists()


@pytest.mark.parametrize(
    ("number", "status", "plan"),
    [
        pytest.param(signal.SIGINT, 130, ["my_own_plan:on_ray", "--size", "1"], marks=pytest.mark.slow),
        (signal.SIGTERM, 143, ["appo", *SMALL, "--num-workers", "1"]),
    ],
)
def test_a_signal_to_the_whole_job_saves_and_exits_with_its_status(tmp_path, number, status, plan):
    """A terminal or a scheduler signals every process at once, Ray's too."""
    (tmp_path / "my_own_plan.py").write_text(OWN_PLAN)
    command = [sys.executable, "-m", "flowrl", "train", *plan, "--run-dir", "a"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        try:
            assert "env steps" in job.stdout.readline()
            os.killpg(job.pid, number)
            output, errors = job.communicate(timeout=120)
        finally:
            job.kill()
    assert job.returncode == status, errors
    assert "Saved a/checkpoints/000001" in output
    assert "Traceback" not in errors
    manifest = json.loads((tmp_path / "a/checkpoints/000001/manifest.json").read_text())
    assert all(manifest["summary"][name] == last_report(tmp_path / "a")[name] for name in ("env_steps", "updates"))


def test_a_terminal_gets_a_live_panel_in_which_names_stay_text(tmp_path):
    (tmp_path / "my_own_plan.py").write_text(OWN_PLAN)
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "flowrl", "train", "my_own_plan:plan", "--size", "1", "--stop-updates", "3"]
    shown = b""
    with subprocess.Popen(command, stdout=terminal, env={**os.environ, "TERM": "xterm", "PYTHONUTF8": "1"}) as job:
        os.close(terminal)
        with contextlib.suppress(OSError):  # That is how a terminal reports its end.
            while block := os.read(reader, 4096):
                shown += block
    os.close(reader)
    assert job.returncode == 0
    assert shown.startswith(b"Starting...")
    assert "╭" in shown.decode()
    assert "[bold]seed" in shown.decode()


def test_plans_lists_the_built_in_ones(capsys):
    assert main(["plans"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.partition("\n\n")[0].splitlines())
    assert lines.keys() >= {"apex", "appo", "dqn", "ppo"}
    assert "Proximal" in lines["ppo"]
