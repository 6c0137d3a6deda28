import numpy as np
import pytest

import flowrl_plans
from flowrl import ConfigError, Map, Take
from flowrl.testing import PROBES, check_probe
from flowrl_plans.apex import ApexConfig
from flowrl_plans.appo import APPOConfig
from flowrl_plans.dqn import DQNConfig
from flowrl_plans.ppo import PPOConfig

SMALL = {"gamma": 0.5, "envs_per_worker": 8, "hidden_sizes": (16,), "learning_rate": 0.01}
ON_POLICY = {"normalize_rewards": False, "fragment_length": 16}
REPLAY = {"warmup_rows": 64, "batch_size": 32, "target_every_updates": 20, "eval_every_updates": 0, "capacity": 2000}
SETTINGS = {
    "ppo": (PPOConfig, {**ON_POLICY, "epochs": 2, "minibatches": 2}),
    "appo": (APPOConfig, ON_POLICY),
    "dqn": (DQNConfig, REPLAY),
    "apex": (ApexConfig, {**REPLAY, "fragment_length": 8}),
}
QUICK = {("ppo", "matching_action"), ("dqn", "delayed_reward")}


def make(name, probe, **changes):
    config, settings = SETTINGS[name]
    return getattr(flowrl_plans, name)(config(env=PROBES[probe], **{**SMALL, **settings, **changes}))


@pytest.mark.parametrize("probe", PROBES.values(), ids=PROBES)
def test_stated_values_are_what_value_iteration_gives(probe):
    env, values, best = probe(), {0: 0.0, 1: 0.0}, {}
    env.reset(seed=0)

    def q(state, action):
        env.state = state
        obs, reward, terminated, _, _ = env.step(action)
        assert obs in env.observation_space
        return reward + (0 if terminated else 0.8 * values[env.state])

    for _ in range(100):
        for state in probe.values(0.8):
            scores = [q(state, action) for action in (0, 1)]
            values[state] = max(scores)
            best |= {state: np.argmax(scores)} if scores[0] != scores[1] else {}
    assert {state: values[state] for state in probe.values(0.8)} == pytest.approx(probe.values(0.8))
    assert best == probe.best_actions


@pytest.mark.parametrize(
    ("name", "probe"),
    [pytest.param(n, p, marks=() if (n, p) in QUICK else pytest.mark.slow) for n in SETTINGS for p in PROBES],
)
def test_built_in_plans_learn_the_known_values(name, probe):
    check_probe(make(name, probe), gamma=0.5)


def test_treating_a_time_limit_as_the_end_is_caught():
    bug = Map(lambda batch: batch.replace(terminated=batch.terminated | batch.truncated))
    with pytest.raises(AssertionError, match=r"(?s)is (0\.9|1\.0)\d+ instead of 2\.000.*truncation"):
        check_probe(make("ppo", "time_limit").insert_before("TrainOneStep", bug), gamma=0.5, updates=300)


def test_plans_whose_values_are_not_known_are_refused():
    with pytest.raises(ConfigError, match="normalize_rewards=False"):
        check_probe(make("ppo", "time_limit", normalize_rewards=True), gamma=0.5)
    with pytest.raises(ConfigError, match="one of PROBES"):
        check_probe(flowrl_plans.ppo(PPOConfig()), gamma=0.5)


def test_an_asynchronous_plan_repeats_bit_for_bit_under_one_seed():
    plan = make("appo", "matching_action", executor="inline", epochs=1, minibatches=1) | Take(12)
    learner = plan.resources["learner"]

    def arrivals_and_weights():
        arrivals = [result.batch.origins[0].worker for result in plan]
        return arrivals, {path: array.tobytes() for path, array in learner.weights().params.items()}

    first = arrivals_and_weights()
    assert first == arrivals_and_weights()
    assert sorted(set(first[0])) == [0, 1]
    assert first[0] not in ([0, 1] * 6, [1, 0] * 6)
