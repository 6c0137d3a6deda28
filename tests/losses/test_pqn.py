"""Q(lambda)'s targets and PQN's loss, worked out by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrl import Batch, Outputs, PQNLoss, QLambda
from tests.losses.test_losses import evaluate, one_step
from tests.plans.toys import Readout

Q_IS_OBS = Readout(lambda obs: Outputs(q=obs))


def targets(q, **fields):
    batch = Batch(obs=np.float32(q)[:, None], **{name: np.array(rows)[:, None] for name, rows in fields.items()})
    return evaluate(QLambda(gamma=0.5, q_lambda=0.5), Q_IS_OBS, batch)["value_target"][:, 0]


def test_q_lambda_bootstraps_from_the_greatest_value_at_a_cut():
    assert_allclose(targets([[3, 10]] * 4, reward=[1.0] * 3, action=[0] * 3), [4.75, 5, 6])


@pytest.mark.parametrize(("flag", "wanted"), [("truncated", [4.75, 5, 6]), ("terminated", [4.4375, 3.75, 1])])
def test_q_lambda_takes_nothing_from_the_next_episode(flag, wanted):
    fields = {"reward": [1.0, 1, 1, 0, 50], "valid": [True, True, True, False, True], flag: np.arange(5) == 2}
    assert_allclose(targets([[3, 10]] * 4 + [[99, 99]] * 2, **fields)[:3], wanted)


@pytest.mark.parametrize(("mask", "wanted"), [([False, True, True], 1), ([False] * 3, 0)])
def test_q_lambda_ignores_masked_actions(mask, wanted):
    assert_allclose(targets([[100, 1, 2]] * 2, reward=[0.0], action_mask=[[True] * 3, mask]), [wanted])


def test_pqn_regresses_the_value_of_the_action_taken():
    batch = one_step([[1.0, 7.0]] * 2, [0.0] * 2, action=[0, 1], value_target=[4.0, 6.0])
    assert_allclose(evaluate(PQNLoss(), Q_IS_OBS, batch)[0], [[4.5, 0.5]])
