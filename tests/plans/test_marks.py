"""Each plan's defaults solve the classic tasks, on three seeds."""

import pytest

from benchmarks.learning import MARKS, train


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("mark", MARKS, ids=lambda mark: f"{mark.plan}-{mark.env}")
def test_the_defaults_reach_the_mark(mark, seed):
    report = train(mark, seed, [])
    assert report.get("eval_return_mean", report["episode_return_mean"]) >= mark.mean_return
    assert report["env_steps"] <= mark.within_env_steps
