"""What `NumpyProgram` takes and refuses. `test_inference.py` compares its actions with the traced function's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrl.policies.inference.numpy_program import NumpyProgram, UnsuitableError


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: jnp.sort(x),
        lambda w, x: jax.lax.reshape(x, (2, 3), dimensions=(1, 0)),
        lambda w, x: (x * 3).astype(jnp.int32),  # The two cut off what is out of range differently.
        lambda w, x: jax.lax.div(x.argmax(0), jnp.int32(2)),
        lambda w, x: jax.debug.print("{}", x) or x,
        lambda w, x: jnp.tile(x, (300, 1)) @ jnp.ones((3, 1000)),
        lambda w, x: functools.reduce(lambda y, _: jnp.tanh(y), range(100), x),
    ],
)
def test_what_is_unknown_unlike_or_large_is_refused(function):
    with pytest.raises(UnsuitableError):
        NumpyProgram(function, np.float32(1), np.ones((2, 3), np.float32))


def test_an_unknown_operation_that_no_output_needs_does_not_count():
    program = NumpyProgram(lambda w, x: (jnp.sort(x), jnp.exp(w) * x)[1], np.float32(0), np.float32([1, 2]))
    assert_allclose(program.run(program.bind(np.float32(np.log(3))), np.float32([2, 3e38])), [6, np.inf], rtol=1e-6)
