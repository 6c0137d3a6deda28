"""These fail when JAX moves or renames what flowrl uses beyond its stable interface."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flowrl.policies import backend, jax_compat

ONES = np.ones(2, np.float32)


def test_a_second_cpu_client_computes():
    device = jax_compat.new_cpu_device()
    assert device not in jax.devices()
    assert backend.to_device(ONES, device).devices() == {device}


def test_a_trace_is_made_of_the_named_classes():
    traced = jax.make_jaxpr(lambda x: x * 2)(ONES)
    (equation,) = traced.jaxpr.eqns
    assert jax_compat.is_trace(traced)
    assert jax_compat.trace_of(traced.jaxpr).jaxpr.eqns == [equation]
    assert [jax_compat.is_literal(atom) for atom in equation.invars] == [False, True]
    assert jax_compat.shape_of(equation.outvars[0]).shape == (2,)


def with_own_gradient(x):
    sine = jax.custom_vjp(lambda y: jnp.sin(y))
    sine.defvjp(lambda y: (jnp.sin(y), None), lambda _, cotangent: (cotangent,))
    return sine(x)


@pytest.mark.parametrize("function", [jax.jit(lambda x: x + 1), jax.nn.relu, with_own_gradient])
def test_a_call_holds_its_function_under_the_listed_parameter(function):
    (equation,) = jax.make_jaxpr(function)(ONES).jaxpr.eqns
    assert jax_compat.is_trace(equation.params[jax_compat.CALLS[equation.primitive.name]])


def test_a_trace_shows_what_is_read_and_what_convolves():
    assert jax_compat.read_inputs(lambda x, y: -y, ONES, ONES) == [False, True]
    assert jax_compat.convolves(jnp.convolve, ONES, ONES)
    assert not jax_compat.convolves(jnp.dot, ONES, ONES)


def test_an_array_from_an_earlier_trace_is_found():
    kept = []
    jax.eval_shape(kept.append, ONES)
    assert isinstance(kept[0], jax_compat.Tracer)
    assert jax_compat.uses_leaked_tracer(lambda x: x + kept[0], ONES)
    assert not jax_compat.uses_leaked_tracer(lambda x: x + ONES, ONES)
