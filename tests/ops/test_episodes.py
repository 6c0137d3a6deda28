"""Whole episodes, from fragments."""

import gymnasium as gym
import numpy as np
import pytest

import flowrl
from flowrl import AsyncGather, Batch, ParallelRollouts, SyncGather, Take, WholeEpisodes, WiringError
from flowrl.dataflow.runner.run import Run
from flowrl.testing import FakeWorkers, explore, fake_batches, run_plan
from tests.envs.fakes import STEP
from tests.envs.multi_agent_fakes import Staggered, make_store, rollouts
from tests.rollout.harness import EVERYWHERE, PLACES, make_workers


def run(plan):
    """The plan's episodes, and how many it dropped."""
    running = Run(plan.stages)
    return list(running.results()), running.telemetry.counters.get("episodes_dropped", 0)


def lengths(episodes):
    """Checks that each is one whole episode of `fake_batches`."""
    for episode in episodes:
        steps = episode.length
        assert (episode.obs[:, 0, :3] == episode.obs[0, 0, :3]).all()
        assert episode.obs[:, 0, 3].tolist() == list(range(steps + 1))
        assert episode.reward[:, 0].tolist() == list(range(1, steps + 1))
        assert episode.is_first[:, 0].tolist() == [True] + [False] * steps
        assert (episode.terminated | episode.truncated)[:, 0].tolist() == [False] * (steps - 1) + [True]
        assert episode.valid_rows == episode.env_steps == steps
    return [episode.length for episode in episodes]


class ShortAndLong(gym.Env):
    """Episodes of 3 and 50 steps in turn. It observes [a number drawn for this env, the episode, the step]."""

    observation_space, action_space = gym.spaces.Box(0, 1e6, (3,)), gym.spaces.Discrete(5)
    episode = -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = self.episode + 1, 0
        self.number = self.number if self.episode else self.np_random.integers(1e6)
        return np.float32([self.number, self.episode, 0]), {}

    def step(self, action):
        self.steps += 1
        return (
            np.float32([self.number, self.episode, self.steps]),
            1.0,
            self.steps == (3, 50)[self.episode % 2],
            False,
            {},
        )


def test_episodes_come_once_each_and_the_one_that_a_replacement_breaks_is_dropped_and_counted():
    def lose_the_worker(batch):
        if (batch.origins[0].restart, batch.origins[0].first_row) == (0, 64):
            workers.replace(0, 0, "it was lost")

    def counted(episode):
        dropped.append(running.telemetry.counters.get("episodes_dropped", 0))

    workers, dropped = flowrl.RolloutWorkers(ShortAndLong, flowrl.Policy(ShortAndLong, flowrl.ActorCritic)), []
    plan = ParallelRollouts(workers, fragment_length=16) | SyncGather() | flowrl.Tap(lose_the_worker)
    running = Run((plan | WholeEpisodes(50) | flowrl.Tap(counted) | Take(6)).stages)
    episodes = list(running.results())
    assert [episode.length for episode in episodes] == [3, 50, 3, 3, 50, 3]
    assert [episode.origins[0][1::2] for episode in episodes] == [(0, 0), (0, 4), (0, 55), (1, 0), (1, 4), (1, 55)]
    assert dropped == [0, 0, 0, 1, 1, 1]
    for episode in episodes:
        assert (episode.obs[..., :2] == episode.obs[0, 0, :2]).all()
        assert episode.obs[:, 0, 2].tolist() == list(range(episode.length + 1))


@pytest.mark.parametrize("length", [1, 3, 4, 16])
def test_fragments_of_any_length_give_the_same_episodes(length):
    episodes, dropped = run(fake_batches(48 // length, length=length, episode_length=3) | WholeEpisodes(4))
    assert sorted(lengths(episodes)) == [3] * 12 + [4] * 9
    assert dropped == 1  # The second env's last, which the input cuts off.


@pytest.mark.parametrize("place", ["before the gather", "after it", "after ConcatBatches"])
def test_no_order_or_fault_splices_or_repeats_one(place):
    def whole_and_once(episodes):
        return len({episode.origins for episode in episodes}) == len(lengths(episodes)) == 12

    source, whole = ParallelRollouts(FakeWorkers(), fragment_length=4), WholeEpisodes(10)
    plan = {
        "before the gather": source | whole | AsyncGather(),
        "after it": source | AsyncGather() | whole,
        "after ConcatBatches": source | AsyncGather() | flowrl.ConcatBatches(rows=24) | whole,
    }[place]
    explore(plan | Take(12), whole_and_once, runs=10, fault_rate=0.2)


@pytest.mark.parametrize("origins", [True, False])
def test_a_lost_fragment_drops_its_episode_once(origins):
    fragments = fake_batches(9, length=4, columns=1, episode_length=11)
    fragments = fragments if origins else [Batch(**fragment.fields) for fragment in fragments]
    episodes, dropped = run(fragments[:4] + fragments[5:] | WholeEpisodes(20))
    assert (lengths(episodes), [episode.obs[0, 0, 2] for episode in episodes], dropped) == ([11, 11], [0, 2], 1)


def test_an_endless_episode_takes_bounded_memory_and_is_counted_once(caplog):
    class Measured(WholeEpisodes):
        def process(self, item):
            yield from super().process(item)
            yield sum(piece.length for column in self.get_state()["columns"] for piece in column[2])

    kept, dropped = run(fake_batches(100, length=16, columns=1, episode_length=10**9) | Measured(50))
    assert (kept, dropped) == ([16, 32, 48] + [0] * 97, 1)
    assert caplog.text.count("more than max_steps=50") == 1


def test_only_the_episodes_past_the_limit_are_dropped():
    episodes, dropped = run(fake_batches(5, length=4, episode_length=3) | WholeEpisodes(3))
    assert (lengths(episodes), dropped) == ([3] * 5, 4)


def test_padded_episodes_can_be_joined_and_keep_their_final_observations():
    (batch,) = run_plan(
        fake_batches(3, length=2, episode_length=3) | WholeEpisodes(6, pad=True) | flowrl.ConcatBatches(12)
    )
    assert batch.reward.T.tolist() == [[1, 2, 3, 0, 0, 0], [1, 2, 3, 4, 0, 0]]
    assert batch.valid.sum(axis=0).tolist() == [3, 4]
    assert (batch.obs[3, 0, 3], batch.obs[4, 1, 3]) == (3, 4)


def test_a_value_for_each_column_becomes_one_for_each_row():
    fragments = fake_batches(2, length=2, columns=1, episode_length=3)
    (episode,) = WholeEpisodes(3)(batch.replace(number=[[n]]) for n, batch in enumerate(fragments))
    assert episode.number[:, 0].tolist() == [0, 0, 1]


@pytest.mark.parametrize(("kind", "place"), EVERYWHERE)
def test_every_way_of_stepping_envs_gives_whole_ones(kind, place):
    source = ParallelRollouts(make_workers(kind, remote_envs=PLACES[place]), fragment_length=4)
    fragments = list(source | SyncGather() | Take(8))
    episodes, dropped = run(fragments | WholeEpisodes(5))
    assert len(episodes) == sum(fragment.terminated.sum() for fragment in fragments) > 0
    assert dropped <= 3  # Those that the input cuts off.
    assert all(episode.obs[:, 0, STEP].tolist() == [0, 1, 2, 3, 4, 5] for episode in episodes)


def test_with_many_agents_each_agents_turns_are_an_episode():
    episodes, _ = run(rollouts(Staggered, make_store(), length=3) | SyncGather() | WholeEpisodes(6) | Take(9))
    assert sorted(episode.length for episode in episodes) == [2, 2, 2, 4, 4, 4, 6, 6, 6]
    for episode in episodes:
        assert episode.obs[:, 0].tolist() == [[step, episode.length] for step in range(episode.length + 1)]


@pytest.mark.parametrize("stage", [flowrl.NStepReturns(2, 0.9), flowrl.MixInReplay(2), flowrl.Shuffle(2)])
def test_a_stage_before_it_that_repeats_or_reorders_rows_is_refused(stage):
    plan = ParallelRollouts(FakeWorkers(), fragment_length=4) | stage | SyncGather() | WholeEpisodes(5)
    with pytest.raises(WiringError, match="each row once and in order"):
        plan.check()
