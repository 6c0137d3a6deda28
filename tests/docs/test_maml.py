"""The MAML example: each worker acts with its own inner step, and that step helps on new tasks."""

import numpy as np
import pytest

import flowrl
from docs.examples import maml, reach


class Recorded(reach.Reach):
    """Says which goal it had."""

    def step(self, action):
        return *super().step(action)[:4], {"goal": self.goal[0]}


def make_plan(**settings):
    return maml.plan(maml.MAMLConfig(env=f"{__name__}:Recorded", executor="inline", **settings))


def mean_actions(params, obs):
    return obs @ params["actor/layers/0/kernel"] + params["actor/layers/0/bias"]


def log_prob(params, batch):
    z = (batch.action - mean_actions(params, batch.obs[:-1])) / np.exp(params["head/log_std"])
    return (-(z**2) / 2 - params["head/log_std"] - np.log(2 * np.pi) / 2).sum(axis=-1)


def inner_step(params, batch):
    """A step of the policy gradient for a linear Gaussian policy, worked out without flowrl or JAX."""
    obs, weight = batch.obs[:-1][batch.valid], batch.advantage[batch.valid][:, None] / batch.valid_rows
    deviation = np.exp(params["head/log_std"])
    z = (batch.action[batch.valid] - mean_actions(params, obs)) / deviation
    slopes = {
        "actor/layers/0/kernel": obs.T @ (weight * z / deviation),
        "actor/layers/0/bias": (weight * z / deviation).sum(axis=0),
        "head/log_std": (weight * (z**2 - 1)).sum(axis=0),
    }
    return {path: params[path] + maml.INNER_RATE * slope for path, slope in slopes.items()}


def halves(batch):
    return [
        flowrl.Batch(**{name: np.split(rows, 2, axis=1)[half] for name, rows in batch.fields.items()})
        for half in (0, 1)
    ]


@pytest.mark.slow
def test_a_replaced_worker_acts_with_its_inner_step_and_the_outer_gradient_goes_through_that():
    def lose_a_worker(batch):
        if batch.origins[0][:2] == (1, 0):
            workers.replace(1, 0, "it was lost")

    plan, tasks = make_plan(num_workers=2, hidden_sizes=(), info_keys=("goal",), learning_rate=0), []
    workers, learner = plan.resources["workers"], plan.resources["learner"]
    plan = plan.insert_before("Adapt", flowrl.Tap(lose_a_worker)).insert_after("Adapt", flowrl.Tap(tasks.append))
    results = list(plan | flowrl.Take(2))
    params = {path: array.astype(float) for path, array in learner.weights().params.items()}
    assert (workers.restarts, len(tasks)) == (1, 4)
    for before, after in map(halves, tasks):
        for batch, acted in ((before, params), (after, inner_step(params, before))):
            np.testing.assert_allclose(batch.log_prob[batch.valid], log_prob(acted, batch)[batch.valid], atol=1e-4)
    goals = {(episode.worker, episode.info["goal"]) for episode in results[1].episodes}
    assert len(goals) == len({goal for _, goal in goals}) == 2

    def outer_loss(change):
        before, after = halves(tasks[-1])
        adapted = inner_step({**params, "head/log_std": params["head/log_std"] + [change, 0]}, before)
        return -(log_prob(adapted, after) * after.advantage)[after.valid].sum() / tasks[-1].valid_rows

    gradient = learner.gradients(learner.weights(), tasks[-1]).values["main"]["head/log_std"][0]
    assert gradient == pytest.approx((outer_loss(1e-4) - outer_loss(-1e-4)) / 2e-4, rel=1e-3)


def returns_on_new_tasks(seed, init_from=None):
    """The mean returns before and after the inner step, on 100 tasks, with weights that do not change."""
    fragments, plan = [], make_plan(seed=100 + seed, learning_rate=0)
    plan = plan.insert_before("Adapt", flowrl.Tap(fragments.append))
    flowrl.train(plan | flowrl.Take(26), seed=100 + seed, init_from=init_from, progress=False)
    returns = np.reshape([batch.reward.sum(axis=0).mean() for batch in fragments[: 26 * 8]], (26, 2, 4))
    return returns[1:].mean(axis=(0, 2))  # The first tasks are the env's default, which training has seen.


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_one_inner_step_helps_on_new_tasks_and_more_than_without_training(seed, tmp_path):
    flowrl.train(make_plan(seed=seed) | flowrl.Take(200), seed=seed, run_dir=tmp_path / "run", progress=False)
    (before, after), (_, untrained) = returns_on_new_tasks(seed, tmp_path / "run"), returns_on_new_tasks(seed)
    print(f"seed {seed}: {before:.1f} before the step, {after:.1f} after it, {untrained:.1f} after it without training")
    assert after > before + 2
    assert after > untrained + 2
