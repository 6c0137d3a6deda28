import collections

import optax
import pytest

import flowrl
from flowrl import ConfigError, Evaluate, TrainResult
from tests.plans.toys import Linear, counters


def make(lengths, exploration=None, **options):
    env, _ = counters(lengths=lengths)
    policy = flowrl.Policy(env, Linear, exploration=exploration)
    learner = flowrl.Learner(policy, flowrl.PPOLoss(), optax.sgd(0.1))
    return learner, flowrl.RolloutWorkers(env, policy, executor="inline", **options)


def run(learner, stage, updates):
    """The results of a stage, behind a learner whose update count takes these values."""

    def trained(count):
        learner.updates = count
        return TrainResult(updates=count)

    return list((flowrl.Map(trained) | stage)(updates))


@pytest.mark.parametrize(("num_workers", "envs_per_worker"), [(1, 2), (2, 1), (2, 5)])
def test_it_plays_exactly_the_episodes_asked_for_and_does_not_favour_short_ones(num_workers, envs_per_worker):
    learner, workers = make((1, 100), num_workers=num_workers, envs_per_worker=envs_per_worker)
    with learner, workers:
        [even] = run(learner, Evaluate(learner, workers, every_updates=1, episodes=10), [1])
        [odd] = run(learner, Evaluate(learner, workers, every_updates=1, episodes=7), [2])
        [single] = run(learner, Evaluate(learner, workers, every_updates=1, episodes=1), [3])
    assert (even.evaluation.length_mean, even.evaluation.return_mean) == (50.5, (1 + 5050) / 2)
    assert [len(result.evaluation.episodes) for result in (even, odd, single)] == [10, 7, 1]
    shares = collections.Counter((episode.worker, episode.env) for episode in odd.evaluation.episodes).values()
    assert max(shares) - min(shares) <= 1


@pytest.mark.parametrize(
    ("parallel", "expected"), [(False, [None, 4, None, 9, None]), (True, [None, None, 4, None, 9])]
)
def test_an_evaluation_names_the_weights_that_played_it(parallel, expected):
    learner, workers = make((3,))
    results = run(learner, Evaluate(learner, workers, every_updates=4, episodes=1, parallel=parallel), [3, 4, 7, 9, 10])
    assert [result.evaluation and result.evaluation.updates for result in results] == expected


def test_an_endless_episode_is_cut_off_with_a_warning(caplog):
    learner, workers = make((999,))
    [result] = run(learner, Evaluate(learner, workers, every_updates=1, episodes=2, max_episode_steps=32), [1])
    assert [episode.length for episode in result.evaluation.episodes] == [32, 32]
    assert "cut off" in caplog.text


def test_exploring_is_refused_where_the_epsilon_would_not_be_that_of_training():
    learner, workers = make((3,), flowrl.EpsilonGreedy())
    with pytest.raises(ConfigError, match="epsilon follows the training workers"):
        Evaluate(learner, workers, every_updates=1, greedy=False)


def test_sharing_the_training_workers_is_refused():
    learner, workers = make((3,))
    plan = flowrl.ParallelRollouts(workers, fragment_length=4) | flowrl.SyncGather() | flowrl.TrainOneStep(learner)
    with pytest.raises(flowrl.WiringError, match="workers of its own"):
        (plan | Evaluate(learner, workers, every_updates=1)).check()
