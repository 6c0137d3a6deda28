import gymnasium as gym
import numpy as np
import pytest

from flowrl import StageError
from tests.envs.fakes import Masked
from tests.rollout.harness import EVERYWHERE, Indifferent, env_indices, greedy_workers, sample


def play(kind, place, **kwargs):
    """The env itself asserts that it gets only allowed actions."""
    with greedy_workers(Masked, Indifferent, kind, place, kwargs=kwargs) as workers:
        return [fragment.batch for fragment in sample(workers, 6, length=4)]


@pytest.mark.parametrize("final", ["usual", "empty", "missing"])
@pytest.mark.parametrize(("kind", "place"), EVERYWHERE)
def test_each_observation_has_the_mask_of_its_own_info(kind, place, final):
    finals = 0
    for batch in play(kind, place, final=final):
        steps = batch.obs["step"]
        wanted = np.arange(3) == steps[..., None] % 3
        if final != "usual":
            wanted[steps == 4 + env_indices(kind, place)] = final == "missing"
        assert batch.action_mask.dtype == bool
        np.testing.assert_array_equal(batch.action_mask, wanted)
        np.testing.assert_array_equal(batch.action[batch.valid], steps[:-1][batch.valid] % 3)
        finals += batch.terminated.sum()
    assert finals >= 4


@pytest.mark.parametrize("kind", ["plain", "NextStep", "SameStep"])
def test_a_tuple_of_masks_is_joined(kind):
    for batch in play(kind, "local", source="tuple"):
        np.testing.assert_array_equal(batch.action_mask[..., :3], np.arange(3) == batch.obs["step"][..., None] % 3)
        assert (batch.action_mask[..., 3:] == [False, True]).all()


@pytest.mark.parametrize("place", ["local", "async"])
def test_a_mask_in_the_observation_holds_and_may_end_empty(place):
    batches = play("plain", place, source="observation", final="empty")
    assert sum(batch.terminated.sum() for batch in batches) >= 4
    assert "action_mask" not in batches[0]


@pytest.mark.parametrize(
    ("kind", "place", "kwargs", "message"),
    [
        ("plain", "local", {"fault": "short"}, r"has 2 entries, but Discrete\(3\) needs 3"),
        ("NextStep", "local", {"fault": "short"}, r"has 2 entries, but Discrete\(3\) needs 3"),
        ("plain", "lockstep", {"fault": "missing"}, "is missing, though the env's first reset"),
        ("SameStep", "local", {"fault": "missing"}, "is missing, though the env's first reset"),
        ("plain", "local", {"fault": "late"}, "but not at its first reset"),
        ("NextStep", "local", {"fault": "late"}, "but not at its first reset"),
        ("plain", "local", {"fault": "empty"}, "env 0 allows no action at step 2 of worker 0"),
        ("plain", "lockstep", {"fault": "empty"}, "env 0 allows no action at step 2 of worker 0"),
        ("Disabled", "local", {"fault": "empty", "source": "observation"}, "env 0 allows no action at step 2"),
        ("plain", "local", {"fault": "empty", "source": "tuple"}, "env 0 allows no action at step 2"),
    ],
)
def test_a_bad_mask_is_explained(kind, place, kwargs, message):
    with pytest.raises(StageError, match=message):
        play(kind, place, **kwargs)


@pytest.mark.parametrize("kind", ["plain", "NextStep"])
def test_a_mask_without_discrete_actions_is_refused(kind):
    class Steering(Masked):
        def __init__(self, env_index):
            super().__init__()
            self.action_space = gym.spaces.Box(-1, 1, (3,))

    with greedy_workers(Steering, Indifferent, kind) as workers, pytest.raises(StageError, match="no discrete actions"):
        sample(workers)
