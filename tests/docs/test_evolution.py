"""The evolution strategies example."""

import numpy as np

import flowrl
from docs.examples import evolution
from flowrl.testing import run_plan


def mean_return(weights):
    player = evolution.Player(index=99)
    player.receive("search", {"mean": weights, "seed": 0, "generation": 0})
    return np.mean([player.play(weights).total_reward for _ in range(10)])


def test_the_weights_improve_until_the_stop_return():
    means = []
    plan = evolution.plan() | flowrl.Tap(means.append)
    outcome = flowrl.train(plan, stop_return=120, stop_updates=40, executor="inline", progress=False)
    assert outcome.stopped_by == "stop_return"
    assert outcome.report["episodes"] == 16 * outcome.report["updates"] == 16 * len(means)
    assert mean_return(np.zeros((2, 4))) < 12
    assert mean_return(means[-1]) > 120
    assert list(plan.resources) == ["actors"]


def test_neither_a_resume_nor_a_lost_actor_changes_the_search(tmp_path):
    whole = run_plan(evolution.plan() | flowrl.Take(3))
    assert np.array_equal(run_plan(evolution.plan() | flowrl.Take(3), order=[0, 1, "kill actors[1]"]), whole)
    with flowrl.start(evolution.plan(), executor="inline", run_dir=tmp_path) as run:
        next(run)
        run.save()
    with flowrl.start(evolution.plan(), executor="inline", run_dir=tmp_path, resume=True) as run:
        assert np.array_equal([next(run), next(run)], whole[1:])
