"""The plans that learn from a dataset, from their settings to the policy that they export."""

import functools
import json
import typing

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
import flowrl_plans
from flowrl import ConfigError
from flowrl.cli.main import main
from flowrl.dataflow.plan.step import locate
from flowrl.runs.reporting.metrics import read_reports
from tests.datasets.logs import NUMBER, OFFLINE, TWO, drawn, episode, logs_of, needed_by, store
from tests.plans.test_configs import other_values

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SMALL = {"hidden_sizes": (16,), "batch_size": 32, "num_devices": 1}


def config_class(name):
    return typing.get_type_hints(getattr(flowrl_plans, name))["config"]


def make(name, **settings):
    return getattr(flowrl_plans, name)(config_class(name)(**SMALL | settings))


def trained(name, folder, updates, **settings):
    flowrl.train(make(name, **settings), stop_updates=updates, run_dir=folder / "run", resume=True, progress=False)
    return flowrl.load_policy(folder / "run")


@pytest.mark.parametrize(
    ("head", "space", "actions"),
    [
        ("sac", spaces.Box(300, 500), [[300], [420], [500]]),
        slow("ppo", spaces.Box(300, 500), [[300], [420], [500]]),
        slow("td3", spaces.Box(300, 500), [[300], [420], [500]]),
        slow("ppo", spaces.Discrete(3, start=-1), [1, -1, 0]),
        slow("dqn", spaces.Discrete(3, start=-1), [1, -1, 0]),
        slow("ppo", spaces.MultiDiscrete([2, 3], start=[5, -1]), [[5, 1], [6, -1], [6, 0]]),
    ],
)
def test_a_clone_acts_in_the_envs_units_with_no_env(tmp_path, head, space, actions):
    logged = episode([0] * 3, first=1000, actions=np.array(actions, space.dtype))
    settings = {"head": head, "normalize_obs": True, "learning_rate": 0.02, "decay_updates": 1500}
    policy = trained("bc", tmp_path, 1500, dataset=store(tmp_path / "logs", [logged], NUMBER, space), **settings)
    assert_allclose(policy.act(logged["observations"][:-1]), actions, atol=2 * isinstance(space, spaces.Box))


@pytest.mark.slow
def test_iqls_value_nears_the_expectile_of_what_the_logged_actions_earn(tmp_path):
    path = store(tmp_path, [episode([10 * action], actions=np.array([action])) for action in (0, 1)])
    plan = make("iql", dataset=path, expectile=0.9, batch_size=256, learning_rate=0.02, target_tau=0.1)
    *_, last = plan | flowrl.Take(30)
    assert last.metrics["value"] == pytest.approx(9, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "space"),
    [
        (name, space)
        for name in ("marwil", "iql", "cql", "td3_bc")
        for space in (TWO, spaces.Box(0, 1))[name == "td3_bc" :]
    ],
)
def test_it_prefers_the_rare_action_that_pays_a_step_later(tmp_path, name, space):
    def played(action):
        actions = np.full((2, *space.shape), action, space.dtype)
        return episode([0, action], actions=actions, observations=np.float32([[0], [1 + action], [9]]))

    path = store(tmp_path / "logs", [played(0), played(0), played(1)], NUMBER, space)
    policy = trained(name, tmp_path, 3000, dataset=path, **{"conservative_weight": 0.1} if name == "cql" else {})
    assert policy.act(np.zeros(1)) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bc", "iql"])
def test_memory_recalls_a_cue_from_an_earlier_sequence_and_masks_reach_the_export(tmp_path, name):
    def cued(cue):
        obs, infos = np.float32([[2 * cue - 1], [0], [0], [0], [0]]), {"action_mask": np.ones((5, 2), bool)}
        return episode([0] * 4, observations=obs, actions=np.array([0, 0, 0, cue]), infos=infos)

    settings = {"memory": "gru", "memory_size": 8, "sequence_length": 2, "learning_rate": 0.01}
    policy = trained(name, tmp_path, 1000, dataset=store(tmp_path / "logs", [cued(0), cued(1)]), **settings)
    obs = np.stack([cued(0)["observations"], cued(1)["observations"]], axis=1)
    assert [policy.act(row, mask=[1, 1]).tolist() for row in obs[:4]] == [[0, 0], [0, 0], [0, 0], [0, 1]]
    assert policy.needs_mask


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "acted", "settings"),
    [
        ("marwil", spaces.Dict(a=spaces.MultiBinary(2), b=spaces.Box(0, 9, (2,))), {"observe_previous": True}),
        ("cql", spaces.Tuple([spaces.Box(0, 9, (2,)), spaces.Box(-1, 0)]), {"memory": "lstm", "n_step": 3}),
        ("td3_bc", spaces.Box(0, 9, (2, 2)), {"sequence_length": 4, "n_step": 2}),
    ],
)
def test_nested_spaces_and_images_train_and_export(tmp_path, name, acted, settings):
    seen = spaces.Dict(
        image=spaces.Box(0, 255, (16, 16), np.uint8), rest=spaces.Tuple([TWO, spaces.Box(0, 1, (2,), float)])
    )
    path = store(tmp_path / "logs", [drawn(seen, acted, seed=seed) for seed in range(2)], seen, acted)
    policy = trained(name, tmp_path, 2, dataset=path, updates_per_sample=1, **settings)
    assert acted.contains(policy.act(seen.sample(), **{"reward": 0.0} if "observe_previous" in settings else {}))


@pytest.mark.parametrize("name", [slow(name) if name != "td3_bc" else name for name in OFFLINE])
def test_a_resumed_run_goes_on_exactly(tmp_path, name):
    def weights(folder, *stops):
        for stop in stops:
            plan = make(name, dataset=logs_of(OFFLINE[name]), updates_per_sample=1)
            flowrl.train(
                plan, stop_updates=stop, progress=False, **{"run_dir": folder, "resume": True} if folder else {}
            )
        return plan.resources["learner"].weights()

    whole, resumed = weights(None, 5), weights(tmp_path, 3, 5)
    assert resumed.version == whole.version == 5
    for path, array in whole.params.items():
        assert_array_equal(resumed.params[path], array, err_msg=path)
    assert_array_equal(resumed.scales["obs_mean"], whole.scales["obs_mean"])


@pytest.mark.slow
def test_the_commands_work_on_a_run_without_an_env(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--dataset", logs_of("CartPole-v1"), "--stop-updates", "100", "--report-every-s", "0"]
    assert main(["graph", "iql", *flags[:2]]) == main(["train", "iql", *flags]) == 0
    (run,) = (tmp_path / "runs").glob("iql-CartPole-v1-*")
    shown = capsys.readouterr().out
    assert "ReadDataset(" in shown
    assert "updates 100  updates/s" in shown
    assert "env steps" not in shown
    resume = ["train", "--run-dir", str(run), "--resume", "--stop-updates", "200"]
    assert main([*resume, "--env", "CartPole-v1", "--eval-every-updates", "100"]) == 0
    last = list(read_reports(run))[-1]
    assert (last["updates"], last["env_steps"], last["eval_return_mean"] > 0) == (200, 0, True)
    assert main(["plot", str(run), "--out", "plot.svg"]) == main(["export", str(run), "policy.flowrl"]) == 0
    assert ">updates<" in (tmp_path / "plot.svg").read_text()
    capsys.readouterr()
    assert main(["eval", str(run), "--json", "--episodes", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["updates"] == 200


@pytest.mark.parametrize(
    ("name", "settings", "stop", "message"),
    [
        ("bc", {"dataset": None}, {}, "set dataset to a Minari id"),
        ("bc", {}, {"stop_env_steps": 10}, "stop_env_steps would never be reached"),
        ("bc", {}, {"stop_return": 10}, "stop_return would never be reached"),
        ("bc", {"env": "Acrobot-v1"}, {}, "does not fit the env .* episode 0 .* observations are Box"),
        ("bc", {"env": "flowrl/TwoCartPoles-v1"}, {}, "has many agents"),
        ("bc", {"eval_episodes": 3}, {}, "no effect, because there is no env"),
        ("bc", {"env_kwargs": {"g": 3}}, {}, "no effect, because there is no env"),
        ("bc", {"burn_in": 3}, {}, "burn_in would have no effect"),
        ("bc", {"sequence_length": 5}, {}, "use a multiple"),
        ("bc", {"batch_size": 2**32, "updates_per_sample": 2**20}, {}, "lower batch_size"),
        ("td3_bc", {}, {}, r"episode 0 .* actions are Discrete\(2\), but it needs Boxes"),
        ("cql", {"action_samples": 3}, {}, "no effect, because actions are Discrete"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run_starts(name, settings, stop, message, monkeypatch):
    monkeypatch.setattr(flowrl.Learner, "start", lambda self: pytest.fail("the learner was started"))
    with pytest.raises(ConfigError, match=message):
        flowrl.train(make(name, **{"dataset": logs_of("CartPole-v1"), **settings}), progress=False, **stop)


@pytest.mark.slow
@pytest.mark.parametrize("name", OFFLINE)
def test_every_setting_changes_the_plan_or_is_refused(name):
    kind, given = config_class(name), needed_by(name) | {"eval_workers": 1, "decay_updates": 10}

    def fingerprint(**change):
        return cloudpickle.dumps(getattr(flowrl_plans, name)(kind(**given | change)).stages)

    unchanged, idle = fingerprint(), []
    for field, own in typing.get_type_hints(kind).items():
        if field.startswith("_"):
            continue
        value = getattr(kind(**given), field)
        for other in [not flowrl_plans.PPOConfig().normalize_obs] if own == bool | None else other_values(own, value):
            try:
                idle += [field] * (fingerprint(**{field: other}) == unchanged)
            except ConfigError:
                continue
            break
    assert idle == []


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_field_named_dataset_in_a_users_config_stays_theirs(name):
    class Mine(config_class(name)):
        dataset: str = "mnist"

    plan, plain = (getattr(flowrl_plans, name)(kind()) for kind in (Mine, config_class(name)))
    assert (Mine().dataset, plan.stage_names, plan.resources.keys()) == (
        "mnist",
        plain.stage_names,
        plain.resources.keys(),
    )


def test_an_env_whose_observations_have_other_bounds_evaluates_the_policy(tmp_path):
    both = spaces.Box(-np.inf, np.inf, (4,)), TWO
    plan = make("bc", dataset=store(tmp_path, [drawn(*both)], *both), env="CartPole-v1")
    assert plan.resources["policy"].spaces.observation_space == gym.make("CartPole-v1").observation_space
    assert plan.stage_names == ["ReadDataset", "TrainOneStep", "Evaluate"]


def test_the_profile_advises_nothing_about_env_steps_where_there_are_none():
    def advice(plan):
        plan.check()
        return next(site.step.advice for site in locate(plan.stages) if isinstance(site.step, flowrl.TrainOneStep))

    online = flowrl_plans.ppo(flowrl_plans.PPOConfig())
    assert "env step" in advice(online)
    assert "env step" not in advice(flowrl.Stream([]) | flowrl.TrainOneStep(online.resources["learner"]))
