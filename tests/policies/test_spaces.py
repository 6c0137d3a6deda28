"""Encoding any observation, and choosing, masking and decoding any action."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from flowrl import ActionHead, Outputs, SquashedGaussian
from flowrl.policies.encoding.actions import ActionDecoder
from flowrl.policies.encoding.observations import ObservationEncoder

MIXED = Dict(
    turn=Box(300, 500, (1,)),
    keys=Tuple([Discrete(3, start=-1), MultiBinary(1)]),
    gears=MultiDiscrete([2, 4], start=[10, 20]),
)


def test_a_squashed_gaussian_stays_finite_far_out():
    action, log_prob = SquashedGaussian(jnp.full((1, 1), 20.0), jnp.zeros(())).from_normal(jnp.zeros((1, 1)))
    assert_allclose([action[0, 0], log_prob[0]], [1, 37.695], atol=1e-3)
    wide = SquashedGaussian(jnp.zeros((50, 1)), jnp.full((), 100.0))
    action, log_prob = wide.from_normal(wide.noise(jax.random.key(0)))
    assert np.all(np.abs(action) <= 1)
    assert np.isfinite([log_prob, wide.log_prob(action)]).all()


def test_a_squashed_gaussians_density_adds_up_to_one():
    actions = jnp.linspace(-1, 1, 2001)[1:-1, None]
    density = jnp.exp(SquashedGaussian(jnp.full((1, 1), 0.3), jnp.full((), -0.5)).log_prob(actions))
    assert density.sum() / 1000 == pytest.approx(1, abs=1e-3)


def test_observations_are_encoded_by_key_and_from_each_spaces_start():
    obs = {"turn": np.array([[400.0]]), "keys": (np.array([-1]), np.array([[1]])), "gears": np.array([[11, 22]])}
    scales = {"obs/turn_mean": 390.0, "obs/turn_scale": 0.5}
    for space in (MIXED, Dict(list(MIXED.spaces.items())[::-1])):
        encoder = ObservationEncoder(space)
        joined = jnp.concatenate(jax.tree.leaves(encoder.encode(obs, scales)), axis=-1)
        assert_array_equal(joined, [[0, 1, 0, 0, 1, 0, 1, 0, 0, 1, 5]])
        assert encoder.normalizable == {"obs/turn": (1,)}


@pytest.mark.parametrize(
    ("shape", "lit", "encoded", "found"),
    [
        ((4, 20, 30), (3, 5, 7), (20, 30, 4), (5, 7, 3)),
        ((20, 30, 3), (5, 7, 2), (20, 30, 3), (5, 7, 2)),
        ((20, 30), (5, 7), (20, 30, 1), (5, 7, 0)),
        ((2, 20, 30, 3), (1, 5, 7, 2), (20, 30, 6), (5, 7, 5)),
        ((2, 3, 20, 30), (1, 2, 5, 7), (20, 30, 6), (5, 7, 5)),
        ((48, 19, 19), (40, 5, 7), (19, 19, 48), (5, 7, 40)),
        ((19, 19, 48), (5, 7, 40), (19, 19, 48), (5, 7, 40)),
    ],
)
def test_an_image_gets_its_channels_last_and_a_range_of_one(shape, lit, encoded, found):
    encoder, image = ObservationEncoder(Box(0, 255, shape, np.uint8)), np.zeros(shape, np.uint8)
    image[lit] = 255
    [result] = encoder.encode(image[None])
    assert (result.shape, encoder.normalizable) == (encoded, {})
    assert_allclose([result[found], result.sum()], 1, rtol=1e-6)


@pytest.mark.parametrize("space", [MultiBinary((17, 19, 19)), Box(0, np.inf, (17, 19, 19), np.int32)])
def test_planes_of_bits_or_of_unbounded_counts_are_images_that_keep_their_values(space):
    planes = np.zeros(space.shape, space.dtype)
    planes[16, 5, 7] = 1
    [result] = ObservationEncoder(space).encode(planes[None])
    assert (result.shape, result[5, 7, 16], result.sum()) == ((19, 19, 17), 1, 1)


@pytest.mark.parametrize(
    ("side", "cnn", "parameters"), [(84, "auto", 1_684_128), (84, "impala", 1_089_232), (16, "auto", 130_768)]
)
def test_the_cnn_is_chosen_from_the_space_and_has_its_papers_size(side, cnn, parameters):
    spaces = flowrl.Spaces(Box(0, 255, (4, side, side), np.uint8), Discrete(2))
    shapes = flowrl.Policy(spaces, lambda *made: flowrl.QNetwork(*made, cnn=cnn)).model.shapes
    assert sum(shape.size for path, shape in shapes.items() if path.startswith("torso")) == parameters


def test_a_flat_action_has_its_choices_first_and_each_part_gets_its_own_start_range_and_dtype():
    decoded = ActionDecoder(MIXED).decode(np.array([[1, 3, 0, 1, 0.5]], np.float32))
    action = jax.tree.map(lambda leaf: leaf[0], decoded)
    assert action in MIXED
    assert jax.tree.map(np.ndarray.tolist, decoded) == {"gears": [[11, 23]], "keys": ([-1], [[1]]), "turn": [[450]]}


def test_the_parts_of_an_action_are_independent_and_can_each_be_masked():
    head = ActionHead(MIXED)
    even = head(jnp.zeros((2000, head.size)))
    gaussian = -0.5 * math.log(2 * math.pi)
    assert_allclose(even.log_prob(jnp.zeros((2000, 5))), -math.log(2 * 4 * 3 * 2) + gaussian, rtol=1e-6)
    masked = even.masked(np.tile(np.array([0, 1, 1, 0, 0, 1, 1, 1, 1, 1, 0], bool), (2000, 1)))
    drawn = np.asarray(masked.sample(jax.random.key(0)))
    assert [set(column) for column in drawn.T[:4]] == [{1}, {0, 3}, {0, 1, 2}, {0}]
    assert_allclose(masked.entropy(), math.log(2 * 3) - gaussian + 0.5, rtol=1e-6)
    assert_allclose(masked.kl(even), math.log(48 / 6), rtol=1e-6)


def explored(exploration, outputs, env_steps):
    levels = exploration.levels(env_steps=env_steps, worker=0, num_workers=1, num_envs=4000)
    return np.asarray(exploration.explore(outputs, exploration.noise(outputs, jax.random.key(0)), levels)[0])


@pytest.mark.parametrize(
    "exploration", [flowrl.GaussianNoise(std=0.1, random_env_steps=100), flowrl.RandomAtFirst(env_steps=100)]
)
def test_actions_are_uniform_during_the_warm_up_and_near_the_policys_after_it(exploration):
    outputs = Outputs(SquashedGaussian(jnp.zeros((4000, 1)), jnp.log(0.1)))
    assert_allclose(np.quantile(explored(exploration, outputs, 99), [0, 0.25, 0.75, 1]), [-1, -0.5, 0.5, 1], atol=0.05)
    assert explored(exploration, outputs, 100).std() == pytest.approx(0.1, abs=0.01)
