import numpy as np
import pytest

import flowrl
from flowrl.runs import recorded
from flowrl.runs.saving.checkpoints import find_checkpoint
from tests.runs.counting import plan, train


@pytest.fixture(autouse=True)
def report_after_each_item(monkeypatch):
    monkeypatch.setattr(recorded.RecordedRun, "report_due", True)


def fails_at_three(report):
    if report["updates"] >= 3:
        raise KeyError("mine")


def test_each_gets_its_own_copy_of_every_report_and_a_count_does_not_stop_the_run():
    seen = []
    outcome = train(plan(), stop_updates=3, reporters=[dict.clear, seen.append, lambda report: 1])
    assert outcome.stopped_by == "stop_updates"
    assert ({report["updates"] for report in seen}, seen[-1]) == ({0, 1, 2, 3}, outcome.report)


@pytest.mark.parametrize("kind", [bool, np.bool_])
def test_true_stops_the_run_and_saves_it(tmp_path, kind):
    outcome = train(plan(), run_dir=tmp_path, reporters=[lambda report: kind(report["updates"] == 3)])
    assert (outcome.stopped_by, find_checkpoint(tmp_path).summary["updates"]) == ("reporter", 3)


@pytest.mark.parametrize("stop_updates", [3, 9])
def test_an_error_is_raised_once_the_run_is_saved_and_closed(tmp_path, stop_updates):
    made = plan()
    with pytest.raises(KeyError, match="mine"):
        train(made, run_dir=tmp_path, stop_updates=stop_updates, reporters=[fails_at_three])
    assert (find_checkpoint(tmp_path).summary["updates"], made.resources["total"].running) == (3, False)


def test_a_started_run_reports_as_it_works_and_ends_when_told_to(tmp_path):
    run = flowrl.start(plan(), run_dir=tmp_path, reporters=[lambda report: report["updates"] == 3])
    assert (list(run), run.closed, find_checkpoint(tmp_path).summary["updates"]) == ([1, 2, 3], True, 3)


def test_a_started_run_loses_no_result_to_a_reporters_error():
    run, results = flowrl.start(plan(), reporters=[fails_at_three]), []
    with pytest.raises(KeyError, match="mine"):
        results.extend(run)
    assert results + list(run) == [1, 2, 3]


@pytest.mark.parametrize(("reporters", "message"), [(print, "a list of functions"), (["wandb"], "not 'wandb'")])
def test_what_is_no_reporter_is_refused(reporters, message):
    with pytest.raises(flowrl.ConfigError, match=message):
        train(plan(), reporters=reporters)
