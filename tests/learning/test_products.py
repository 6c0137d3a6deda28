"""The faster forms of a linear layer's products. Small whole numbers make every form exact."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from flowrl.learning.updates.products import with_fast_products


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "form"),
    [
        (256, 8, 2, "optimization_barrier"),
        (8, 8, 16, "optimization_barrier"),
        (256, 200, 6, "optimization_barrier"),
        (8, 200, 6, "plain"),
        (256, 8, 200, "plain"),
        (3, 4, 2, "written out"),
    ],
)
@jax.numpy_rank_promotion("raise")
def test_each_form_gives_the_layers_result_and_gradients(rows, inputs, outputs, form):
    rng = np.random.default_rng(0)
    shapes = (rows, inputs), (inputs, outputs), (rows, outputs)
    x, weights, scores = (rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes)

    @with_fast_products
    def layer(x, weights):
        result, backward = jax.vjp(jax.numpy.dot, x, weights)
        return result, *backward(scores)

    for found, right in zip(jax.jit(layer)(x, weights), (x @ weights, scores @ weights.T, x.T @ scores), strict=True):
        assert_array_equal(found, right, strict=True)
    program = jax.jit(layer).lower(x, weights).as_text()
    assert ("optimization_barrier" in program) == (form != "plain")
    assert program.count("dot_general") == {"written out": 1}.get(form, 2 if outputs == 2 else 3)


def test_products_of_other_kinds_stay_as_they_are():
    stacks, whole = np.ones((2, 3, 3), np.float32), np.ones((3, 3), np.int32)
    for operand in (stacks, whole, stacks[0, 0]):
        product = jax.jit(with_fast_products(jax.numpy.matmul))
        assert "dot_general" in product.lower(operand, operand).as_text()
        assert_array_equal(product(operand, operand), operand @ operand, strict=True)
