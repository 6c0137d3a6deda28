"""The RND example, on a ring whose states and rewards are known."""

import gymnasium as gym
import numpy as np
import pytest

import flowrl
from docs.examples import rnd

VISITED, STATES, GAMMA, WEIGHT = 4, 8, 0.5, 3.0


class Ring(gym.Env):
    """Goes round the first four of its eight states, whatever the action, and pays nothing."""

    observation_space, action_space = gym.spaces.Discrete(STATES), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state = (self.state + 1) % VISITED
        return self.state, 0.0, False, False, {}


def errors(params):
    """Each state's prediction error, worked out without flowrl or JAX."""

    def features(name):
        hidden = np.maximum(params[f"{name}/layers/0/kernel"] + params[f"{name}/layers/0/bias"], 0)
        return hidden @ params[f"{name}/layers/1/kernel"] + params[f"{name}/layers/1/bias"]

    return ((features("predictor") - features("fixed")) ** 2).mean(axis=-1)


@pytest.fixture(scope="module")
def run():
    sizes = {"envs_per_worker": 1, "fragment_length": 8, "batch_size": 16, "updates_per_sample": 2, "hidden_sizes": ()}
    replay = {"capacity": 2000, "warmup_rows": 32, "rows_per_env_step": 8, "n_step": 2, "gamma": GAMMA}
    config = rnd.RNDConfig(env=Ring, executor="inline", eval_every_updates=0, bonus_weight=WEIGHT, **sizes, **replay)
    stored = []
    plan = rnd.plan(config).insert_before("StoreToReplay", flowrl.Tap(stored.append))
    learner = plan.resources["rnd_learner"]
    with flowrl.start(plan | flowrl.Take(100)) as handle:
        first = learner.weights().params
        results = list(handle)
    return {"first": first, "last": learner.weights().params, "results": results, "stored": stored}


def test_replay_holds_n_step_sums_of_the_successors_bonuses(run):
    bonus, sample = WEIGHT * errors(run["first"]), run["results"][0].batch
    assert (sample.reward > 0).all()
    expected = bonus[(sample.obs[0] + 1) % VISITED] + GAMMA * bonus[(sample.obs[0] + 2) % VISITED]
    np.testing.assert_allclose(sample.reward[0], expected, rtol=1e-4)


def test_the_error_shrinks_for_seen_states_and_the_fixed_network_stays(run):
    before, after = errors(run["first"]), errors(run["last"])
    assert (after[:VISITED] < before[:VISITED] / 20).all()
    assert after[VISITED:].min() > 20 * after[:VISITED].max()
    assert all(np.array_equal(run["first"][path], run["last"][path]) for path in run["first"] if "fixed" in path)


@pytest.mark.parametrize("worker", [0, 1])
def test_every_worker_gets_the_trained_predictor(run, worker):
    rewards = [batch.reward[batch.valid].mean() for batch in run["stored"] if batch.origins[0].worker == worker]
    assert 0 < rewards[-1] < rewards[0] / 20


def test_only_the_agents_results_come_out(run):
    assert {result.policy for result in run["results"]} == {"policy"}
