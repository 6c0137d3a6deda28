"""The CSV and TensorBoard files say what metrics.jsonl says."""

import csv
import json
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import flowrl
from flowrl.runs import recorded
from flowrl.runs.reporting import metrics
from flowrl.runs.reporting.metrics import MetricsFiles
from tests.runs.counting import plan, train


@pytest.fixture(autouse=True)
def report_after_each_item(monkeypatch):
    monkeypatch.setattr(recorded.RecordedRun, "report_due", True)


def table(folder):
    with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scalars(folder, name):
    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(name)]


def written(folder, *extras):
    files = MetricsFiles(folder)
    files.begin(0, 0.0)
    for step, extra in enumerate(extras, 1):
        files.append({"elapsed_s": step, "env_steps": step * 10**10, "updates": 0, **extra})
    return files


def test_a_late_column_is_empty_before_it_appears_and_unknown_values_are_left_out(tmp_path):
    written(tmp_path, {"early": None}, {"early": 0.5, "late": -2}, {"early": 1e300})
    assert [(row["early"], row["late"]) for row in table(tmp_path)] == [("", ""), ("0.5", "-2"), ("1e+300", "")]
    assert scalars(tmp_path, "early") == [(2 * 10**10, 0.5)]
    assert scalars(tmp_path, "late") == [(2 * 10**10, -2)]


def test_a_large_table_keeps_its_rows_coming_and_has_every_column_in_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "SMALL_CSV_BYTES", 0)
    monkeypatch.setattr(metrics.time, "monotonic", iter(range(100)).__next__)
    files = written(tmp_path, {"a": 1}, {"a": 2, "b": 3})
    monkeypatch.undo()
    assert [(row["a"], row.get("b")) for row in table(tmp_path)] == [("1", None), ("2", None)]
    files.flush()
    assert [(row["a"], row["b"]) for row in table(tmp_path)] == [("1", ""), ("2", "3")]


def test_names_stay_text(tmp_path):
    formulas, others = ["=1+1", "+a", "-a", "@SUM(A1)", "\t=1", " =1", "'=1+1"], ['a,"b"\r\nc', "équipe/loss", "a=b"]
    written(tmp_path, {name: index for index, name in enumerate(formulas + others)})
    assert list(table(tmp_path)[0])[3:] == [f"'{name}" for name in formulas] + others
    assert scalars(tmp_path, "équipe/loss") == [(10**10, 8)]


def test_a_resume_from_an_earlier_checkpoint_leaves_no_doubled_or_stale_row(tmp_path):
    train(plan(returns=[1.0] * 9), run_dir=tmp_path, stop_updates=2)
    lost = train(plan(returns=[-1.0] * 9), run_dir=tmp_path, stop_updates=6, resume=True).checkpoint
    watching = EventAccumulator(str(tmp_path)).Reload()
    shutil.rmtree(lost)
    train(plan(returns=[3.0] * 9), run_dir=tmp_path, stop_updates=4, resume=True)
    reports = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    expected = [(one["updates"], one["episode_return_mean"]) for one in reports if one["episode_return_mean"]]
    assert set(expected) == {(1, 1), (2, 1), (3, 3), (4, 3)}
    rows = [row for row in table(tmp_path) if row["episode_return_mean"]]
    assert [(int(row["updates"]), float(row["episode_return_mean"])) for row in rows] == expected
    assert scalars(tmp_path, "episode_return_mean") == expected
    assert [(event.step, event.value) for event in watching.Reload().Scalars("episode_return_mean")] == expected


def test_a_run_records_its_seed_and_versions_and_those_of_a_resume(tmp_path, monkeypatch):
    train(plan(), run_dir=tmp_path, stop_updates=1, seed=7)
    monkeypatch.setattr("platform.python_version", lambda: "9.9")
    for updates in (2, 3):
        train(plan(), run_dir=tmp_path, stop_updates=updates, resume=True)
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["format_version"], record["seed"], record["stages"]) == (1, 7, plan().stage_names)
    assert record["versions"].keys() >= {"python", "flowrl", "jax", "ray"}
    assert [versions["python"] for versions in record["resumed_with"]] == ["9.9"]


def test_a_handles_report_reaches_all_three(tmp_path):
    with flowrl.start(plan(), run_dir=tmp_path) as run:
        next(run)
        run.report()
        assert (table(tmp_path)[0]["updates"], scalars(tmp_path, "updates")) == ("1", [(1, 1)])
