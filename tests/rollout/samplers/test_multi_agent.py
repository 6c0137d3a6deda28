"""What workers make of parallel and turn-based envs."""

import functools
import gc
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import flowrl
from flowrl import EnvFactory, NStepReturns, Policy, PolicyStore, RemoteEnvs, StageError, SyncGather, Take
from tests.envs.multi_agent_fakes import SPACES, FirstAllowed, Staggered, flat, make_store, rollouts
from tests.plans.test_own_parts import CountsFromSeven
from tests.plans.toys import compilations


def first_request(source):
    with source.actors as workers:
        return workers.call(0, "sample", source.fragment_length).result()


def test_tic_tac_toe_pays_each_player_at_its_own_next_turn():
    env = EnvFactory("pettingzoo/classic/tictactoe_v3")
    spaces = env.agent_spaces["player_1"]
    store = PolicyStore(*[Policy(spaces, flat, exploration=FirstAllowed(), name=f"player_{n}") for n in (1, 2)])
    with rollouts(env, store, length=4).actors as workers:  # The lowest free square wins on move 7.
        played = workers.call(0, "sample", 4).result()
        batches = {batch.policy: batch for batch in [*workers.call(0, "sample", 4).result().batches, *played.batches]}
    winner, loser = batches["player_1"], batches["player_2"]
    assert (winner.reward.ravel().tolist(), winner.terminated.ravel().tolist()) == ([0, 0, 0, 1], [0, 0, 0, 1])
    assert (loser.reward[loser.valid].tolist(), loser.terminated[loser.valid].tolist()) == ([0, 0, -1], [0, 0, 1])
    assert winner.obs["observation"].sum(axis=(1, 2, 3, 4)).tolist() == [0, 2, 4, 6, 7]
    assert played.episodes[0][:2] == (0, 7)


class Moves:
    """A scripted player that plays the first of its moves that is allowed."""

    def __init__(self, *moves):
        self.moves = moves

    def __call__(self, obs, mask, space, rng):
        return next(move for move in self.moves if mask[move])


@pytest.mark.parametrize(("trained", "script", "rewards"), [(1, (3, 4), [0, 0, 1]), (2, (6, 7, 8), [0, -1])])
def test_tic_tac_toe_won_on_move_five(trained, script, rewards):
    env = EnvFactory("pettingzoo/classic/tictactoe_v3")
    store = PolicyStore(Policy(env.agent_spaces["player_1"], flat, exploration=FirstAllowed()))
    store.add(f"player_{3 - trained}", script=Moves(*script))
    with rollouts(env, store).actors as workers:
        played, later = (workers.call(0, "sample", 3).result() for _ in range(2))
    batch, *_ = *played.batches, *later.batches
    assert batch.reward[: len(rewards), 0].tolist() == rewards
    assert batch.terminated[: len(rewards), 0].tolist() == [False] * (len(rewards) - 1) + [True]
    assert (played.episodes[0].length, played.episodes[0].total_reward) == (5, rewards[-1])


class PaysEveryone:
    """Three agents take turns. Each move pays all of them 1, and the ninth ends the game."""

    possible_agents = ("a", "b", "c")

    def observation_space(self, agent):
        return SPACES.observation_space

    def action_space(self, agent):
        return SPACES.action_space

    def reset(self, seed=None):
        self.agents, self.moves, self.owed = list("abc"), 0, dict.fromkeys("abc", 0)

    @property
    def agent_selection(self):
        return self.agents[self.moves % 3]

    def last(self):
        return np.float32([self.moves, 0]), self.owed[self.agent_selection], self.moves == 9, False, {}

    def step(self, action):
        if action is None:
            self.agents.pop(0)
            return
        self.owed[self.agent_selection] = 0
        self.owed, self.moves = {agent: owed + 1 for agent, owed in self.owed.items()}, self.moves + 1

    def close(self):
        pass


def test_rewards_between_an_agents_turns_add_up():
    played = first_request(rollouts(PaysEveryone, make_store(), length=3, columns=3))
    assert played.batches[0].reward.T.tolist() == [[3, 3, 3], [3, 3, 2], [3, 3, 1]]
    assert played.batches[0].obs[..., 0].T.tolist() == [[0, 3, 6, 9], [1, 4, 7, 9], [2, 5, 8, 9]]
    assert [seat[2] for seat in played.episodes[0].seats] == [9, 9, 9]


@pytest.mark.parametrize(
    "lives", [((0, 2), (0, 4), (0, 6)), ((4, 6), (1, 5), (0, 6))], ids=["early ends", "late starts"]
)
def test_agents_that_come_and_go_make_one_episode(lives):
    played = first_request(rollouts(functools.partial(Staggered, lives), make_store(), length=6))
    [episode] = played.episodes
    assert (played.env_steps, played.counts["agent_steps"], episode.length) == (6, 12, 6)
    assert sorted(episode.seats) == [("agent_0", "policy", 3), ("agent_1", "policy", 10), ("agent_2", "policy", 21)]
    assert episode.total_reward == 34


class Crashes(Staggered):
    def step(self, actions):
        if self.steps == 2 and np.random.default_rng(next(Crashes.draws)).random() < 0.3:
            raise RuntimeError("the simulator crashed")
        return super().step(actions)


@pytest.mark.parametrize(
    "remote", [None, RemoteEnvs(), RemoteEnvs(asynchronous=True)], ids=["local", "lockstep", "async"]
)
def test_n_step_rows_have_their_true_successors_and_states_across_fragments_and_env_restarts(remote):
    Crashes.draws = iter(range(10_000))
    env = functools.partial(Crashes, ((0, 2), (1, 5), (0, 7)))
    store = PolicyStore(Policy(SPACES, CountsFromSeven))
    source = rollouts(env, store, envs=3, columns=4, remote_envs=remote, on_env_error="restart")
    whole = 0
    for batch in source | NStepReturns(3, 0.5) | SyncGather() | Take(30):
        assert batch.valid.shape == (6, 4)
        rows, columns = np.nonzero(batch.valid)
        (start, life), (end, same_life) = (
            batch.obs[rows, columns].T,
            batch.obs[rows + batch.steps[batch.valid], columns].T,
        )
        assert_array_equal([same_life, end - start], [life, batch.steps[batch.valid]])
        assert_array_equal(batch.state["count"][batch.valid], 7 + start)
        paid = sum(np.where(start + k < end, 0.5**k * (start + k + 1), 0) for k in range(3))
        assert_array_equal(batch.reward[batch.valid], paid)
        assert_array_equal(batch.discount[batch.valid], np.where(end == life, 0, 0.5 ** (end - start)))
        assert np.all((end == np.minimum(start + 3, life)) | (end <= 2))  # Only a crash cuts a sum short.
        whole += np.sum(end - start == 3)
    assert whole > 50


def test_the_global_state_and_the_previous_action_join_each_observation():
    env = EnvFactory(Staggered, kwargs={"lives": ((0, 4), (2, 4))}, global_state=True, observe_previous=True)
    store = PolicyStore(Policy(env.agent_spaces["agent_0"], flowrl.ActorCritic))
    batch = first_request(rollouts(env, store, length=4)).batches[0]
    assert (
        batch.obs["global_state"].ravel().tolist() == batch.obs["previous_reward"].ravel().tolist() == [0, 1, 2, 3, 4]
    )
    assert_array_equal(batch.obs["previous_action"][:, 0], [[0, 0], *np.eye(2)[batch.action[:, 0]]])


def test_fifty_policies_of_one_shape_and_ragged_arrivals_compile_nothing_new():
    store = make_store(
        cache_size=4, match=lambda agents, rng, roster: {a: rng.choice(roster.trainable) for a in agents}
    )
    for index in range(49):
        store.add(f"p{index}")
    source = rollouts(Staggered, store, length=2, envs=3, columns=1, remote_envs=RemoteEnvs(asynchronous=True))
    plan = source | SyncGather() | flowrl.TrainOneStep(store) | flowrl.BroadcastWeights(store, source.actors)
    with compilations() as compiled:
        seen = [(result.policy, len(compiled)) for result in plan | Take(300)]
    assert len({policy for policy, _ in seen[10:]} - {policy for policy, _ in seen[:10]}) > 25
    assert seen[-1][1] == seen[9][1] > 0


@pytest.mark.parametrize("episodes", [1_500, pytest.param(100_000, marks=pytest.mark.slow)])
def test_fresh_agent_ids_leave_nothing_behind(episodes):
    env = functools.partial(Staggered, ((0, 1), (0, 1)), fresh_ids=True)
    with rollouts(env, make_store(), envs=10).actors as workers:
        tracemalloc.start()
        used = []
        for _ in range(3):
            for _ in range(episodes // 150):
                assert len(workers.call(0, "sample", 10).result().episodes) == 50
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert used[2] - used[1] < 20_000  # One string for each agent would be 60,000 in the short run.


@pytest.mark.parametrize(
    ("match", "message"),
    [
        (lambda agents, rng, roster: dict.fromkeys(agents, "polcy"), "no such policy; did you mean 'policy'"),
        (lambda agents, rng, roster: {}, "a policy's name for 'agent_0'"),
    ],
)
def test_a_wrong_match_is_named(match, message):
    with pytest.raises(StageError, match=message):
        list(rollouts(Staggered, make_store(match=match)) | SyncGather() | Take(1))


def test_a_nan_names_the_agent_and_one_kind_of_policy_is_refused_for_the_other_kind_of_env():
    spoiled = type("Spoiled", (Staggered,), {"pay": lambda self, agent, action: np.nan if agent == "agent_1" else 0})
    with pytest.raises(StageError, match="agent 'agent_1' of env 0 of worker 0 got nan in 'reward'"):
        list(rollouts(spoiled, make_store()) | SyncGather() | Take(1))
    with pytest.raises(flowrl.ConfigError, match="has many agents, so it takes a PolicyStore"):
        list(rollouts(Staggered, Policy(SPACES, flat)) | SyncGather())
    with pytest.raises(flowrl.ConfigError, match="has one agent, so it takes a Policy"):
        list(rollouts("CartPole-v1", make_store()) | SyncGather())
