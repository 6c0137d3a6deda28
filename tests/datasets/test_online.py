"""From offline to online: a dataset's share of each batch from replay, and a run that starts from a clone."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import flowrl
import flowrl_plans
from flowrl.cli.main import main
from tests.datasets import logs
from tests.runs import toys
from tests.runs.make_saved import config_class

SMALL = {"hidden_sizes": (8,), "envs_per_worker": 2, "executor": "inline", "eval_every_updates": 0}
MIXED = {**SMALL, "fragment_length": 4, "capacity": 64, "warmup_rows": 16, "batch_size": 256, "updates_per_sample": 2}


class Zeros(gym.Env):
    """Its observations and rewards are 0, and those of the datasets here are not."""

    observation_space = logs.NUMBER

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(300, 500, (1,)) if continuous else logs.TWO

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), 0.0, self.steps == 7, False, {}


def demonstrations(folder, continuous=False):
    actions = {"actions": np.full((8, 1), 450, np.float32)} if continuous else {}
    return logs.store(
        folder / "logs", [logs.episode([1] * 8, first=1, **actions)], action_space=Zeros(continuous).action_space
    )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("apex", {"num_workers": 0}),
        slow("dqn", {"noisy": True}),
        slow("apex", {"num_workers": 2, "executor": "ray", "prefetch_batches": 1}),
        slow("r2d2", {"memory_size": 4, "burn_in": 2, "n_step": 2}),
        *(slow(name, {}) for name in ("sac", "td3", "ddpg", "apex_ddpg", "tqc")),
        slow("sac", {"memory": "gru", "memory_size": 4}),
    ],
)
def test_a_quarter_of_each_update_is_never_evicted_and_is_not_counted_as_env_steps(name, settings, tmp_path):
    continuous = name not in ("dqn", "apex", "r2d2")
    config = config_class(name)(
        **{**MIXED, "rows_per_env_step": 64, **settings},
        env=Zeros,
        env_kwargs={"continuous": continuous},
        dataset=demonstrations(tmp_path, continuous),
    )
    batches = []
    plan = getattr(flowrl_plans, name)(config) | flowrl.Tap(lambda result: batches.append(result.batch))
    report = toys.train(plan, stop_updates=70, run_dir=tmp_path / "run").report
    assert len(batches) > 5
    assert report["env_steps"] >= 3 * config.capacity
    for batch in batches:
        logged = batch.valid & (batch.reward > 0)
        assert logged.reshape(batch.length, 2, -1).sum(axis=(0, 2)).tolist() == [64, 64]
        np.testing.assert_array_equal(logged, batch.valid & batch.from_dataset)
        np.testing.assert_array_equal(logged, batch.valid & (batch.obs[:-1, :, 0] > 0))
        assert not continuous or (batch.action[logged] == 0.5).all()
    assert report["dataset_rows"] >= 64 * report["updates"]  # The last save trains on the samples still under way.
    assert report["env_steps"] <= 8 * report["episodes"] + 32


def mixing(path, **options):
    return flowrl.MixDataset(logs.source(path, **{"batch_size": 2, **options}))


def replayed(**fields):
    return flowrl.Batch(obs=np.zeros((2, 8, 1), np.float32), reward=np.zeros((1, 8), np.float32), blocks=2, **fields)


def test_the_rows_that_give_way_are_random_and_the_datasets_weigh_as_the_average_row(tmp_path):
    sample = replayed(importance_weight=[[1.0, 0.2, 0.2, 0.2, 0.1, 0.1, 0.1, 0.1]], replay_id=[np.arange(8)])
    mixed = list(mixing(demonstrations(tmp_path))([sample] * 400))
    np.testing.assert_allclose(np.mean([batch.from_dataset for batch in mixed], axis=0), 0.5, atol=0.08)
    for batch in mixed[:10]:
        np.testing.assert_allclose(batch.importance_weight[batch.from_dataset], [0.4, 0.4, 0.1, 0.1])
        np.testing.assert_array_equal(batch.replay_id, np.where(batch.from_dataset, -1, sample.replay_id))


def test_what_the_dataset_lacks_is_named_once(tmp_path, caplog):
    sample = replayed(bonus=np.ones((1, 8)), action_mask=np.zeros((2, 8, 2), bool))
    batch, _ = mixing(demonstrations(tmp_path))([sample] * 2)
    np.testing.assert_array_equal(batch.bonus == 0, batch.from_dataset)
    np.testing.assert_array_equal(batch.action_mask.all(axis=(0, 2)), batch.from_dataset[0])
    assert [message.split("'")[-2] for message in caplog.messages] == ["action_mask", "bonus"]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("dqn", {"dataset": None, "dataset_share": 0.5}, "dataset_share would have no effect"),
        ("dqn", {"dataset_share": 0.001}, "less than one"),
        ("dqn", {"env": "CartPole-v1"}, "does not fit"),
        ("dqn", {"dataset": "missing-v0"}, "there is no dataset"),
        ("ppo_dqn", {"env": "flowrl/TwoCartPoles-v1"}, "many agents"),
    ],
)
def test_a_mix_that_cannot_work_is_refused(name, settings, message, tmp_path):
    with pytest.raises(flowrl.ConfigError, match=message):
        getattr(flowrl_plans, name)(
            config_class(name)(**{"env": Zeros, "dataset": demonstrations(tmp_path), **settings})
        )


@pytest.mark.slow
def test_a_resumed_run_goes_on_with_the_draws_that_come_next(tmp_path):
    dataset = demonstrations(tmp_path)

    def draws(run_dir, updates, **options):
        config, seen = flowrl_plans.DQNConfig(**MIXED, env=Zeros, dataset=dataset, rows_per_env_step=64), []
        plan = flowrl_plans.dqn(config) | flowrl.Tap(lambda result: seen.append(result.batch.obs[0].tobytes()))
        toys.train(plan, run_dir=tmp_path / run_dir, stop_updates=updates, **options)
        return seen

    assert (draws("parts", 4) + draws("parts", 12, resume=True))[:6] == draws("whole", 12)[:6]


@pytest.mark.slow
def test_hindsight_gives_new_goals_to_the_buffers_rows_and_not_to_the_datasets(tmp_path):
    env = {"env": "flowrl/BitFlip-v1", "env_kwargs": {"bits": 3}}
    both = flowrl_plans.DQNConfig(**env).make_env().spaces
    dataset = logs.store(tmp_path, [logs.drawn(*both) | {"rewards": np.full(6, 7.0)}], *both)
    settings = {"hindsight": True, "hindsight_strategy": "final", "hindsight_share": 1, "n_step": 1}
    config, batches = flowrl_plans.DQNConfig(**MIXED, **env, **settings, dataset=dataset, rows_per_env_step=64), []
    toys.train(flowrl_plans.dqn(config) | flowrl.Tap(lambda result: batches.append(result.batch)), stop_updates=4)
    for batch in batches:
        assert batch.from_dataset.sum() == 2 * 64
        np.testing.assert_array_equal(batch.reward == 7, batch.from_dataset)
        reached = (batch.obs["achieved_goal"][1] == batch.obs["desired_goal"][0]).all(axis=-1)
        assert reached[~batch.from_dataset[0]].mean() > 0.3  # At least each episode's last step, of 3 at most.
    assert batches


OBS = np.random.default_rng(0).uniform(90, 110, (20, 2))


def clone(folder, *flags):
    """Of a teacher who saw only a corner of what the env shows, so that statistics from the env would differ."""
    obs = np.random.default_rng(0).uniform(90, 95, (50, 2))
    episode = logs.episode([1] * 49, observations=obs, actions=(440 + obs[:-1, None] - 90).astype(np.float32))
    dataset = logs.store(folder / "logs", [episode], toys.Dial.observation_space, toys.Dial.action_space)
    arguments = ["--dataset", dataset, "--stop-updates", "100", "--run-dir", str(folder / "clone"), "--no-progress"]
    assert main(["train", "bc", *arguments, *flags]) == 0
    return folder / "clone"


@pytest.mark.parametrize("head", ["sac", slow("ppo"), slow("td3")])
def test_a_clone_starts_its_heads_plan_with_the_same_greedy_actions_and_no_random_warm_up(head, tmp_path):
    saved = clone(tmp_path, "--head", head, "--hidden-sizes", "8", "--normalize-obs", "--learning-rate", "0.02")
    own = {"minibatches": 1} if head == "ppo" else {"warmup_rows": 32, "updates_per_sample": 2, "rows_per_env_step": 16}
    config = config_class(head)(**SMALL, **own, env=toys.Dial, learning_rate=0, normalize_obs=True, fragment_length=8)
    actions = []
    plan = getattr(flowrl_plans, head)(config)
    plan = plan | flowrl.Tap(lambda result: actions.append(result.batch.action[result.batch.valid]))
    report = toys.train(plan, init_from=saved, run_dir=tmp_path / "run", stop_updates=1).report
    before, after = (flowrl.load_policy(path).act(OBS) for path in (saved, tmp_path / "run"))
    np.testing.assert_array_equal(after, before)
    assert np.ptp(before) > 1
    assert np.mean(actions[0] > 0) > 0.9  # The teacher's were all near 0.4, and half of all random ones are below 0.
    assert head == "ppo" or 32 <= report["env_steps"] <= 64


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "wanted"),
    [
        (["sac"], "--head sac --hidden-sizes 256 256 --no-normalize-obs --no-normalize-rewards"),
        (["td3", "--hidden-sizes", "8"], "--head td3 --hidden-sizes 8 --no-normalize-obs --no-normalize-rewards"),
        (
            ["ppo", "--memory", "gru", "--memory-size", "4"],
            "--head ppo --hidden-sizes 64 64 --memory gru --memory-size 4",
        ),
    ],
)
def test_another_head_is_refused_with_the_settings_that_make_the_right_one(plan, wanted, tmp_path, capsys):
    def start(saved):
        arguments = ["--env", "tests.runs.toys:Dial", "--init-from", str(saved), "--stop-updates", "0", "--no-progress"]
        return main(["train", *plan, *arguments, "--run-dir", str(saved.parent / "run")])

    assert start(clone(tmp_path / "wrong")) == 2
    advice = capsys.readouterr().err.split("flowrl train bc ")[-1]
    assert advice.startswith(wanted)
    assert start(clone(tmp_path / "right", *advice.split())) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offline", "online", "env"),
    [
        ("marwil", "ppo", "CartPole-v1"),
        ("cql", "dqn", "CartPole-v1"),
        ("cql", "sac", "Pendulum-v1"),
        ("td3_bc", "td3", "Pendulum-v1"),
    ],
)
def test_the_other_offline_plans_start_the_online_plan_that_has_their_network(offline, online, env, tmp_path):
    alike = {"hidden_sizes": (4,), "normalize_obs": True, "normalize_rewards": False}
    config = config_class(offline)(**alike, dataset=logs.logs_of(env), updates_per_sample=2)
    toys.train(getattr(flowrl_plans, offline)(config), run_dir=tmp_path / "first", stop_updates=2)
    plan = getattr(flowrl_plans, online)(config_class(online)(**SMALL | alike, env=env))
    toys.train(plan, init_from=tmp_path / "first", run_dir=tmp_path / "then", stop_updates=0)
    first, then = (flowrl.load_policy(tmp_path / name) for name in ("first", "then"))
    obs = np.random.default_rng(0).normal(size=(20, *first.observation_space.shape))
    np.testing.assert_array_equal(then.act(obs), first.act(obs))


@pytest.mark.slow
def test_a_network_that_no_head_makes_is_refused_with_the_way_to_clone_it(tmp_path):
    plan = flowrl_plans.sac(flowrl_plans.SACConfig(env=toys.Dial, critics=3))
    with pytest.raises(flowrl.ConfigError, match=r"as in bc\(config, network=\.\.\.\)"):
        toys.train(plan, init_from=clone(tmp_path))
