"""Converts a policy, and compares the model with it under onnxruntime before anyone gets the model.

The comparison plays `STEPS` steps of random observations, masks and rewards, for a batch of `ROWS` rows and for a batch
of one. The model must stay within `FULL_PRECISION` of the policy, or within `HALF_PRECISION` if the network computes in
16-bit floats.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime

from flowrl.envs.masks import MASK_KEY
from flowrl.envs.spaces import (
    LeafSpace,
    bounds,
    choice_sizes,
    has_bounds,
    leaf_arrays,
    leaf_spaces,
    map_space,
    mask_size,
)
from flowrl.errors import ConfigError, FlowrlError
from flowrl.runs.export.exported import ExportedPolicy
from flowrl.runs.export.onnx.graph import UnconvertibleError
from flowrl.runs.export.onnx.model import build_model
from flowrl.runs.export.policy_file import PolicyFile
from flowrl.trees import Array, Tree

_Step: TypeAlias = tuple[dict[str, Array], list[Array]]

ROWS, STEPS = 64, 4
MAX_BYTES = 2**31 - 2**24
"""An ONNX file holds less than 2 GiB."""


class Tolerance(NamedTuple):
    """How far rounding alone can take a model from its policy.

    Attributes:
        error: In an entry of a Box, as a share of its range.
        rows: How many of the `ROWS` may take another discrete action, as they do where two scores all but tie.
    """

    error: float
    rows: int


FULL_PRECISION, HALF_PRECISION = Tolerance(1e-4, 1), Tolerance(5e-2, 12)
STEEP_FACTOR = 10
"""A steep policy may be off by this many times what its observations' last bit does, up to as many tolerances."""


class Converted(NamedTuple):
    """An ONNX model that has passed the comparison with its policy.

    Attributes:
        content: The model, serialized.
        inputs: Each input, as `name: dtype[shape]`.
        outputs: Each output, in the same form.
        error: The largest difference that the check saw in an entry of a Box, as a share of its range.
    """

    content: bytes
    inputs: list[str]
    outputs: list[str]
    error: float


def to_onnx(file: PolicyFile) -> Converted:
    """The policy's greedy actions as an ONNX model.

    Raises:
        ConfigError: If the policy does something that cannot be converted.
        FlowrlError: If the model does not act as the policy does.
    """
    problem = f"the policy {file.name!r} cannot be written as ONNX"
    instead = "an OUT that ends in .flowrl holds any policy, for flowrl.load_policy"
    if (size := sum(array.nbytes for array in file.params.values())) > MAX_BYTES:
        raise ConfigError(f"{problem}: its weights take {size / 2**30:.1f} GiB, and the format holds 2; {instead}")
    policy = ExportedPolicy(file)
    expected = list(_play(policy, file))  # It comes first, because a program that JAX refuses is then compiled anew.
    try:
        model = build_model(file, policy.program)
    except UnconvertibleError as error:
        raise ConfigError(f"{problem}: its network uses {error}, which flowrl cannot convert; {instead}") from None
    content, options = model.SerializeToString(), onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    try:
        onnx.checker.check_model(content)
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        got = [list(_replay(session, [feed for feed, _ in expected], rows)) for rows in (ROWS, 1)]
    except Exception as error:  # onnxruntime's errors have no common class.
        raise FlowrlError(f"{problem}: onnxruntime cannot run the model ({error}); {instead}") from None
    is_half = any(f"{name}>" in policy.program.mlir_module() for name in ("xf16", "xbf16"))
    tolerance = HALF_PRECISION if is_half else FULL_PRECISION
    differences = [_compare(file, [actions for _, actions in expected], one) for one in got]
    largest, rows = (max(one) for one in zip(*differences, strict=True))
    if rows > tolerance.rows:
        raise FlowrlError(
            f"{problem}: the model chose other actions than the policy in {rows} of {ROWS} rows; {instead}"
        )
    if largest > tolerance.error and (
        is_half or largest > STEEP_FACTOR * min(tolerance.error, _effect_of_last_bit(policy, file, expected))
    ):
        raise FlowrlError(f"{problem}: the model's actions are off by {largest:.2g} of their range; {instead}")
    return Converted(content, [*map(_signature, model.graph.input)], [*map(_signature, model.graph.output)], largest)


def _effect_of_last_bit(policy: ExportedPolicy, file: PolicyFile, played: list[_Step]) -> float:
    """How far the policy's own actions move when its observations are rounded another way."""
    policy.reset()
    nudged = [actions for _, actions in _play(policy, file, nudged=True)]
    return _compare(file, [actions for _, actions in played], nudged)[0]


def _play(policy: ExportedPolicy, file: PolicyFile, *, nudged: bool = False) -> Iterator[_Step]:
    """The model's inputs but the state, and the policy's actions, for a few steps of random observations."""
    rng, space, size = np.random.default_rng(0), file.observation_space, mask_size(file.action_space)
    paths = [path for path, _ in leaf_spaces(space, "obs")]
    for _ in range(STEPS):
        names = iter(paths)
        obs = map_space(lambda leaf, names=names: _observations(rng, leaf, next(names), file), space)
        if nudged:
            obs = map_space(_nudged, space, obs)
        feed = dict(zip(paths, leaf_arrays(space, obs), strict=True))
        # Every choice has to keep an option, under a mask in the observations too.
        own = [feed[path] for path in paths if f"{path}/".startswith(f"obs/{MASK_KEY}/")]
        allowed = _masks(rng, file) if size else None
        for part, start in zip(own, np.cumsum([0, *(part.shape[1] for part in own)]), strict=False):
            assert allowed is not None
            part[...] = allowed[:, start : start + part.shape[1]]
        if file.needs_mask and allowed is not None:
            feed["mask"] = allowed
        if file.observe_previous:
            feed["reward"] = rng.normal(size=ROWS).astype(np.float32)
        yield feed, leaf_arrays(file.action_space, policy.act(obs, mask=feed.get("mask"), reward=feed.get("reward")))


def _nudged(leaf: LeafSpace, values: Array) -> Array:
    is_float = values.dtype.kind == "f"
    return np.nextafter(values.astype(np.float32), np.float32(np.inf)).astype(leaf.dtype) if is_float else values


def _observations(rng: np.random.Generator, leaf: LeafSpace, path: str, file: PolicyFile) -> Array:
    """Like those of training where a normalizer says what they were, or else from all over the space."""
    shape, (low, high) = (ROWS, *(leaf.shape or ())), bounds(leaf)
    if np.dtype(leaf.dtype).kind != "f":
        first = np.clip(0, low, high) if isinstance(leaf, gym.spaces.Box) else low
        steps = np.minimum(np.asarray(high, np.float64) - first, 255).astype(np.int64)
        return np.asarray(first + rng.integers(0, steps + 1, shape), leaf.dtype)
    bounded = has_bounds(low, high) & (high.astype(np.float64) - low < 1e4)
    inside = rng.uniform(np.where(bounded, low, 0), np.where(bounded, high, 0), shape)
    values = np.where(bounded, inside, rng.normal(size=shape))
    if np.any(file.scales.get(f"{path}_mean", 0)):
        values = file.scales[f"{path}_mean"] + rng.normal(size=shape) / file.scales[f"{path}_scale"]
    return np.asarray(np.clip(values, low, high), leaf.dtype)


def _masks(rng: np.random.Generator, file: PolicyFile) -> Array:
    draws = [rng.random((ROWS, size)) for size in choice_sizes(file.action_space)]
    return np.concatenate([draw >= np.minimum(draw.max(axis=1, keepdims=True), 0.5) for draw in draws], axis=1)


def _replay(session: onnxruntime.InferenceSession, feeds: list[dict[str, Array]], rows: int) -> Iterator[list[Array]]:
    state = {
        one.name: np.zeros((rows, one.shape[1]), np.float32) for one in session.get_inputs() if one.name == "state"
    }
    for feed in feeds:
        outputs = session.run(None, {name: array[:rows] for name, array in feed.items()} | state)
        state = {"state": outputs.pop()} if state else {}
        yield outputs


def _compare(file: PolicyFile, expected: list[Tree], got: list[Tree]) -> tuple[float, int]:
    """The largest error in a Box, and how many rows took another discrete action. Those rows' Boxes do not count."""
    rows = len(got[0][0])
    errors, differ = np.zeros(rows), np.zeros(rows, bool)
    for at, (_, leaf) in enumerate(leaf_spaces(file.action_space)):
        wanted, given = (np.stack([step[at][:rows] for step in steps], axis=1) for steps in (expected, got))
        if not isinstance(leaf, gym.spaces.Box):
            differ |= (wanted != given).reshape(rows, -1).any(axis=1)
            continue
        low, high = (bound.astype(np.float64) for bound in bounds(leaf))
        width = np.where(
            has_bounds(low, high) & (high > low), high - low, max(1.0, np.nanmax(np.abs(wanted), initial=0))
        )
        gap = np.abs(wanted.astype(np.float64) - given) - (wanted.dtype.kind != "f")  # An integer may round either way.
        shares = np.where(np.isnan(wanted), 0, np.nan_to_num(gap / width, nan=np.inf))
        errors = np.maximum(errors, shares.reshape(rows, -1).max(axis=1, initial=0))
    return float(errors[~differ].max(initial=0)), int(differ.sum())


def _signature(info: onnx.ValueInfoProto) -> str:
    kind = info.type.tensor_type
    shape = ", ".join(size.dim_param or str(size.dim_value) for size in kind.shape.dim)
    return f"{info.name}: {onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)}[{shape}]"
