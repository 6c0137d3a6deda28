"""A user's plan inherits flags for parts that it may never make."""

import pytest

import flowrl
from flowrl.runs.config.options import RunOptions
from flowrl.runs.config.unused import warn_of_unused
from flowrl.runs.recorded import RecordedRun
from flowrl_plans import DQNConfig, dqn
from tests.datasets.logs import logs_of


class OwnEnv(flowrl.ReplayConfig):
    def make_env(self):
        return flowrl.EnvFactory(self.env)


def own_plan(config):
    policy = flowrl.Policy(config.make_env(), flowrl.QNetwork, exploration=flowrl.EpsilonGreedy())
    fragments = flowrl.ParallelRollouts(config.make_workers(policy), fragment_length=4) | flowrl.SyncGather()
    return fragments | flowrl.StoreToReplay(flowrl.ReplayBuffer(100))


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"dataset": "logs-v0"},
        {"hindsight": True},
        {"num_learners": 2},
        {"info_fields": ("cost",)},
        {"wrappers": ("gymnasium.wrappers:RecordEpisodeStatistics",)},
    ],
)
def test_a_setting_that_the_plan_ignores_is_named(given, caplog):
    RecordedRun(own_plan(OwnEnv(**given)), RunOptions())
    assert [message.split()[0] for message in caplog.messages] == list(given)


@pytest.mark.parametrize("given", [{"num_learners": 2}, {"hindsight": True, "env": "flowrl/BitFlip-v1"}])
def test_a_plan_that_uses_them_gets_no_warning(given, caplog):
    dataset = None if "env" in given else logs_of("CartPole-v1")
    wrappers = ("gymnasium.wrappers:RecordEpisodeStatistics",)
    config = DQNConfig(**given, dataset=dataset, wrappers=wrappers, info_fields=("cost",))
    warn_of_unused(config, dqn(config))
    assert "is set" not in caplog.text
