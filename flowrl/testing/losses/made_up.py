"""A made-up batch for any policy, and variants of it that differ only in their filler."""

from __future__ import annotations

import contextlib

import gymnasium as gym
import jax
import numpy as np

from flowrl.batch import Batch
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.spaces import Space, bounds, map_space
from flowrl.policies.encoding.actions import ActionDecoder
from flowrl.policies.network import Module, unroll
from flowrl.policies.policy import Policy
from flowrl.policies.weights import Params, Weights
from flowrl.trees import Array, Tree, map_leaves

LAYOUT = ("valid", "stepped", "steps", "is_first", "terminated", "truncated")
"""The fields that say what is filler, and so mean something there too."""


def made_up_batch(policy: Policy, params: Params, length: int, columns: int) -> Batch:
    """Random rows, with the fields of a fragment and of samples from replay and datasets, but for `log_prob`.

    Of every four columns, one runs on, one terminates, one is truncated, and one is padded. The last is all filler.
    """
    rng, shape, model = np.random.default_rng(0), (length, columns), policy.model
    row, kind, middle = np.arange(length + 1)[:, None], np.arange(columns) % 4, (length - 1) // 2
    terminated, truncated = ((row == middle) & (kind == one) for one in (1, 2))
    ends = (kind == 1) | (kind == 2)
    valid = ~((row == middle + 1) & ends) & ~((row > middle) & (kind == 3))
    valid[:, -1] = terminated[:, -1] = truncated[:, -1] = False
    obs = map_space(lambda leaf: _draw(leaf, (length + 1, columns), rng), policy.spaces.observation_space)
    if isinstance(obs, dict) and MASK_KEY in obs:
        obs[MASK_KEY] = map_leaves(np.ones_like, obs[MASK_KEY])
    reward = rng.standard_normal(shape, np.float32)
    reward[0, 0] = 0
    batch = Batch(
        obs=obs,
        action=_actions(model.decoder, shape, rng),
        reward=reward,
        terminated=terminated[:-1],
        truncated=truncated[:-1],
        valid=valid[:-1],
        is_first=((row == middle + 2) & ends) | ((row == 0) & (kind == 0)),
        discount=np.where(terminated[:-1], 0, 0.9).astype(np.float32),
        importance_weight=rng.uniform(0.5, 1, shape).astype(np.float32),
        return_to_go=rng.standard_normal(shape, np.float32),
        policy=policy.name,
    )
    if (state := model.initial_state(params, batch.rows)) is None:
        return batch
    return batch.replace(state=jax.tree.map(lambda leaf: np.reshape(leaf, (*shape, *leaf.shape[1:])), state))


def with_log_prob(batch: Batch, policy: Policy, params: Params) -> Batch:
    """Adds the `log_prob` that a worker with these parameters would have recorded, if the network gives one."""

    def log_prob(model: Module, rows: Batch) -> Tree:
        return unroll(model, rows).distribution.log_prob(rows.action)

    with contextlib.suppress(Exception):  # A network need have no distribution. A fault shows again in the loss.
        return batch.replace(log_prob=policy.model.compile(log_prob)(Weights(0, params, {}), batch))
    return batch


def with_other_filler(batch: Batch, name: str) -> Batch:
    """The batch with other values in one field, wherever no valid row has or leads to them."""
    valid, edge = batch.valid, np.zeros_like(batch.valid[:1])
    with_successors = np.concatenate([valid, edge]) | np.concatenate([edge, valid])
    real = {1: valid.any(axis=0, keepdims=True), batch.length: valid, batch.length + 1: with_successors}

    def change(leaf: Array) -> Array:
        other = 2 * leaf + 1 if leaf.dtype.kind == "f" else np.roll(leaf, 1, axis=1)  # A choice must stay a valid one.
        return np.where(np.expand_dims(real[len(leaf)], tuple(range(2, leaf.ndim))), leaf, other)

    return batch.replace(**{name: map_leaves(change, batch[name])})


def with_more_filler(batch: Batch) -> Batch:
    """The batch at twice its width, with copies of its last column."""
    columns = np.minimum(np.arange(2 * batch.columns), batch.columns - 1)
    return Batch.unchecked(map_leaves(lambda leaf: leaf[:, columns], batch.fields), batch.policy)


def _draw(space: Space, rows: tuple[int, int], rng: np.random.Generator) -> Array:
    """Values of a space that has no parts. Those of a Box of floats stay within a few units of its nearest to 0."""
    assert isinstance(space, gym.spaces.Box | gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary)
    low, high = (np.asarray(bound, np.float64) for bound in bounds(space))
    is_float = np.dtype(space.dtype).kind == "f"
    centre, reach = np.clip(0, low, high), 2 if is_float else 255
    low, high = np.maximum(low, centre - reach), np.minimum(high, centre + reach)
    values = low + (high - low) * rng.random((*rows, *(space.shape or ())))
    drawn: Array = (values if is_float else values.round()).astype(space.dtype)
    return drawn


def _actions(decoder: ActionDecoder, rows: tuple[int, int], rng: np.random.Generator) -> Array:
    """Actions in a policy's own units. Some of those for a Box lie on its bounds."""
    choices = (rng.random((*rows, len(decoder.choices))) * decoder.choices).astype(np.int32)
    if not decoder.continuous:
        return choices.reshape(*rows, *decoder.shape)
    entries = rng.uniform(-1, 1, (*rows, decoder.continuous))
    entries[0, :2] = [[-1], [1]]
    return np.concatenate([choices, entries], axis=-1, dtype=np.float32)
