"""Envs and uses that are a little off the usual path, where a fault would be silent."""

import collections
import functools
import json

import gymnasium as gym
import pytest

import flowrl
from flowrl import ConfigError, FlowrlError, Take
from flowrl.cli.main import main
from flowrl.policies.inference.runner import PolicyRunner
from flowrl.runs.export.exporter import PolicyExporter
from flowrl.testing import fake_batches
from tests.envs.multi_agent_fakes import SPACES, PaysForOne, Staggered, make_store, rollouts, training
from tests.plans.toys import Linear, make_plan
from tests.rollout.samplers.test_multi_agent import first_request


class KeepsTheEnded(Staggered):
    """It never takes an agent off its list, and goes on flagging those that have ended."""

    def step(self, actions):
        self.agents = list(actions)
        _, rewards, *_ = super().step(actions)
        self.agents = list(self.spans)
        return self.obs, rewards, {agent: self.steps >= end for agent, (_, end) in self.spans.items()}, {}, {}


def test_agents_that_stay_listed_after_their_end_count_once_and_the_episode_ends():
    played = first_request(rollouts(KeepsTheEnded, make_store(), length=13))
    seats = (("agent_0", "policy", 3), ("agent_1", "policy", 10), ("agent_2", "policy", 21))
    assert [(episode.length, episode.seats) for episode in played.episodes] == [(6, seats)] * 2


def test_all_the_agents_of_a_shared_policy_act_in_one_call(monkeypatch):
    rows, call = [], PolicyRunner.act
    plan = make_plan("a2c", env=functools.partial(Staggered, ((0, 9),) * 5), network=Linear)
    with plan.resources["workers"] as workers:
        workers.call(0, "cached").result()  # Its warm-up is not to be counted.
        monkeypatch.setattr(
            PolicyRunner, "act", lambda *args, **named: rows.append(len(args[2])) or call(*args, **named)
        )
        workers.call(0, "sample", 3).result()
    assert rows == [2 * 5] * 3


def test_policies_that_take_turns_each_fill_every_shard():
    batches = [batch for pair in zip(*[fake_batches(4, policy=name) for name in "ab"], strict=True) for batch in pair]
    with flowrl.ReplayBuffer(1000, num_shards=2, executor="inline") as replay:
        list(flowrl.StoreToReplay(replay)(batches))
        assert collections.Counter(dump["policy"] for dump in replay.get_state()["shards"]) == {"a": 2, "b": 2}


def test_a_change_that_would_not_reach_the_workers_is_refused():
    with make_store() as store:
        with pytest.raises(ConfigError, match="match_data"):
            store.match = lambda agents, rng, roster: {}
        with pytest.raises(TypeError, match="item assignment"):
            store.match_data["level"] = 2


def test_match_data_that_cannot_be_saved_fails_at_the_start(tmp_path):
    store = make_store()
    store.match_data = {"teams": {"red", "blue"}}
    with pytest.raises(FlowrlError, match=r"policies: its match_data\['teams'\] is a set"):
        flowrl.start(training(PaysForOne, store), run_dir=tmp_path).close()


def test_a_resume_names_the_policies_that_start_fresh(caplog):
    with make_store() as store:
        saved = store.get_state()
    store.add("late"), store.add("dice", script=flowrl.random_script)
    with store:
        store.set_state(saved)
    assert caplog.messages == ["policies: these are not in the checkpoint, and start fresh: late"]


def test_a_worker_can_read_a_policy_while_its_cache_is_full_of_seated_ones():
    store = make_store(cache_size=1)
    store.add("idle", trainable=False)
    with rollouts(Staggered, store).actors as workers:
        workers.call(0, "sample", 1).result()
        assert workers.call(0, "weights", "idle").result().keys() == store.weights("idle").params.keys()


def test_eval_seats_agents_as_the_default_match_did_and_no_policy_in_a_scripts_place(tmp_path, capsys):
    def saved(folder, **policy):
        store = make_store()
        store.add("agent_1", **policy)
        flowrl.train(training(PaysForOne, store) | Take(1), run_dir=tmp_path / folder, progress=False)
        return str(tmp_path / folder)

    frozen, scripted = saved("frozen", trainable=False), saved("scripted", script=flowrl.random_script)
    assert main(["eval", frozen, "--json"]) == 0
    assert {"policy/episode_return_mean", "agent_1/episode_return_mean"} < json.loads(capsys.readouterr().out).keys()
    assert main(["eval", scripted]) == 2
    assert "no saved policy for 'agent_1'" in capsys.readouterr().err
    assert main(["eval", scripted, "--policy", "random", "--opponent", "policy", "--json"]) == 0
    assert json.loads(capsys.readouterr().out).keys() > {"wins", "random/episode_return_mean"}

    single = make_plan("a2c", network=Linear)
    with pytest.raises(ConfigError, match="one of the two runs has a PolicyStore"):
        flowrl.train(single | Take(0), init_from=frozen, progress=False)


@pytest.mark.parametrize("network", [flowrl.ActorCritic, flowrl.QNetwork])
def test_a_checkpoint_warns_if_actions_depend_on_the_global_state_that_an_export_lacks(network, caplog):
    env = flowrl.EnvFactory(Staggered, global_state=True)
    exploration = flowrl.EpsilonGreedy() if network is flowrl.QNetwork else None
    small = functools.partial(network, hidden_sizes=(2,))
    store = flowrl.PolicyStore(flowrl.Policy(env.agent_spaces["agent_0"], small, exploration=exploration))
    with store:
        policies, _ = PolicyExporter({"policies": store, "workers": rollouts(env, store).actors}).export()
    assert list(policies) == ["policy"]
    assert ("actions depend on 'global_state'" in caplog.text) == (network is flowrl.QNetwork)


def test_the_global_state_does_not_replace_a_key_of_the_envs_own():
    space = gym.spaces.Dict({"global_state": SPACES.observation_space})
    env = type("OwnKey", (Staggered,), {"observation_space": lambda self, agent: space})
    with pytest.raises(ConfigError, match="already have the key 'global_state'"):
        _ = flowrl.EnvFactory(env, global_state=True).agent_spaces


def test_a_store_that_is_held_across_runs_tells_the_new_workers_of_every_policy():
    store = make_store()
    store.add("agent_1", trainable=False)
    plan = training(PaysForOne, store) | Take(2)
    with store:
        runs = [list(plan), list(plan)]
    assert [(result.updates, result.weights_lag) for run in runs for result in run] == [(n, 0) for n in (1, 2, 3, 4)]
    assert {seat[1] for episode in runs[1][0].episodes for seat in episode.seats} == {"policy", "agent_1"}


def test_a_policy_is_refused_for_an_agent_with_other_actions():
    spaces = {"agent_0": SPACES.action_space, "agent_1": gym.spaces.Discrete(5)}
    env = type("MoreActions", (PaysForOne,), {"action_space": lambda self, agent: spaces[agent]})
    with pytest.raises(flowrl.StageError, match=r"'policy' for 'agent_1', but it acts in Discrete\(2\)"):
        first_request(rollouts(env, make_store()))
