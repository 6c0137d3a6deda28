import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose

import flowrl
from flowrl import ApexEpsilons, Categorical, ConfigError, EpsilonGreedy, Gaussian, Inputs, Outputs, Policy, Spaces
from flowrl.policies.encoding.actions import ActionDecoder
from flowrl.policies.encoding.observations import ObservationEncoder
from flowrl.policies.moments import Moments

SPACES = Spaces(Box(-1, 1, (2,)), Discrete(3))


def test_a_gaussian_by_hand():
    narrow, wide = Gaussian(np.zeros((1, 2)), np.zeros(2)), Gaussian(np.ones((1, 2)), np.log([2.0, 2]))
    assert_allclose(narrow.log_prob(np.array([[3.0, 0]])), [-5.418939 - 0.918939], rtol=1e-6)
    assert_allclose(narrow.entropy(), [2 * 1.418939], rtol=1e-6)
    assert_allclose(narrow.kl(wide), [2 * (math.log(2) + 2 / 8 - 0.5)], rtol=1e-6)
    assert_allclose(wide.from_noise(np.array([[1.0, -1]])), [[3, -1]], rtol=1e-6)


def test_a_categorical_draws_by_its_probabilities():
    chances = np.array([0.1, 0.2, 0.7])
    draws = jax.jit(lambda: Categorical(jnp.tile(np.log(chances) + 5, (20_000, 1))).sample(jax.random.key(0)))()
    assert_allclose(np.bincount(draws) / 20_000, chances, atol=0.015)


def test_a_distribution_may_hold_settings_and_functions_beside_its_arrays():
    class Squeezed(flowrl.Distribution):
        def __init__(self, mean):
            self.mean, self.squeeze, self.power = mean, jnp.tanh, 2

        def mode(self):
            return self.squeeze(self.mean) ** self.power

    assert_allclose(jax.jit(Squeezed)(np.ones(1)).mode(), [math.tanh(1) ** 2], rtol=1e-6)


@pytest.mark.parametrize(
    ("space", "action", "expected"),
    [
        (Box(-1, 1, (1,)), [3], [1]),
        (Box(300, 500, (2,), np.float64), [0, -0.5], [400, 350]),
        (Box(0, 4, (2, 2), np.float32), [-9, 0, 0.5, 9], [[0, 2], [3, 4]]),
        (Box(0, 255, (2,), np.uint8), [-3, 0.1], [0, 140]),
        (Box(0, np.inf, (2,)), [-2, 7], [0, 7]),
        (Box(0, 2, ()), [0.5], 1.5),
        (Discrete(3, start=-1), 0, -1),
    ],
)
def test_actions_reach_the_env_scaled_clipped_and_in_its_dtype_and_shape(space, action, expected):
    decoded = ActionDecoder(space).decode(np.array([action], np.float32 if isinstance(space, Box) else np.int32))
    assert (decoded.tolist(), decoded.dtype, decoded.shape[1:]) == ([expected], space.dtype, space.shape)


def test_discrete_observations_are_one_hot_from_the_spaces_start():
    assert ObservationEncoder(Discrete(3, start=-1)).encode(np.array([-1, 1])).tolist() == [[1, 0, 0], [0, 0, 1]]


def test_epsilon_falls_in_a_line_and_then_stays():
    schedule = EpsilonGreedy(start=1, end=0.2, decay_env_steps=1000)
    levels = [schedule.levels(env_steps=steps, worker=0, num_workers=1, num_envs=1)[0] for steps in (0, 500, 5000)]
    assert_allclose(levels, [1, 0.6, 0.2])


def test_each_env_explores_at_its_own_epsilon():
    outputs, epsilon = Outputs(q=np.tile([0.0, 1, 0, 0], (30_000, 1))), EpsilonGreedy()
    levels = np.repeat([0, 0.4, 1], 10_000)
    actions = jax.jit(lambda: epsilon.explore(outputs, epsilon.noise(outputs, jax.random.key(0)), levels)[0])()
    shares = [np.bincount(part, minlength=4) / 10_000 for part in np.split(np.asarray(actions), 3)]
    assert_allclose(shares, [[0, 1, 0, 0], [0.1, 0.7, 0.1, 0.1], [0.25] * 4], atol=0.02)


def test_a_lone_apex_env_takes_the_largest_epsilon():
    assert_allclose(ApexEpsilons(base=0.4).levels(env_steps=0, worker=0, num_workers=1, num_envs=1), [0.4])


def test_merged_moments_equal_those_of_all_the_values_even_far_from_zero():
    values = 1e6 + np.random.default_rng(0).normal(size=(100, 3))
    merged = Moments.empty((3,))
    for part in np.split(values, [0, 1, 40, 40]):
        merged = merged.merge(Moments.of(part))
    assert merged.samples == 100
    assert_allclose([merged.mean, merged.variance], [values.mean(axis=0), values.var(axis=0)], rtol=1e-8)


@pytest.mark.parametrize(("dueling", "head", "q"), [(True, [10, 1, 2, 6], [8, 9, 13]), (False, [1, 2, 6], [1, 2, 6])])
def test_a_dueling_head_adds_centred_advantages_to_the_value(dueling, head, q):
    model = Policy(SPACES, lambda *args: flowrl.QNetwork(*args, hidden_sizes=(), dueling=dueling)).model
    params = {"mlp/layers/0/kernel": np.zeros((2, len(head)), np.float32), "mlp/layers/0/bias": np.float32(head)}
    assert_allclose(model.module(params)(Inputs(np.zeros((1, 2)))).q, [q], rtol=1e-6)


def returning(function):
    class Fixed(nnx.Module):
        def __init__(self, *spaces_and_rngs):
            pass

        def __call__(self, inputs):
            return function(jnp.zeros((len(inputs.obs), 3)))

    return Fixed


class Forgetful(returning(lambda x: Outputs(Categorical(x)))):
    def initial_state(self):
        return jnp.zeros(1)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda *_: object(), "must be a flax.nnx.Module"),
        (returning(lambda x: x), r"must return flowrl.Outputs"),
        (returning(lambda x: Outputs(q=x)), r"Outputs\(distribution=...\)"),
        (returning(lambda x: Outputs(Categorical(x[:, :2]))), "scores 2 actions"),
        (returning(lambda x: Outputs(Gaussian(x, x))), r"shape \(3,\)"),
        (returning(lambda x: Outputs(Categorical(x), value=x[:, :1])), r"value must have the shape \[N\]"),
        (returning(lambda x: Outputs(Categorical(x), state=x)), "initial_state"),
        (Forgetful, r"Outputs\(state=...\)"),
    ],
)
def test_a_network_that_breaks_the_contract_is_refused_before_anything_starts(network, message):
    with pytest.raises(ConfigError, match=message):
        Policy(SPACES, network).check_acting()
