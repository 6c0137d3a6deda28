"""Whole runs with the learner on a GPU and the workers on the CPU."""

import pytest

import flowrl
from tests.gpu import scenarios
from tests.plans.toys import counters, linear_for, make_plan
from tests.tiers import quick_only

OTHER_PLANS = ("a3c", "r2d2", "sac")


def test_a_run_with_only_cuda_listed_leaves_a_checkpoint_that_acts_and_resumes_on_a_cpu(with_platforms, tmp_path):
    with_platforms("cuda", scenarios.train_and_save, tmp_path)
    with_platforms("cpu", scenarios.open_and_resume, tmp_path)


@pytest.mark.parametrize("name", quick_only(["appo", *OTHER_PLANS], "appo"))
def test_plans_train_there(name, gpus):
    plan = make_plan(name, env=counters(plan=name)[0], network=linear_for(name), prefetch_batches=1)
    assert len(list(plan | flowrl.Take(3))) == 3
    learner = plan.resources["learner"]
    assert learner.updates >= 3
    assert learner.state.key.device == gpus[0]
