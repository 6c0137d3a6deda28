"""Finds what a compiled env or its policy gave that cannot be trained on: quickly on the device, then in words."""

from __future__ import annotations

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from flowrl.envs.compiled.casts import Cast, Lost
from flowrl.envs.factory import Spaces
from flowrl.envs.infos.fields import HAS_INFO
from flowrl.envs.masks import MASK_KEY, STUCK_REMEDY, Choices
from flowrl.envs.notices import EnvContractError
from flowrl.envs.spaces import bounds, choice_sizes, leaf_spaces
from flowrl.errors import FlowrlError, NonFiniteError
from flowrl.policies.functions import Fields
from flowrl.trees import Tree, named_leaves


def is_sound(fields: Fields, lost: Lost, spaces: Spaces) -> jax.Array:
    """True only if there is no fault. A sum is much quicker than a test of each number, but may overflow."""
    found = [
        ~jnp.isfinite(values.reshape(len(values), -1).sum(axis=1, dtype=jnp.float32)) if kind == "finite" else wrong
        for kind, _, values, wrong in _faults(fields, lost, spaces)
    ]
    return ~jnp.array([wrong.any() for wrong in found]).any()


def first_fault(
    fields: Fields, lost: Lost, spaces: Spaces, label: str, worker: int, first_row: int
) -> FlowrlError | None:
    """The error for the earliest fault, which is the likely cause of the later ones."""
    found: list[tuple[int, int, str | Cast, str, int, np.generic]] = []
    for kind, path, values, wrong in _faults(fields, lost, spaces):
        if len(places := np.argwhere(np.asarray(wrong))):
            at = tuple(places[0])
            step = int(at[0]) + (isinstance(kind, Cast) or not path.startswith("obs"))
            found.append((step, len(found), kind, path, int(at[1]), np.asarray(values)[at]))
    if not found:
        return None
    step, _, kind, path, env, value = min(found)
    when = f"at step {first_row + step} of worker {worker}"
    if isinstance(kind, Cast):
        return EnvContractError(f"{label}: in env {env} {when}, {kind.problem(value)}")
    if kind == "stuck":
        return EnvContractError(f"{label}: the action_mask of env {env} allows no action {when}", STUCK_REMEDY)
    if kind == "range":
        return EnvContractError(f"{label}: env {env} returned {value} in {path!r} {when}, which is outside its space")
    culprit = f"for env {env}, the policy chose" if path.startswith("action") else f"env {env} returned"
    return NonFiniteError(f"{label}: {culprit} {value} in {path!r} {when}")


def _faults(fields: Fields, lost: Lost, spaces: Spaces) -> Iterator[tuple[str | Cast, str, Tree, Tree]]:
    """Each kind of fault, the path and the values that it is looked for in, and where it is, as [time, env, ...]."""
    obs, valid = fields["obs"], fields["valid"]
    # In the order of cause and effect: an observation may repeat the reward.
    for name in ("action", "reward", *fields.get(HAS_INFO, ()), "obs"):
        for path, leaf in named_leaves(fields[name], name):
            if jnp.issubdtype(leaf.dtype, jnp.floating):
                yield "finite", path, leaf, ~jnp.isfinite(leaf) & (_rows(valid, leaf) if name == "action" else True)
    for cast, values in lost.items():
        yield cast, cast.path, values, values != 0
    leaves = dict(named_leaves(obs, "obs"))
    read = jnp.concatenate([valid[:1], ~fields["terminated"]])  # Nothing is read from a terminal observation.
    for path, space in leaf_spaces(spaces.observation_space, "obs"):
        if choice_sizes(space) and not path.startswith(f"obs/{MASK_KEY}"):
            leaf, (low, high) = leaves[path], (limit.astype(np.int32) for limit in bounds(space))
            yield "range", path, leaf, ((leaf < low) | (leaf > high)) & _rows(read, leaf)
    if (choices := Choices(*spaces)).in_observation:
        allowed = jnp.concatenate([part[:-1] != 0 for part in jax.tree.leaves(obs[MASK_KEY])], axis=-1)
        for options in jnp.split(allowed, np.cumsum(choices.sizes)[:-1], axis=-1):
            yield "stuck", "obs", valid, valid & ~options.any(axis=-1)


def _rows(flags: Tree, leaf: Tree) -> Tree:
    return jnp.expand_dims(flags, range(2, leaf.ndim))
