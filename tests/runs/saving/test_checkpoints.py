"""Run folders and checkpoints as files, on a plan that needs no JAX."""

import errno
import io
import json
import logging
import os
import pathlib
import resource
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import flowrl
from flowrl.dataflow.runner.run import Run
from flowrl.runs.saving import state
from tests.runs.counting import plan, train

ROOT = pathlib.Path(__file__).parents[3]
EACH_ITEM = 1e-9


def names(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def reports(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def two_checkpoints(tmp_path):
    """A run that was saved at 3 and at 5 updates."""
    train(plan(), run_dir=tmp_path, stop_updates=3)
    train(plan(), run_dir=tmp_path, stop_updates=5, resume=True)
    return tmp_path


def test_a_resume_goes_on_with_resources_operators_and_counters(two_checkpoints):
    seen = []
    resumed = plan() | flowrl.Tap(seen.append)
    outcome = train(resumed, run_dir=two_checkpoints, stop_updates=8, resume=True)
    assert seen == [6, 7, 8]
    assert resumed.resources["total"].value[0] == outcome.report["updates"] == 8
    times = [report["elapsed_s"] for report in reports(two_checkpoints / "metrics.jsonl")]
    assert times == sorted(times)


def test_a_new_stage_starts_fresh_and_a_kept_one_does_not(tmp_path):
    seen = []
    train(plan() | flowrl.Chunk(4), run_dir=tmp_path, stop_updates=6)
    edited = plan() | flowrl.Chunk(4) | flowrl.Take(2) | flowrl.Tap(seen.append)
    assert train(edited, run_dir=tmp_path, resume=True).stopped_by == "end"
    assert seen == [[5, 6, 7, 8], [9, 10, 11, 12]]


def test_a_saved_state_that_nothing_takes_is_named(tmp_path, caplog):
    train(plan() | flowrl.Chunk(4), run_dir=tmp_path, stop_updates=2)
    train(plan() | flowrl.Chunk(4).named("Fours"), run_dir=tmp_path, stop_updates=3, resume=True)
    assert caplog.messages == ["this plan has nothing to take the saved state of Chunk, so that is dropped"]


@pytest.mark.parametrize("exists", [True, False])
def test_resume_on_an_empty_folder_starts_fresh(tmp_path, exists):
    run_dir = tmp_path if exists else tmp_path / "new" / "run"
    assert train(plan(), run_dir=run_dir, stop_updates=2, resume=True).report["updates"] == 2


def test_resuming_a_finished_run_trains_and_saves_nothing(two_checkpoints):
    profile = (two_checkpoints / "profile.json").read_text()
    outcome = train(plan(), run_dir=two_checkpoints, stop_updates=5, resume=True)
    assert (outcome.report["updates"], outcome.checkpoint.name) == (5, "000002")
    assert names(two_checkpoints) == ["000001", "000002"]
    assert (two_checkpoints / "profile.json").read_text() == profile


def test_an_existing_run_is_never_overwritten(two_checkpoints):
    before = contents(two_checkpoints)
    with pytest.raises(flowrl.ConfigError, match="already holds a run"):
        train(plan(), run_dir=two_checkpoints, stop_updates=1)
    assert contents(two_checkpoints) == before


@pytest.mark.parametrize("resume", [True, False])
def test_a_folder_of_other_files_is_left_alone(tmp_path, resume):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(flowrl.ConfigError, match="holds no run"):
        train(plan(), run_dir=tmp_path, stop_updates=1, resume=resume)
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_a_fresh_volume_with_the_jobs_log_on_it_counts_as_empty(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "slurm-7.out").write_text("started")
    assert train(plan(), run_dir=tmp_path, stop_updates=1, resume=True).report["updates"] == 1
    assert (tmp_path / "slurm-7.out").read_text() == "started"


def test_a_run_that_cannot_start_leaves_no_folder(tmp_path):
    with pytest.raises(flowrl.ConfigError, match="no run folder"):
        train(plan(), run_dir=tmp_path / "run", init_from=tmp_path / "missing")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("part", "message"), [("run.json", "is a file"), ("checkpoints", "give the run's folder")])
def test_a_part_of_a_run_is_not_taken_for_the_run(two_checkpoints, part, message):
    with pytest.raises(flowrl.ConfigError, match=message):
        train(plan(), init_from=two_checkpoints / part, stop_updates=1)


def test_two_runs_cannot_write_to_one_folder(tmp_path):
    errors = []

    def second_run():
        try:
            train(plan(), run_dir=tmp_path, stop_updates=1, resume=True)
        except flowrl.ConfigError as error:
            errors.append(str(error))

    def start_second(item):
        thread = threading.Thread(target=second_run)
        thread.start()
        thread.join()

    train(plan() | flowrl.Tap(start_second), run_dir=tmp_path, stop_updates=1)
    assert len(errors) == 1
    assert "another run is writing" in errors[0]


def test_the_newest_few_and_the_best_are_kept(tmp_path):
    returns = [1, 9, 2, 3, 4, 5]
    train(plan(returns=returns), run_dir=tmp_path, stop_updates=6, checkpoint_every_s=EACH_ITEM, keep_checkpoints=2)
    manifests = sorted(tmp_path.glob("checkpoints/*/manifest.json"))
    assert [json.loads(path.read_text())["summary"]["score"] for path in manifests] == [9, 4, 5]


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def largest_array_file(checkpoint):
    return max((path for path in checkpoint.glob("arrays/**/d/*")), key=lambda path: path.stat().st_size)


DAMAGES = {
    "no manifest": lambda path: (path / "manifest.json").unlink(),
    "cut manifest": lambda path: os.truncate(path / "manifest.json", 50),
    "edited manifest": lambda path: (path / "manifest.json").write_text(
        (path / "manifest.json").read_text().replace('"seen": 5', '"seen": 6')
    ),
    "no arrays": lambda path: shutil.rmtree(path / "arrays"),
    "flipped bit": lambda path: flip_a_byte(largest_array_file(path)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_falls_back_and_later_reports_are_set_aside(two_checkpoints, damage, caplog):
    DAMAGES[damage](two_checkpoints / "checkpoints" / "000002")
    seen = []
    train(plan() | flowrl.Tap(seen.append), run_dir=two_checkpoints, stop_updates=4, resume=True)
    assert seen == [4]
    assert "000002 is damaged" in caplog.text
    assert names(two_checkpoints) == ["000001", "000002", "000002.damaged"]
    assert [report["updates"] for report in reports(two_checkpoints / "metrics.jsonl")][-2:] == [3, 4]
    assert reports(two_checkpoints / "metrics.set-aside.jsonl")[-1]["updates"] == 5


def test_with_every_checkpoint_damaged_nothing_is_changed(two_checkpoints):
    for path in (two_checkpoints / "checkpoints").iterdir():
        DAMAGES["flipped bit"](path)
    before = contents(two_checkpoints)
    with pytest.raises(flowrl.ConfigError, match="every checkpoint is damaged"):
        train(plan(), run_dir=two_checkpoints, stop_updates=9, resume=True)
    assert contents(two_checkpoints) == before


@pytest.mark.parametrize("name", ["run.json", "checkpoints/000002/manifest.json"])
def test_a_newer_format_is_refused_rather_than_passed_over(two_checkpoints, name):
    path = two_checkpoints / name
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 99}))
    with pytest.raises(flowrl.ConfigError, match=r"format version 99.*upgrade flowrl"):
        train(plan(), run_dir=two_checkpoints, stop_updates=9, resume=True)


def test_a_kill_in_the_middle_of_writing_leaves_a_folder_that_resumes(two_checkpoints):
    shutil.copytree(two_checkpoints / "checkpoints/000002", two_checkpoints / "checkpoints/.draft-000003")
    with (two_checkpoints / "metrics.jsonl").open("a") as file:
        file.write('{"elapsed_s": 1.')
    train(plan(), run_dir=two_checkpoints, stop_updates=6, resume=True)
    assert names(two_checkpoints) == ["000001", "000002", "000003"]
    assert reports(two_checkpoints / "metrics.jsonl")[-1]["updates"] == 6


def test_a_disk_that_fills_up_damages_nothing(two_checkpoints):
    """A limit on file sizes makes real writes fail part of the way, in Orbax's own code too."""
    script = (
        "import numpy as np, flowrl, resource, sys\n"
        "from tests.runs.counting import plan, train\n"
        "made = plan()\n"
        "total = made.resources['total']\n"
        "def fill(item):\n"
        "    total.value = np.random.default_rng(0).random(100_000)\n"
        f"    resource.setrlimit({resource.RLIMIT_FSIZE}, (20_000, 20_000))\n"
        "train(made | flowrl.Tap(fill), run_dir=sys.argv[1], resume=True, stop_updates=6, checkpoint_every_s=None)\n"
    )
    before = contents(two_checkpoints / "checkpoints")
    done = subprocess.run([sys.executable, "-c", script, two_checkpoints], cwd=ROOT, capture_output=True, text=True)
    assert "could not write the checkpoint" in done.stderr
    assert contents(two_checkpoints / "checkpoints") == before
    resumed = plan()
    train(resumed, run_dir=two_checkpoints, stop_updates=7, resume=True)
    assert resumed.resources["total"].value[0] == 7


def test_training_goes_on_while_the_disk_is_full(tmp_path, monkeypatch, caplog):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_then_free(item):
        monkeypatch.setattr(os, "fsync", no_space) if item == 1 else monkeypatch.undo()

    outcome = train(plan() | flowrl.Tap(fill_then_free), run_dir=tmp_path, stop_updates=2, checkpoint_every_s=EACH_ITEM)
    assert "No space left on device; training goes on" in caplog.text
    assert json.loads((outcome.checkpoint / "manifest.json").read_text())["summary"]["updates"] == 2
    assert not list(tmp_path.glob("checkpoints/.draft*"))


def test_training_goes_on_while_its_log_cannot_be_written(tmp_path, monkeypatch):
    class FullLog(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sys, "stdout", FullLog())
    assert flowrl.train(plan(), run_dir=tmp_path, stop_updates=2).checkpoint.exists()


def test_actors_that_a_signal_ends_during_a_periodic_save_do_not_cost_the_last_one(tmp_path, monkeypatch):
    def drained(run, timeout_s):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        raise flowrl.FlowrlError("the actors are gone")

    monkeypatch.setattr(Run, "drained", drained)
    with pytest.raises(KeyboardInterrupt):
        train(plan(), run_dir=tmp_path, checkpoint_every_s=EACH_ITEM)
    assert names(tmp_path) == ["000001"]


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_and_then_takes_its_course(tmp_path, number, raised):
    handler = signal.getsignal(number)
    with pytest.raises(raised):
        train(plan() | flowrl.Tap(lambda item: item == 4 and signal.raise_signal(number)), run_dir=tmp_path)
    assert signal.getsignal(number) is handler
    seen = []
    train(plan() | flowrl.Tap(seen.append), run_dir=tmp_path, stop_updates=5, resume=True)
    assert seen == [5]


def test_a_state_that_cannot_be_stored_is_named_at_the_start(tmp_path):
    class Keeper(flowrl.Operator):
        def process(self, item):
            raise AssertionError("it must not get this far")

        def get_state(self):
            return {"seen": [{1, 2}]}

    with pytest.raises(flowrl.FlowrlError, match=r"Keeper: its state\['seen'\]\[0\] is a set"):
        train(plan() | Keeper(), run_dir=tmp_path)


def test_checkpoint_options_without_a_folder_are_refused():
    for option in ({"resume": True}, {"checkpoint_replay": True}, {"checkpoint_every_s": 5}):
        with pytest.raises(flowrl.ConfigError, match="run_dir"):
            train(plan(), stop_updates=1, **option)


def test_states_come_back_from_json_as_they_were():
    batch = flowrl.Batch(obs={"a": np.arange(6, dtype=np.uint8).reshape(3, 2)}, reward=np.ones((2, 2)), env_steps=3)
    plain = {"$": (1, "a", None), 3: [float("inf"), 2**100, True], ("k", 1): range(3), "e": flowrl.Episode(1.5, 2)}
    arrays = []
    data = json.dumps(state.encode([plain, np.float32(0.1), np.zeros((0, 3), np.int8), batch], arrays), allow_nan=False)
    same, scalar, empty, restored = state.decode(json.loads(data), arrays)
    assert same == plain
    assert (type(scalar), scalar) == (np.float32, np.float32(0.1))
    assert (empty.shape, empty.dtype) == ((0, 3), np.int8)
    assert (restored.obs["a"].tolist(), restored.env_steps) == (batch.obs["a"].tolist(), 3)


def test_saving_leaves_the_root_logger_unconfigured(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    train(plan(), run_dir=tmp_path, stop_updates=1)
    assert (names(tmp_path), logging.root.handlers) == (["000001"], [])
