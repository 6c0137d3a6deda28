"""Sweeps under real Tune. The manual's page runs one of PPO."""

import json

import pytest
import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler

import flowrl
import flowrl.tune
from flowrl.runs.reporting.metrics import read_reports
from flowrl.runs.saving.checkpoints import find_checkpoint
from flowrl_plans import APPOConfig, PPOConfig, appo, ppo
from tests.tune.toys import ToyConfig, plan


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    with flowrl.RayExecutor():
        yield


class PauseOnce(FIFOScheduler):
    """Pauses a trial after its second result, and changes a setting, as population-based training does."""

    def on_trial_result(self, controller, trial, result):
        if result["training_iteration"] != 2:
            return self.CONTINUE
        trial.set_config({**trial.config, "gain": 5.0})
        return self.PAUSE


def sweep(trainable, folder, space, stop, **options):
    run_config = tune.RunConfig(stop=stop, storage_path=str(folder), verbose=0)
    tune_config = tune.TuneConfig(reuse_actors=True, **options)
    results = tune.Tuner(trainable, param_space=space, tune_config=tune_config, run_config=run_config).fit()
    assert not results.errors
    return results


@pytest.mark.slow
def test_a_trial_keeps_to_its_bundles_and_goes_on_after_a_pause_from_a_checkpoint_that_is_a_run_folder(tmp_path):
    trainable = flowrl.tune.trainable(plan, ToyConfig(actors=1), report_every_s=0.05)
    (result,) = sweep(trainable, tmp_path, {"gain": 2}, {"training_iteration": 4}, scheduler=PauseOnce())
    history = result.metrics_dataframe
    assert (list(history["iterations_since_restore"]), list(history["gain"])) == ([1, 2, 1, 2], [2, 2, 5, 5])
    share = 0.5 if ray.cluster_resources()["CPU"] == 1 else 1  # On one core, the driver and the actor each have half.
    assert (result.metrics["inside"], result.metrics["actor_cpus"]) == (1, share)
    assert history["episode_return_mean"].isna().all()
    folder = tmp_path / result.checkpoint.path
    assert [report["updates"] for report in read_reports(folder)] == sorted(history["updates"])
    assert find_checkpoint(folder).load()["resources"]["total"]["state"]["value"][0] == result.metrics["updates"]
    settings = json.loads((folder / "config.json").read_text())
    assert (settings["plan"], settings["gain"]) == ("tests.tune.toys:plan", 5)


@pytest.mark.parametrize(
    ("parameters", "error", "message"),
    [
        ({"gian": 1}, flowrl.ConfigError, "did you mean 'gain'"),
        ({"actors": 2, "actor_gpus": 500}, flowrl.PlacementError, "a trial needs .* 1000 GPU"),
    ],
)
def test_a_trial_that_could_never_run_is_refused(parameters, error, message):
    with pytest.raises(error, match=message):
        flowrl.tune.trainable(plan, ToyConfig()).default_resource_request(parameters)


def test_tune_is_not_left_to_start_a_ray_of_its_own(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    with pytest.raises(flowrl.ConfigError, match=r"inside `with flowrl\.RayExecutor"):
        flowrl.tune.trainable(plan, ToyConfig())


def test_a_built_plan_or_a_config_class_is_refused():
    with pytest.raises(flowrl.ConfigError, match="the function that makes the plan"):
        flowrl.tune.trainable(plan(ToyConfig()), ToyConfig())
    with pytest.raises(flowrl.ConfigError, match="the config that trials share"):
        flowrl.tune.trainable(plan, ToyConfig)


@pytest.mark.slow
def test_four_trials_train_on_ray_workers(tmp_path):
    trainable = flowrl.tune.trainable(appo, APPOConfig(num_workers=2))
    results = sweep(trainable, tmp_path, {"seed": tune.grid_search([0, 1, 2, 3])}, {"updates": 4})
    assert [result.metrics["updates"] >= 4 for result in results] == [True] * 4


def test_an_iteration_can_end_by_env_steps_whatever_the_clock_says():
    config = PPOConfig(env="CartPole-v1", envs_per_worker=2, fragment_length=4, hidden_sizes=(), epochs=1)
    trial = flowrl.tune.trainable(ppo, config, report_every_s=1e-9, report_every_env_steps=40)(config={})
    try:
        steps = [trial.step()["env_steps"] for _ in range(2)]
    finally:
        trial.cleanup()
    assert 40 <= steps[0] < 48 < 80 <= steps[1] < 88
