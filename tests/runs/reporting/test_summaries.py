"""Figures mean what their names say."""

import itertools
import types

import numpy as np
import pytest

import flowrl
from flowrl import Episode
from flowrl.runs.making import make_run
from flowrl.runs.reporting.reports import Monitor
from flowrl.runs.reporting.summaries import Summarizer
from flowrl.runs.saving.checkpoints import find_checkpoint
from tests.runs.counting import plan, train


def figures(summarizer, *infos):
    episodes = [summarizer.numeric(Episode(0.0, 1, info=info)) for info in infos]
    summary = summarizer.summarize("episode", episodes, ["won"])
    return {name.partition("/")[2]: value for name, value in summary.items() if "/" in name}


@pytest.mark.parametrize("true", [True, np.True_, np.array([True])])
def test_a_flag_that_is_set_only_on_success_gives_the_rate_of_success(true, caplog):
    summarizer = Summarizer()
    assert figures(summarizer, {"won": true}, {}, {}, {}) == {"won": 0.25}
    assert figures(summarizer, {}, {}) == {"won": 0.0}
    assert caplog.messages == ["the info key 'won' is missing at the end of 3 of 4 episodes, which count as false"]


@pytest.mark.parametrize(
    ("infos", "expected", "warning"),
    [
        ([{"won": 3}, {"won": np.array(1.0)}], {"won": 2.0}, None),
        ([{"won": 3.0}, {}], {"won": 3.0}, "its mean covers only the others"),
        ([{}, {}], {}, "was in no episode's last info"),
        ([{"won": "yes"}], {}, "is 'yes' in an episode"),
        ([{"won": np.ones(2)}], {}, "is array([1., 1.]) in an episode"),
        ([{"won": float("nan")}], {}, "is nan in an episode"),
    ],
)
def test_an_info_key_without_a_plain_mean_is_named_once(infos, expected, warning, caplog):
    summarizer = Summarizer()
    assert figures(summarizer, *infos) == figures(summarizer, *infos) == expected
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


class Scores(flowrl.Evaluate):
    """Evaluates with no learner and no env: every episode has one return."""

    def __init__(self, amount):
        self.amount, self.workers = amount, types.SimpleNamespace(info_keys=())

    def check(self, site):
        pass

    def setup(self, context):
        self._began_at, self._open = 0, {}

    def process(self, item):
        self._open = {0: types.SimpleNamespace(result=lambda: [Episode(self.amount, 1)])}
        self._finish()
        yield item

    def set_state(self, state):
        pass


def evaluating(**amounts):
    stream = plan()
    for name, amount in amounts.items():
        stream |= Scores(amount).named(name)
    return stream


def returns(report):
    return {name: value for name, value in report.items() if name.endswith("eval_return_mean")}


def test_two_evaluations_report_apart_and_the_first_is_the_score_also_after_a_resume(tmp_path, caplog):
    expected = {"eval_return_mean": 3, "same/eval_return_mean": 3, "held_out/eval_return_mean": 77}
    outcome = train(evaluating(same=3, held_out=77), run_dir=tmp_path, stop_return=50, stop_updates=2)
    assert (outcome.stopped_by, returns(outcome.report)) == ("stop_updates", expected)
    assert find_checkpoint(tmp_path).summary["score"] == 3
    assert "the first, same, also gives eval_return_mean" in caplog.text
    with flowrl.start(evaluating(same=0, held_out=0), run_dir=tmp_path, resume=True) as run:
        assert returns(run.report()) == expected
    with flowrl.start(evaluating(held_out=0), run_dir=tmp_path, resume=True) as run:
        assert returns(run.report()) == {"eval_return_mean": 77}


def test_one_named_evaluation_keeps_the_plain_names(caplog):
    assert returns(train(evaluating(only=3), stop_updates=1).report) == {"eval_return_mean": 3}
    assert not caplog.messages


@pytest.mark.parametrize(("stages", "score"), [({"a": 0}, 77), ({"a": 0, "b": 0}, None)])
def test_a_stored_evaluation_without_a_name_counts_only_where_it_can_be_of_one_stage(stages, score):
    monitor = Monitor(make_run(evaluating(**stages), seed=0, executor=None))
    counts = dict(zip(("elapsed_s", "env_steps", "restarts"), itertools.repeat(0)))
    monitor.set_state({"window": [], "evaluation": flowrl.Evaluation((Episode(77.0, 1),), 1), **counts})
    assert monitor.score() == score
