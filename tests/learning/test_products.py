"""The faster way round for a linear layer's gradient."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrl.learning.updates.products import with_fast_products


@pytest.mark.parametrize(("rows", "outputs", "turned"), [(256, 2, True), (256, 16, False), (8, 2, False)])
def test_only_a_narrow_layers_gradient_over_many_rows_is_turned_and_its_value_stays(rows, outputs, turned):
    rng = np.random.default_rng(0)
    inputs, scores = (rng.normal(size=(rows, size)).astype(np.float32) for size in (8, outputs))
    gradient = with_fast_products(jax.grad(lambda weights: (jax.numpy.dot(inputs, weights) * scores).sum()))
    weights = np.zeros((8, outputs), np.float32)
    assert ("optimization_barrier" in str(jax.make_jaxpr(gradient)(weights))) == turned
    assert_allclose(jax.jit(gradient)(weights), inputs.T @ scores, atol=1e-4)
