"""What cannot fit is refused before anything starts, on a machine that is taken to have 8 GB."""

import functools
import typing

import optax
import pytest
from gymnasium.spaces import Box, Discrete

import flowrl
import flowrl_plans
from flowrl import limits
from flowrl.cli.main import main
from flowrl.ops.checks import sizes as size_checks

CLUSTER = "head-node:6379"  # Nothing connects to it: the plans are only checked.
SPACES = flowrl.Spaces(Box(-1, 1, (4,)), Discrete(2))
TORQUES = flowrl.Spaces(Box(-1, 1, (4,)), Box(-1, 1, (1,)))


@pytest.fixture(autouse=True)
def _small_machine_where_nothing_starts(monkeypatch):
    for module in (limits, size_checks):
        monkeypatch.setattr(module, "machine_bytes", lambda: 8 * 10**9)
    monkeypatch.setattr(flowrl.Resource, "acquire", lambda *args: pytest.fail("a resource was started"))
    monkeypatch.setattr(flowrl.Resource, "release", lambda self: None)


def check(name, **settings):
    function = getattr(flowrl_plans, name)
    plan = function(typing.get_type_hints(function)["config"](**settings))
    plan.check()
    for resource in plan.resources.values():
        resource.check()


@pytest.mark.parametrize(
    ("plan", "settings", "message"),
    [
        ("ppo", {"num_workers": 100_000, "address": CLUSTER}, "num_workers must be at most 65,536"),
        ("ppo", {"num_workers": 10**5000}, "not a huge number"),
        ("ppo", {"num_workers": 100}, "100 actors .* this machine has 8.0 GB"),
        ("appo", {"num_workers": 20_000, "executor": "inline"}, "20,000 actors"),
        ("dqn", {"eval_workers": 100}, "eval_workers: 100 actors"),
        ("apex", {"num_shards": 1000, "capacity": 10**6}, "replay: 1,000 actors"),
        ("league", {"main_agents": 10**9}, "main_agents must be at most"),
        ("league", {"main_agents": 100}, "learners: 101 actors"),
        ("ppo", {"envs_per_worker": 10**7}, "envs_per_worker must be at most"),
        ("ppo", {"envs_per_worker": 10**6, "epochs": 1}, "a batch of 128,000,000 rows"),
        ("ppo", {"envs_per_worker": 1000, "remote_envs": "async"}, "remote envs: 1,000 actors"),
        ("ppo", {"num_workers": 1000, "envs_per_worker": 1000, "remote_envs": "async", "address": CLUSTER}, "remote"),
        ("a3c", {"fragment_length": 10**9}, "lower fragment_length"),
        (
            "ppo",
            {"num_workers": 5000, "fragment_length": 10**5, "address": CLUSTER},
            "SyncGather: .* lower num_workers",
        ),
        ("appo", {"batch_rows": 2**30}, "ConcatBatches: .*batch_rows"),
        ("appo", {"max_in_flight": 10**9}, "max_in_flight must be at most"),
        ("ppo", {"epochs": 10**9}, "epochs.* must be at most"),
        ("ppo", {"epochs": 10**4, "minibatches": 1024}, "epochs x minibatches must be at most"),
        ("ppo", {"epochs": 10**5, "envs_per_worker": 1024}, "the shuffles"),
        ("dqn", {"batch_size": 10**5, "updates_per_sample": 10**5}, "lower batch_size or updates_per_sample"),
        ("dqn", {"batch_size": 10**6, "hidden_sizes": (4096,)}, "a layer of 4,096 units"),
        ("r2d2", {"burn_in": 10**9}, "lower burn_in"),
        ("dqn", {"hidden_sizes": (10**5, 10**5)}, "lower hidden_sizes"),
        ("dqn", {"hidden_sizes": (30_000, 30_000)}, "3.6 GB of weights, with their optimizers' state"),
        ("ppo", {"memory": "gru", "memory_size": 10**5}, "lower memory_size"),
    ],
)
def test_settings_that_cannot_fit_are_refused_by_name(plan, settings, message):
    with pytest.raises(flowrl.ConfigError, match=message):
        check(plan, **settings)


@pytest.mark.parametrize(
    ("plan", "settings"),
    [
        ("appo", {"num_workers": 10_000, "address": CLUSTER}),
        ("apex", {"num_workers": 2000, "num_shards": 256, "capacity": 10**9, "address": CLUSTER}),
        ("ppo", {"num_workers": 32, "envs_per_worker": 2048, "fragment_length": 32, "hidden_sizes": (512, 512)}),
    ],
)
def test_large_real_runs_pass(plan, settings):
    check(plan, **settings)


@pytest.mark.parametrize(
    ("spaces", "network", "options"),
    [
        (SPACES, flowrl.ActorCritic, {"hidden_sizes": (10**30,)}),
        (SPACES, flowrl.QNetwork, {"hidden_sizes": (1,) * 10**5}),
        (SPACES, flowrl.QNetwork, {"memory": "lstm", "memory_size": 10**30}),
        (TORQUES, flowrl.QActorCritic, {"critics": 10**9}),
    ],
)
def test_networks_are_refused_from_python(spaces, network, options):
    policy = flowrl.Policy(spaces, functools.partial(network, **options))
    with pytest.raises(flowrl.ConfigError, match="at most"), flowrl.Learner(policy, flowrl.DQNLoss(), optax.sgd(1.0)):
        pass


@pytest.mark.parametrize("count", [1000, 10**9])
def test_actors_and_workers_are_refused_from_python(count):
    policy = flowrl.Policy("CartPole-v1", flowrl.QNetwork)
    with pytest.raises(flowrl.ConfigError, match=r"at most|this machine has"), flowrl.Actors(int, count=count):
        pass
    with (
        pytest.raises(flowrl.ConfigError, match=r"at most|this machine has"),
        flowrl.RolloutWorkers("CartPole-v1", policy, num_workers=count),
    ):
        pass


def test_the_command_line_exits_with_2_and_makes_no_folder(tmp_path, capsys):
    (config := tmp_path / "config.yaml").write_text("plan: ppo\nnum_workers: 1000\n")
    assert main(["train", "--config", str(config), "--run-dir", str(tmp_path / "run")]) == 2
    assert "give the address of a cluster" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
