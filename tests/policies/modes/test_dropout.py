"""Dropout is on where a loss asks for training, and nowhere else."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import flowrl
from tests.plans.toys import counters, make_plan
from tests.policies.modes import nets
from tests.policies.modes.nets import Dropping, learner_of, rows

BATCH = rows([0] * 8)


def masks(learner, updates=1):
    return np.concatenate([learner.train(BATCH)[1]["extra"][0] for _ in range(updates)])


@pytest.mark.parametrize("network", [Dropping, nets.DroppingByHand, nets.LinenDropping])
def test_the_mask_differs_between_rows_and_updates_and_greedy_outputs_have_none(network, caplog):
    with learner_of(network) as learner:
        seen = masks(learner, 2)
        assert_array_equal(learner.module()(flowrl.Inputs(np.zeros((1, 1)))).extra, 0)
    assert set(seen.flat) == {-1, 1}
    assert abs(seen.mean()) < 0.15
    assert len(np.unique(seen, axis=0)) == 16
    assert not caplog.text


def test_masks_repeat_under_one_seed_and_go_on_after_a_resume():
    with learner_of(Dropping) as first, learner_of(Dropping) as second, learner_of(Dropping, seed=1) as other:
        assert_array_equal(seen := masks(first), masks(second))
        assert (seen != masks(other)).any()
        other.set_state(first.get_state())
        assert_array_equal(masks(other, 2), masks(first, 2))


def test_each_pass_of_a_loss_gets_a_mask_of_its_own():
    def loss(model, batch, context):
        first, second = (flowrl.unroll(model, batch, training=True) for _ in range(2))
        return first.value, {}, {"extra": first.extra == second.extra}

    with learner_of(Dropping, loss) as learner:
        assert 0.35 < masks(learner).mean() < 0.65


@pytest.mark.parametrize("network", [Dropping, pytest.param(nets.LinenDropping, marks=pytest.mark.slow)])
def test_on_policy_losses_turn_it_off_and_say_so_once(network, caplog):
    plan = make_plan("ppo", env=counters()[0], network=network, learning_rate=0.1)
    for result in plan | flowrl.Take(3):
        assert (result.metrics["kl"], result.metrics["clip_fraction"]) == pytest.approx((0, 0), abs=1e-7)
        assert not any("idle" in name for name in result.metrics)
    assert caplog.text.count("dropout is off") == 1
