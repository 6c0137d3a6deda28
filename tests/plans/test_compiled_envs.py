"""Every plan with one agent on a compiled env, held to the answers that it gives on Python envs."""

import json

import numpy as np
import pytest

import flowrl
import flowrl_plans
from flowrl import Take, Tap
from flowrl.cli.main import main
from tests.envs.compiled.toys import ThreeOrFive, ThreeOrFiveWithBox
from tests.plans import test_known_answers as known
from tests.plans.toys import CONFIGS, CONTINUOUS, compilations, make_plan
from tests.tiers import quick_only

QUICK = ("ppo",)


@pytest.fixture(scope="module", params=quick_only(CONFIGS, *QUICK))
def run(request):
    name = request.param
    plan = make_plan(
        name,
        env=ThreeOrFiveWithBox if name in (*CONTINUOUS, "tqc", "crossq") else ThreeOrFive,
        num_workers=2,
        hidden_sizes=(),
        **({"memory_size": 4} if name == "r2d2" else {}),
        normalize_obs=True,
        normalize_rewards=True,
        gamma=0.5,
        epsilon_env_steps=500,
        eval_every_updates=4,
        eval_episodes=2,
    )
    observed = known.Observed(name, [])
    keep = observed.batches.append
    plan = plan.insert_before("ComputeGradients" if name == "a3c" else "TrainOneStep", Tap(lambda batch: keep(batch)))
    with compilations() as compiled:

        def watch(result):
            observed.results.append(result)
            observed.compiled.append(len(compiled))

        observed.report = flowrl.train(plan | Tap(watch) | Take(40), progress=False).report
    assert "jit(fragment)" in compiled
    return observed


def test_every_trained_row_has_its_true_successor_and_reward(run):
    known.test_every_trained_row_has_its_true_successor_and_reward(run)


def test_nothing_compiles_after_warm_up(run):
    known.test_nothing_compiles_after_warm_up(run)


def test_training_and_evaluation_report_whole_episodes(run):
    evaluations = [result.evaluation for result in run.results if result.evaluation]
    for sources in (run.results, evaluations):
        assert {episode[:2] for source in sources for episode in source.episodes} == {(6, 3), (15, 5)}


@pytest.mark.slow
def test_the_commands_work_on_a_run_of_a_compiled_env(tmp_path, capsys):
    run_dir, policy, env = str(tmp_path / "run"), str(tmp_path / "policy"), "gymnax/CartPole-v1"
    assert main(["check-env", env]) == main(["graph", "ppo", "--env", env]) == 0
    assert main(["train", "ppo", "--env", env, "--stop-return", "450", "--run-dir", run_dir]) == 0
    assert main(["export", run_dir, policy]) == 0
    capsys.readouterr()
    assert main(["eval", run_dir, "--episodes", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["episode_return_mean"] > 400
    assert flowrl.load_policy(policy).act(np.float32([0, 0, 0.1, 1])) == 1


def test_actors_stay_in_the_driver_unless_a_setting_asks_for_other_processes():
    def inline(env=ThreeOrFive, **settings):
        resources = flowrl_plans.apex(flowrl_plans.ApexConfig(env=env, **settings)).resources
        return {resources[name].executor.inline for name in ("workers", "replay")}

    assert inline() == {True}
    assert inline(num_workers=3) == inline(compiled_in_driver=False) == {False}
    assert inline(native_vector=False) == inline("CartPole-v1") == {False}
    with pytest.raises(flowrl.ConfigError, match="on_env_error would have no effect, because ThreeOrFive is compiled"):
        inline(on_env_error="restart")
