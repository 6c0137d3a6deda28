"""The built-in plans on envs with many agents."""

import functools
import json

import numpy as np
import pytest

import flowrl
from flowrl import Take
from flowrl.cli.main import main
from flowrl_plans import PPODQNConfig, ppo_dqn
from tests.envs.multi_agent_fakes import PaysForOne, Staggered, Unlike, with_box_actions
from tests.plans.toys import CONTINUOUS, PLANS, Linear, linear_for, make_plan
from tests.tiers import quick_only

FIRST = np.float32([0, 1])
UNLIKE_WIRINGS = ("appo", "a3c", "r2d2", "sac")


@pytest.mark.parametrize("name", quick_only(PLANS, *UNLIKE_WIRINGS))
def test_every_plan_trains_separate_policies(name, tmp_path):
    env = with_box_actions(PaysForOne) if name in CONTINUOUS else PaysForOne
    plan = make_plan(
        name,
        env=env,
        network=linear_for(name),
        policies="separate",
        learning_rate=0.05,
        temperature=0.01,
        epsilon_env_steps=100,
    )
    report = flowrl.train(plan, stop_updates=160, run_dir=tmp_path, progress=False).report
    for agent in ("agent_0", "agent_1"):
        assert report[f"{agent}/updates"] > 70
        assert flowrl.load_policy(tmp_path, policy=agent).act(FIRST) > 0.5
        assert report[f"{agent}/episode_return_mean"] > 0.6


@pytest.mark.slow
def test_agents_with_different_spaces_get_a_policy_each_and_the_run_is_evaluated(tmp_path, capsys):
    flags = [
        "--env",
        "tests.envs.multi_agent_fakes:Unlike",
        "--hidden-sizes",
        "4",
        "--fragment-length",
        "8",
        "--global-state",
    ]
    flags += ["--epochs", "1", "--minibatches", "1", "--learning-rate", "0.05", "--stop-updates", "60"]
    assert main(["train", "ppo", *flags, "--run-dir", str(tmp_path), "--no-progress"]) == 0
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert [figures[f"{key}episode_return_mean"] for key in ("", "agent_0/", "agent_1/")] == [2, 1, 1]
    assert main(["export", str(tmp_path), str(tmp_path / "one.flowrl"), "--policy", "agent_1"]) == 0
    assert flowrl.load_policy(tmp_path / "one.flowrl").act(FIRST) in Unlike().action_space("agent_1")


def test_a_centralized_critic_sees_the_state_and_the_actor_does_not():
    plan = make_plan("ppo", env=Staggered, global_state=True, hidden_sizes=(4,))
    model = plan.resources["policies"].kinds["policy"].model
    network = model.module(model.initial_params(0))
    outputs = network(flowrl.Inputs({"obs": np.ones((2, 2)), "global_state": np.float32([[0], [1]])}))
    assert outputs.value[0] != outputs.value[1]
    np.testing.assert_array_equal(*outputs.distribution.logits)


def test_a_shared_policy_gets_all_its_agents_in_one_batch_with_no_lag():
    env = functools.partial(Staggered, ((0, 5),) * 3)
    results = list(make_plan("ppo", env=env, network=Linear, num_workers=2) | Take(5))
    assert {(result.batch.valid.shape, result.weights_lag) for result in results} == {((8, 2 * 2 * 3), 0)}


@pytest.mark.parametrize(("name", "shards"), [("dqn", 1), ("apex", 2)])
def test_replay_makes_a_quarter_of_an_update_for_each_policys_own_steps_past_warm_up(name, shards):
    sizes = {"num_workers": 2, "num_shards": shards, "batch_size": 8, "rows_per_env_step": 2.0, "updates_per_sample": 4}
    env = functools.partial(Staggered, ((0, 4), (0, 8)))
    plan = make_plan(name, env=env, network=Linear, policies="separate", warmup_rows=300, **sizes)
    report = flowrl.train(plan, stop_env_steps=4300, progress=False).report
    one_round = 0.25 * 2 * 2 * (3 * 8 + 2) + 4 * shards  # Rows also wait for their column to be full.
    assert 1000 - one_round <= report["agent_1/updates"] <= 0.25 * (report["env_steps"] - 300) + 4 * shards
    assert abs(report["agent_0/updates"] - 0.25 * (2150 - 300)) <= one_round


def test_ppo_and_dqn_each_learn_from_their_own_agent(tmp_path):
    settings = {
        "hidden_sizes": (),
        "learning_rate": 0.05,
        "envs_per_worker": 2,
        "warmup_rows": 32,
        "ppo_batch_rows": 64,
    }
    config = PPODQNConfig(env=PaysForOne, ppo_epochs=1, ppo_minibatches=1, eval_every_updates=0, **settings)
    seen = set()
    plan = ppo_dqn(config) | flowrl.Tap(lambda result: seen.add((result.policy, "q" in result.metrics)))
    flowrl.train(plan, stop_env_steps=800, run_dir=tmp_path, progress=False)
    assert seen == {("ppo", False), ("dqn", True)}
    assert [flowrl.load_policy(tmp_path, policy=name).act(FIRST) for name in ("ppo", "dqn")] == [1, 1]
