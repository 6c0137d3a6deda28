"""The CPU's convolutions against XLA's own. Small whole numbers make both exact."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gymnasium.spaces import Box, Discrete
from jax.extend.core import Literal

import flowrl
from flowrl.policies.convolutions import folded, rewriting
from flowrl.policies.convolutions.pixels import as_bytes, scale_of_bytes
from flowrl.policies.convolutions.rewriting import with_fast_convolutions
from flowrl.policies.model import Model

USUAL = ("NHWC", "HWIO", "NHWC")


def numbers(*shape, dtype=jnp.float32):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def result_and_gradients(images, kernel, strides, padding, **options):
    options = {"dimension_numbers": USUAL, **options}
    result, backward = jax.vjp(lambda *x: jax.lax.conv_general_dilated(*x, strides, padding, **options), images, kernel)
    return result, *backward(numbers(*result.shape, dtype=result.dtype))


def assert_as_xla(function, *arguments):
    quickly = {"compiler_options": {"xla_backend_optimization_level": 0}}
    ours, theirs = (jax.jit(each, **quickly)(*arguments) for each in (with_fast_convolutions(function), function))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours, theirs)


def check(rows, size, strides, padding, channels, **options):
    images, kernel = numbers(rows, 13, 11, channels[0]), numbers(*size, *channels)
    assert_as_xla(lambda *x: result_and_gradients(*x, strides, padding, **options), images, kernel)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(folded, "CHUNK_VALUES", 2000)


@pytest.mark.parametrize(
    ("rows", "size", "strides", "padding", "channels"),
    [
        (8, (8, 8), (4, 4), "VALID", (4, 3)),
        (7, (3, 3), (1, 1), "SAME", (4, 5)),
        (1, (5, 2), (2, 3), "SAME", (1, 8)),
        (11, (3, 4), (2, 1), ((4, 0), (-1, 3)), (3, 2)),
    ],
)
def test_the_result_and_both_gradients_are_those_of_xla(rows, size, strides, padding, channels):
    check(rows, size, strides, padding, channels)


@pytest.mark.slow
@pytest.mark.parametrize("strides", [(1, 1), (2, 2), (4, 3), (1, 5)])
@pytest.mark.parametrize("padding", ["VALID", "SAME", ((2, 5), (0, 1)), ((-1, 2), (3, -2))])
def test_they_are_for_any_kernel_channels_and_rows(strides, padding):
    sizes, channels = [(1, 1), (3, 3), (4, 2), (8, 7)], [(1, 32), (6, 2)]
    for rows, (size, both) in zip(itertools.cycle((1, 7, 16)), itertools.product(sizes, channels)):
        check(rows, size, strides, padding, both)


@pytest.mark.parametrize(
    ("images", "kernel", "strides", "options"),
    [
        ((3, 9, 8, 4), (3, 3, 2, 6), (2, 2), {"feature_group_count": 2}),
        ((3, 9, 8, 2), (3, 2, 2, 3), (1, 1), {"rhs_dilation": (2, 3)}),
        ((3, 5, 4, 2), (3, 4, 2, 3), (1, 1), {"lhs_dilation": (2, 3)}),
        ((3, 2, 9, 8), (5, 2, 3, 3), (2, 1), {"dimension_numbers": ("NCHW", "OIHW", "CWNH")}),
        ((3, 9, 2), (3, 2, 4), (2,), {"dimension_numbers": ("NWC", "WIO", "NWC")}),
    ],
    ids=["groups", "dilated", "transposed", "other axes", "one axis"],
)
def test_so_are_those_of_other_kinds_of_convolution(images, kernel, strides, options):
    padding = [(1, 2)] * len(strides)
    assert_as_xla(lambda *x: result_and_gradients(*x, strides, padding, **options), numbers(*images), numbers(*kernel))


def as_observed(frames):
    return jnp.moveaxis(frames, 2, 4).astype(jnp.float32)


@pytest.mark.parametrize(
    ("encode", "scale"),
    [
        (lambda frames: (as_observed(frames) * (1 / 255))[1], 1 / 255),
        (lambda frames: as_observed(frames).reshape(-1, 8, 8, 2), 1),
        (lambda frames: (as_observed(frames) * 0.5 * 0.3)[0], None),
        (lambda frames: (as_observed(frames) * 0.5 - 1)[0], None),
        (lambda frames: (as_observed(frames) * -0.5)[0], None),
        (lambda frames: (as_observed(frames) * np.float32([0.5, 0.3]))[0], None),
        (lambda frames: as_observed(frames.astype(jnp.int8))[0], None),
        (lambda frames: as_observed(frames.astype(jnp.uint16) * 3)[0], None),
    ],
)
def test_images_are_convolved_as_bytes_only_if_they_are_scaled_bytes(encode, scale, monkeypatch):
    frames, kernel = np.arange(2560).astype(np.uint8).reshape(2, 10, 2, 8, 8), numbers(4, 4, 2, 3)
    found = []
    monkeypatch.setattr(rewriting, "as_bytes", lambda images, scale: found.append(scale) or as_bytes(images, scale))

    def function(frames, kernel):
        return result_and_gradients(encode(frames), kernel, (2, 2), "SAME")

    ours, theirs = jax.jit(with_fast_convolutions(function))(frames, kernel), jax.jit(function)(frames, kernel)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max()), ours, theirs)
    assert found == [pytest.approx(scale)] * 2  # For the result, and for the kernel's gradient.


def test_a_factor_that_is_an_array_literal_is_no_scale():
    traced = jax.make_jaxpr(lambda x, factor: x.astype(jnp.float32) * factor)(np.ones(3, np.uint8), numbers(3)).jaxpr
    convert, multiply = traced.eqns
    floats, factor = multiply.invars
    multiply = multiply.replace(invars=[floats, Literal(np.float32([0.5, 0.3, 0.1]), factor.aval)])
    assert scale_of_bytes(traced.outvars[0], {id(floats): convert, id(traced.outvars[0]): multiply}) is None


def test_images_may_be_made_of_nothing():
    def convolved(kernel):
        positions = jax.lax.broadcasted_iota(jnp.float32, (1, 6, 6, 1), 1)
        return result_and_gradients(positions, kernel, (2, 2), "VALID")

    assert_as_xla(convolved, numbers(2, 2, 1, 3))


@pytest.mark.parametrize("highest", [1, 3, 7, 100, 254, 255])
def test_every_byte_comes_back_from_its_float(highest):
    values = np.arange(256, dtype=np.uint8)
    scale = float(np.float32(1 / highest))
    np.testing.assert_array_equal(jax.jit(lambda x: as_bytes(x.astype(jnp.float32) * scale, scale)[0])(values), values)


def test_convolutions_in_loops_branches_and_calls_are_replaced_on_a_cpu_alone():
    def nested(images, kernel):
        step = jax.jit(jax.checkpoint(lambda x: result_and_gradients(x, kernel, (2, 2), "VALID")[2]))
        return jax.lax.map(lambda x: jax.lax.cond(x.sum() > 0, step, lambda x: -step(x), x), images)

    arguments = numbers(2, 3, 6, 6, 2), numbers(2, 2, 2, 3)
    assert_as_xla(nested, *arguments)
    traced = jax.jit(with_fast_convolutions(nested)).trace(*arguments)
    for platform, replaced in (("cpu", True), ("cuda", False)):
        program = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("dot_general" in program, "rhs_dilate = [2, 2]" in program) == (replaced, not replaced)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_a_learner_makes_the_updates_that_it_makes_with_xlas_own(dtype, monkeypatch):
    class Network(nnx.Module):
        def __init__(self, observation_space, action_space, rngs):
            self.convolution = nnx.Conv(2, 3, (3, 3), strides=2, rngs=rngs)

        def __call__(self, inputs):
            return flowrl.Outputs(q=self.convolution(inputs.obs).mean((1, 2)))

    def loss(model, batch, context):
        return (flowrl.unroll(model, batch).q ** 2).sum(-1), {}, {}

    def trained():
        policy = flowrl.Policy(flowrl.Spaces(Box(0, 4, (16, 16, 2), dtype), Discrete(3)), Network)
        with flowrl.Learner(policy, loss, optax.sgd(0.01), epochs=2, minibatches=2, num_devices=1) as learner:
            learner.train(flowrl.Batch(obs=(numbers(3, 4, 16, 16, 2) + 2).astype(dtype), reward=numbers(2, 4)))
            return learner.weights().params

    ours = trained()
    monkeypatch.setattr(Model, "with_fast_convolutions", lambda self, function: function)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), ours, trained())


def test_a_gradient_inside_shard_map_is_the_same():
    def total(kernel, images):
        return jax.lax.conv_general_dilated(images, kernel, (2, 2), "SAME", dimension_numbers=USUAL).sum()

    mesh = jax.make_mesh((1,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(jax.grad(total), mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P())
    assert_as_xla(sharded, numbers(3, 3, 2, 4), numbers(14, 6, 5, 2))
