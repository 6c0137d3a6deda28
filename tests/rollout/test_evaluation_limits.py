"""A worker's evaluation ends where it is told to, and does not wait on a game."""

import pytest
from flax import nnx

import flowrl
from tests.envs.fakes import KINDS
from tests.envs.multi_agent_fakes import Staggered, make_store
from tests.rollout.harness import make_policy


@pytest.mark.parametrize("kind", ["plain", "SameStep"])
def test_an_episode_is_cut_off_at_exactly_its_limit(kind):
    env = flowrl.EnvFactory(KINDS[kind], kwargs={"length": 20})
    with flowrl.RolloutWorkers(env, make_policy()) as workers:
        assert [episode.length for episode in workers.call(0, "evaluate", [2], True, 17).result()] == [17, 17]


def test_an_episode_that_is_cut_off_keeps_each_agents_return():
    with make_store() as store, flowrl.RolloutWorkers(Staggered, store) as workers:
        (episode,) = workers.call(0, "evaluate", [1], True, 3).result()
    assert [(agent, total) for agent, _, total in episode.seats] == [("agent_0", 3), ("agent_1", 6), ("agent_2", 6)]


class NeverFires(nnx.Module):
    def __init__(self, observation_space, action_space, rngs):
        self.logits = nnx.Param(nnx.one_hot(0, action_space.n))

    def __call__(self, inputs):
        return flowrl.Outputs(flowrl.Categorical(self.logits[...][None].repeat(len(inputs.obs), axis=0)))


def test_breakout_is_played_to_its_end_by_a_policy_that_never_fires():
    with flowrl.RolloutWorkers("ALE/Breakout-v5", flowrl.Policy("ALE/Breakout-v5", NeverFires)) as workers:
        episodes = workers.call(0, "evaluate", [2], True, 600).result()
    assert max(episode.length for episode in episodes) < 600
