import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrl import Batch, gae, vtrace


def column(reward, **flags):
    fields = {name: np.array(values)[:, None] for name, values in {"reward": reward, **flags}.items()}
    return Batch(obs=np.zeros((len(reward) + 1, 1)), **fields)


def on_policy_vtrace(batch, values, **options):
    return vtrace(batch, values, np.zeros(batch.valid.shape), **options)


@pytest.mark.parametrize("estimate", [gae, on_policy_vtrace])
@pytest.mark.parametrize(("terminated", "target"), [(False, 5.5), (True, 1.0)])
def test_a_time_limit_bootstraps_from_the_final_observation_unless_it_also_terminated(estimate, terminated, target):
    batch = column([1.0, 0, 50], truncated=[1, 0, 0], terminated=[terminated, 0, 0], valid=[1, 0, 1])
    targets, advantages = estimate(batch, np.array([[2.0], [5], [100], [100]]), gamma=0.9, gae_lambda=0.95)
    assert_allclose([targets[0, 0], advantages[0, 0], advantages[1, 0]], [target, target - 2, 0], atol=1e-6)


def test_gae_by_hand():
    # The TD errors are 1 + 1 - 1, 2 + 2 - 2 and 3 + 4 - 4; each is carried back by a quarter.
    targets, advantages = gae(column([1.0, 2, 3]), np.array([[1.0], [2], [4], [8]]), gamma=0.5, gae_lambda=0.5)
    assert_allclose(advantages[:, 0], [1.6875, 2.75, 3])
    assert_allclose(targets[:, 0], [2.6875, 4.75, 7])


def test_vtrace_by_hand():
    # The same TD errors, with the ratios 2, 1/2 and 1/4 cut off at 1.
    log_ratios = np.log([[2], [0.5], [0.25]])
    targets, advantages = vtrace(column([1.0, 2, 3]), np.array([[1.0], [2], [4], [8]]), log_ratios, gamma=0.5)
    assert_allclose(targets[:, 0], [2.59375, 3.1875, 4.75], rtol=1e-6)
    assert_allclose(advantages[:, 0], [1.59375, 1.1875, 0.75], rtol=1e-6)


def test_vtrace_equals_the_papers_sum_on_ragged_episodes():
    rng, shape = np.random.default_rng(0), (12, 16)
    terminated, truncated, valid = rng.random(shape) < 0.15, rng.random(shape) < 0.15, rng.random(shape) < 0.8
    reward, values, ratios = rng.normal(size=shape), rng.normal(size=(13, 16)), np.exp(rng.normal(size=shape))
    batch = Batch(obs=values, reward=reward, terminated=terminated, truncated=truncated, valid=valid)
    expected = values[:-1].copy()
    for start, b in np.ndindex(shape):
        weight = 1.0
        for t in range(start, 12):
            if not valid[t, b]:
                break
            error = reward[t, b] + 0.9 * (not terminated[t, b]) * values[t + 1, b] - values[t, b]
            expected[start, b] += weight * min(ratios[t, b], 1.5) * error
            weight *= 0.9 * 0.8 * min(ratios[t, b], 0.7) * (not (terminated[t, b] or truncated[t, b]))
    options = {"gamma": 0.9, "gae_lambda": 0.8, "max_rho": 1.5, "max_c": 0.7}
    targets, _ = jax.jit(lambda values: vtrace(batch, values, np.log(ratios), **options))(values)
    assert_allclose(targets, expected, atol=1e-5)


@pytest.mark.parametrize(("values", "message"), [(np.zeros((1, 1)), r"shape \(2, 1\)"), (None, r"Outputs\(value=")])
def test_values_that_are_missing_or_lack_the_last_row_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        gae(column([1.0]), values, gamma=0.9, gae_lambda=1)
