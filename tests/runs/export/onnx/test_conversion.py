"""Each rule, against JAX, on functions of one row that are exported as a policy's network is."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax

from flowrl.runs.export.onnx.conversion import convert
from flowrl.runs.export.onnx.graph import OPSET, Graph, UnconvertibleError
from flowrl.runs.export.onnx.stablehlo import read_program

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 4, 6)).astype(np.float32)
TABLE = RNG.normal(size=(7, 3)).astype(np.float32)
KERNEL = RNG.normal(size=(2, 3, 1, 4)).astype(np.float32)
LAYOUT = ("NHWC", "HWIO", "NHWC")


def in_onnx(function):
    (rows,) = jax.export.symbolic_shape("rows")
    exported = jax.export.export(jax.jit(jax.vmap(function)))(jax.ShapeDtypeStruct((rows, *X.shape[1:]), X.dtype))
    graph = Graph()
    results = convert(graph, read_program(exported), [graph.input(X.dtype, ("N", *X.shape[1:]), "x")])
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(graph.finish(results), opset_imports=opsets, ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString())


def whole(x):
    return (3 * x).astype(jnp.int32)


def activations(x):
    names = "relu relu6 elu selu celu gelu silu mish softplus soft_sign sigmoid log_sigmoid leaky_relu hard_swish glu"
    every = [vars(jax.nn)[name](x) for name in (*names.split(), "softmax", "log_softmax", "standardize")]
    return *every, jax.nn.gelu(x, approximate=False), jax.scipy.special.erf(x)


def arithmetic(x):
    rounded = [jnp.floor(x), jnp.ceil(x), jnp.round(x), lax.round(x), jnp.sign(x), x % 0.7, lax.clamp(-0.5, x, 0.5)]
    curved = [jnp.sin(x), jnp.cos(x), jnp.tan(x / 3), jnp.arctan2(x, x[::-1]), jnp.arctan(x), jnp.cbrt(x), jnp.sinh(x)]
    return *rounded, *curved, abs(x) ** x, x**3, jnp.isfinite(jnp.log(x)), jnp.isnan(jnp.sqrt(x)), jnp.expm1(x)


def integers(x):
    i, j = whole(x), whole(x[::-1])
    narrow = (i.astype(jnp.uint8) + 250, i.astype(jnp.int8) * 100, i.astype(jnp.uint32) * 3, i.astype(bool))
    return i // j, i % j, lax.div(i, j), i & j, i | j, i ^ j, ~i, i @ j.T, jnp.maximum(i, j), i.argmax(1), *narrow


def booleans(x):
    a, b = x > 0, x[::-1] <= 0.3
    return a & b, a | b, a ^ b, ~a, a == b, a != b, a.any(0), b.all(1), jnp.where(a, b, ~b), a.argmax(1), jnp.pad(a, 1)


def moving(x):
    padded = [jnp.pad(x, ((1, 0), (2, 3)), constant_values=x[0, 0] * 0 + 2), jnp.pad(x, 2, "wrap")]
    padded += [jnp.pad(x, 1, "reflect"), lax.pad(x, 7.0, [(-1, 2, 1), (1, -2, 2)])]
    stacked = [jnp.stack([x, -x], 1), jnp.tile(x, (2, 2)), jnp.repeat(x, 2, 1), jnp.concatenate([x, x[:0]])]
    return *padded, *stacked, x.T.reshape(3, 8), x[::-1, 1::2], jnp.roll(x, 2), jnp.tril(x), *jnp.split(x, 3, 1)


def repeated(x):
    """Where every operand only repeats a smaller one, the result must still be whole."""
    wide = jnp.broadcast_to(x[:, :1], (4, 6))
    return wide + 1, wide * wide, jnp.broadcast_to(wide, (2, 4, 6)) + x, jnp.where(x[0, 0] > 0, wide, 1), jnp.ones(3)


def reading(x):
    i = whole(x)
    looked_up = [jnp.asarray(TABLE)[i], jnp.take(TABLE, i[0], axis=0, fill_value=9), x[:, i[0, 0]], x[i[0], i[1]]]
    windows = [lax.dynamic_slice(x, (i[0, 0], i[0, 1]), (2, 3)), x[np.array([3, 0])], x[:, np.array([[1, 2], [5, 0]])]]
    return *looked_up, *windows, jnp.take_along_axis(x, abs(i) % 6, 1), jnp.diagonal(x), jax.nn.one_hot(i, 4)


def writing(x):
    i = whole(x)
    changed = [x.at[i[0, 0]].set(1.0), x.at[i[0], i[1]].add(x[0]), x.at[:, i[0]].max(0.5), x.at[1:3, 0].mul(2)]
    return *changed, lax.dynamic_update_slice(x, x[:2, :2], (i[0, 0], i[0, 1])), jnp.zeros(4, bool).at[i[0]].set(True)


def products(x):
    cube = x.reshape(2, 3, 4)
    return x @ x.T, x[:, :3] @ TABLE.T, TABLE @ x[:3], jnp.einsum("abc,dbc->bda", cube, cube), jnp.outer(x[0], x[1])


def convolutions(x):
    image = x.reshape(1, 4, 6, 1)
    grouped = lax.conv_general_dilated(jnp.tile(image, 2), KERNEL, (1, 1), "SAME", None, (2, 1), LAYOUT, 2)
    return (
        lax.conv_general_dilated(image, KERNEL, (2, 1), [(1, 0), (-1, 2)], dimension_numbers=LAYOUT),
        lax.conv_transpose(image, KERNEL, (2, 3), "SAME", dimension_numbers=LAYOUT),
        grouped,
        jnp.convolve(x[0], TABLE[0]),
    )


def reductions(x):
    windows = [
        lax.reduce_window(x, -jnp.inf, lax.max, (2, 3), (2, 2), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 2), [(1, 1), (0, 1)], (1, 2), (2, 1)),
    ]
    running = [jnp.cumsum(x, 1), lax.cummax(x, 0, reverse=True), jnp.cumprod(x, 1)]
    return *windows, *running, x.sum(), x.prod(0), x.max(1, initial=1), x.min(), x.argmin(0), x.var(1), x.argmax()


def ordering(x):
    return jnp.sort(x, 0), jnp.argsort(whole(x), 1), *lax.top_k(x, 2), jnp.median(x), jnp.sort(x, descending=True)


def loops(x):
    def turn(total, row):
        return lax.switch(
            total[1], [lambda: (total[0] + row, 1), lambda: (total[0] * row, 2), lambda: (row, 0)]
        ), total[0]

    (last, _), totals = lax.scan(turn, (x[0], 0), jnp.concatenate([x, x]))
    doubled = lax.while_loop(lambda value: value < 10, lambda value: 2 * value, abs(x[0, 0]) + 0.1)
    return last, totals, doubled, lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x)


def half_precision(x):
    short, long = (jnp.asarray(np.resize([1.5, -0.1, np.inf], size), jnp.bfloat16) for size in (6, 240))
    x = x.astype(jnp.bfloat16)
    return jnp.minimum(x, short), jnp.minimum(jnp.tile(x.ravel(), 10), long), x * 2, x.astype(jnp.float16)


SLOW = (activations, arithmetic, integers, booleans, moving, writing, ordering, loops, half_precision)


@pytest.mark.parametrize(
    "function",
    [
        repeated,
        reading,
        products,
        convolutions,
        reductions,
        *(pytest.param(one, marks=pytest.mark.slow) for one in SLOW),
    ],
)
def test_onnxruntime_computes_what_jax_does(function):
    session, expected = in_onnx(function), jax.jit(jax.vmap(function))(X)
    for rows in (len(X), 1):
        for at, (got, wanted) in enumerate(zip(session.run(None, {"x": X[:rows]}), expected, strict=True)):
            wanted = np.asarray(wanted)[:rows].astype(got.dtype)
            np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-6, strict=True, err_msg=f"result {at}")


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: jnp.fft.rfft(x).real, "the operations 'fft', 'real'"),
        (lambda x: lax.scan(lambda total, row: (total + lax.clz(row), 0), whole(x[0]), whole(x))[0], "leading_zeros"),
        (lambda x: jnp.lexsort((x[0], x[1])), "'sort' by several keys"),
        (lambda x: lax.reduce(x, 0.0, lambda a, b: a + b * b, (0,)), "'reduce' with a function of its own"),
    ],
)
def test_an_operation_that_cannot_be_converted_is_named(function, name):
    with pytest.raises(UnconvertibleError, match=name):
        in_onnx(function)
