"""Arrays that a network keeps beside its parameters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from gymnasium.spaces import Box, Discrete

import flowrl
from flowrl import ConfigError, Spaces
from flowrl.learning.fitting import check_params
from flowrl.policies.model import Model


class Table(nnx.Variable):
    pass


class Inner(nnx.Module):
    def __init__(self):
        self.table = jnp.array([3.0, 5.0])


class Unflattened(Inner, pytree=False):
    pass


def model_with(make, read):
    class Network(nnx.Module):
        def __init__(self, observation_space, action_space, rngs):
            self.kept = make()
            self.weight = nnx.Param(jnp.ones(()))

        def __call__(self, inputs):
            return flowrl.Outputs(q=inputs.obs + self.weight[...] * read(self.kept))

    return Model(Network, Spaces(Box(-1, 1, (2,)), Discrete(2)))


def table():
    return jnp.array([3.0, 5.0])


KEPT = {
    "array": (table, lambda kept: kept),
    "numpy": (lambda: np.array([3.0, 5.0]), lambda kept: kept),
    "nested": (lambda: {"parts": [(table(), "a name", 2)]}, lambda kept: kept["parts"][0][0]),
    "nnx.List": (lambda: nnx.List([table()]), lambda kept: kept[0]),
    "nnx.Dict": (lambda: nnx.Dict(a=table()), lambda kept: kept["a"]),
    "graph node": (Unflattened, lambda kept: kept.table),
    "submodule": (Inner, lambda kept: kept.table),
    "variable of a list": (lambda: Table([table(), jnp.zeros(2)]), lambda kept: sum(kept.get_value())),
}


@pytest.mark.parametrize("case", KEPT)
def test_a_constant_travels_with_the_weights_and_is_not_trained(case):
    model = model_with(*KEPT[case])
    params = model.initial_params(0)
    assert jax.jit(lambda params: model.blank_outputs(params, 1).q)(params).tolist() == [[3, 5]]
    assert model.trainable == ("weight",)
    assert any(path.startswith("kept") for path in params)


def test_weights_that_were_saved_without_a_plain_constant_still_fit():
    model, saved = model_with(*KEPT["array"]), {"weight": np.float32(2)}
    check_params(model, saved)
    assert jax.jit(lambda params: model.blank_outputs(params, 1).q)(saved).tolist() == [[6, 10]]


def closure():
    hidden = table()
    return lambda: hidden


@pytest.mark.parametrize("make", [closure, lambda: functools.partial(jnp.abs, table())])
def test_an_array_in_a_function_is_refused_by_name_only_if_it_is_used(make):
    with pytest.raises(ConfigError, match="jnp array inside 'kept'"):
        model_with(make, lambda kept: kept())
    model_with(make, lambda kept: 1)


def test_a_constant_beyond_32_bits_is_refused_by_name():
    with pytest.raises(ConfigError, match="'kept' has int64 values"):
        model_with(lambda: np.array([2**40, 1]), lambda kept: kept)
