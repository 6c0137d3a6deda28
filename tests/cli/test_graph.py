import os
import pathlib
import subprocess
import sys

import pytest

import flowrl
from flowrl.cli.main import main

ROOT = pathlib.Path(__file__).parents[2]


def gathered():
    return ungathered() | flowrl.SyncGather()


def ungathered():
    return flowrl.ParallelCalls(flowrl.Actors(int, count=2), "bit_length")


@pytest.fixture(autouse=True)
def _nothing_starts(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(flowrl.Resource, "acquire", lambda *_: pytest.fail("drawing started a resource"))


def test_it_draws_a_plan_with_its_settings(capsys):
    assert main(["graph", "apex", "--env", "CartPole-v1", "--num-workers", "7"]) == 0
    text = capsys.readouterr().out
    assert "on workers: 7 actors on ray" in text
    assert "ReplayRatio" in text


def test_a_built_in_plan_needs_no_settings(capsys):
    assert main(["graph", "ppo"]) == 0
    assert "SyncGather" in capsys.readouterr().out


@pytest.mark.parametrize(("kind", "mark"), [("text", "on actors"), ("mermaid", "flowchart TD"), ("html", "<div")])
def test_it_draws_in_each_format(capsys, kind, mark):
    assert main(["graph", f"{__name__}:gathered", "--format", kind]) == 0
    assert mark in capsys.readouterr().out


def test_it_takes_a_config_file_of_train_and_writes_nothing(capsys, tmp_path):
    (tmp_path / "run.yaml").write_text(f"plan: {__name__}:gathered\nexecutor: inline\nrun_dir: out\nstop_updates: 3")
    assert main(["graph", "--config", "run.yaml"]) == 0
    assert "2 actors inline" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()


def test_it_refuses_a_miswired_plan_as_train_does(capsys):
    assert main(["graph", f"{__name__}:ungathered"]) == 2
    refusal = capsys.readouterr()
    assert main(["train", f"{__name__}:ungathered"]) == 2
    assert "no gather" in refusal.err
    assert refusal == capsys.readouterr()


def test_an_unknown_format_is_a_usage_error(capsys):
    assert main(["graph", f"{__name__}:gathered", "--format", "mermad"]) == 2
    assert "mermaid" in capsys.readouterr().err


@pytest.mark.parametrize(("unbuffered", "status"), [("", 0), ("1", 141)])
@pytest.mark.parametrize("arguments", [["graph", f"{__name__}:gathered"], ["--help"], ["--version"]], ids=" ".join)
def test_a_reader_that_has_left_causes_no_traceback_and_only_a_finished_command_succeeds(arguments, unbuffered, status):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "flowrl", *arguments]
    environment = {**os.environ, "PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=environment, cwd=ROOT)
    os.close(writing)
    assert (done.returncode, done.stderr) == (status, b"")
