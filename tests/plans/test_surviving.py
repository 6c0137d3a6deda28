"""Every plan outlives a worker, resumes where it stopped, and exports the policy that it trained."""

import jax
import numpy as np
import pytest

import flowrl
from flowrl import Tap
from flowrl.policies.network import step
from tests.plans.toys import PLANS, counters, linear_for, make_plan, same
from tests.tiers import quick_only


@pytest.mark.parametrize("name", quick_only(PLANS, "ppo", "appo", "dqn", "apex"))
def test_it_loses_a_worker_resumes_and_exports(name, tmp_path):
    def build():
        return make_plan(name, env=counters(plan=name)[0], network=linear_for(name), num_workers=2, target_tau=0.5)

    first, second = build(), build()
    workers, learner = first.resources["workers"], second.resources["learner"]
    losing = first | Tap(lambda result: workers.members[1].ref.kill() if result.updates == 2 else None)
    report = flowrl.train(losing, stop_updates=12, run_dir=tmp_path, progress=False).report
    assert report["restarts"] == 1

    flowrl.train(second, stop_updates=report["updates"], run_dir=tmp_path, resume=True, progress=False)
    assert same(jax.device_get(learner.state), jax.device_get(first.resources["learner"].state))

    obs = np.array([[0, 3], [2, 3], [4, 5]], np.float32)
    greedy = learner.policy.exploration.greedy(step(learner.module(), obs))
    expected = learner.policy.model.decoder.decode(np.asarray(greedy))
    np.testing.assert_allclose(flowrl.load_policy(tmp_path).act(obs), expected, atol=1e-6)


def test_ppo_stays_on_policy_when_it_resumes_half_a_batch_on_more_workers(tmp_path):
    def build(workers):
        return make_plan("ppo", env=counters()[0], network=linear_for("ppo"), num_workers=workers, batch_rows=64)

    flowrl.train(build(1), stop_env_steps=1, run_dir=tmp_path, progress=False)
    lags = []
    resumed = build(2) | Tap(lambda result: lags.append(result.weights_lag))
    flowrl.train(resumed, stop_updates=3, run_dir=tmp_path, resume=True, progress=False)
    assert lags == [0, 0, 0]
