"""Distributions over actions."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from flowrl.trees import Tree

MASKED_LOGIT = -1e9
"""Stands for minus infinity, which would make an all-masked row NaN."""

LOG_STD_RANGE = (-20.0, 2.0)

_Layout: TypeAlias = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]
"""The names of a distribution's arrays, and its other attributes with their values."""


class Distribution:
    """A batch of distributions over actions, one for each row.

    To write your own, subclass it and define `sample`, `mode` and `log_prob`. Define `entropy`, `kl`, `from_normal` and
    `masked` only if your loss or your env needs them; a method that is missing raises `NotImplementedError`. Every
    array attribute must begin with the batch's axes, which are [N] in a network and [T, B] after `unroll`. Subclasses
    are JAX pytrees, so they pass through `jit` and `scan`.
    """

    def __init_subclass__(cls) -> None:
        def flatten(self: Distribution) -> tuple[list[Tree], _Layout]:
            arrays = {name: value for name, value in sorted(vars(self).items()) if not _is_static(value)}
            static = tuple(item for item in sorted(vars(self).items()) if item[0] not in arrays)
            return list(arrays.values()), (tuple(arrays), static)

        def unflatten(layout: _Layout, arrays: Iterable[Tree]) -> Distribution:
            rebuilt = object.__new__(cls)
            vars(rebuilt).update(zip(layout[0], arrays, strict=True), **dict(layout[1]))
            return rebuilt

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def sample(self, key: jax.Array) -> Tree:
        """Returns one random action for each row, drawn with the JAX random `key`."""
        raise NotImplementedError(f"{type(self).__name__} needs a sample(key) method")

    def mode(self) -> Tree:
        """Returns each row's most likely action, which greedy evaluation takes."""
        raise NotImplementedError(f"{type(self).__name__} needs a mode() method")

    def log_prob(self, action: Tree) -> jax.Array:
        """Returns the log-probability of each row's `action`, as one number for each row."""
        raise NotImplementedError(f"{type(self).__name__} needs a log_prob(action) method")

    def from_normal(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Turns standard normal `noise`, in the actions' shape, into a sample that gradients can pass through.

        Returns:
            Each row's action.
            The action's log-probability, as one number for each row.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a from_normal(noise) method for this loss")

    def entropy(self) -> jax.Array:
        """Returns the entropy in nats, as one number for each row."""
        raise NotImplementedError(f"{type(self).__name__} needs an entropy() method for this loss")

    def kl(self, other: Self) -> jax.Array:
        """Returns KL(self || other) as one number for each row, where `other` is of the same class."""
        raise NotImplementedError(f"{type(self).__name__} needs a kl(other) method for this loss")

    def masked(self, mask: Tree) -> Self:
        """Returns this distribution without the actions for which the boolean `mask`, [N, actions], is false."""
        raise NotImplementedError(f"{type(self).__name__} does not support action masks")

    def noise(self, key: jax.Array) -> Tree:
        """Returns the random numbers that `from_noise` needs, drawn with `key`.

        They may depend on the distribution's shapes but not on its values, because workers draw the noise of many steps
        at once.
        """
        return jax.random.key_data(key)

    def from_noise(self, noise: Tree) -> Tree:
        """Returns the sampled actions that the random numbers from `noise` lead to."""
        return self.sample(jax.random.wrap_key_data(noise))


class SampledFromNoise(Distribution):
    """A distribution that defines `noise` and `from_noise` in place of `sample`."""

    def sample(self, key: jax.Array) -> Tree:
        return self.from_noise(self.noise(key))


class Categorical(SampledFromNoise):
    """A choice of one action in each row. An action is an integer, counted from 0.

    Args:
        logits: [..., actions], the unnormalized log-probabilities.
    """

    def __init__(self, logits: jax.Array) -> None:
        self.logits = logits

    def noise(self, key: jax.Array) -> jax.Array:
        return jax.random.gumbel(key, self.logits.shape)

    def from_noise(self, noise: jax.Array) -> jax.Array:
        return jnp.argmax(self.logits + noise, axis=-1)

    def mode(self) -> jax.Array:
        return jnp.argmax(self.logits, axis=-1)

    def log_prob(self, action: jax.Array) -> jax.Array:
        return pick(jax.nn.log_softmax(self.logits), action)

    def entropy(self) -> jax.Array:
        log_p = jax.nn.log_softmax(self.logits)
        return -jnp.sum(jnp.exp(log_p) * log_p, axis=-1)

    def kl(self, other: Self) -> jax.Array:
        log_p = jax.nn.log_softmax(self.logits)
        return jnp.sum(jnp.exp(log_p) * (log_p - jax.nn.log_softmax(other.logits)), axis=-1)

    def masked(self, mask: jax.Array) -> Self:
        return type(self)(jnp.where(mask, self.logits, MASKED_LOGIT))


class Gaussian(SampledFromNoise):
    """Independent normal distributions for the entries of an action.

    Args:
        mean: [..., length], the means.
        log_std: The logarithms of the standard deviations, in any shape that broadcasts to that of `mean`. They are
            kept between -20 and 2.
    """

    def __init__(self, mean: jax.Array, log_std: jax.Array) -> None:
        self.mean = mean
        self.log_std = jnp.broadcast_to(jnp.clip(log_std, *LOG_STD_RANGE), mean.shape)

    def noise(self, key: jax.Array) -> jax.Array:
        return jax.random.normal(key, self.mean.shape)

    def from_noise(self, noise: jax.Array) -> jax.Array:
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, action: jax.Array) -> jax.Array:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return jnp.sum(-0.5 * z**2 - self.log_std - 0.5 * math.log(2 * math.pi), axis=-1)

    def entropy(self) -> jax.Array:
        return jnp.sum(self.log_std + 0.5 * math.log(2 * math.pi * math.e), axis=-1)

    def kl(self, other: Self) -> jax.Array:
        log_ratio = self.log_std - other.log_std
        gap = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return jnp.sum(0.5 * (jnp.exp(2 * log_ratio) + gap**2 - 1) - log_ratio, axis=-1)


class SquashedGaussian(SampledFromNoise):
    """The tanh of a `Gaussian`, whose actions lie between -1 and 1 (Haarnoja et al., 2018).

    It has no `entropy`; estimate that from the log-probability that `from_normal` returns.

    Args:
        mean: [..., length], the means before the tanh.
        log_std: The logarithms of the standard deviations before the tanh, as in `Gaussian`.
    """

    def __init__(self, mean: jax.Array, log_std: jax.Array) -> None:
        self.inner = Gaussian(mean, log_std)

    def noise(self, key: jax.Array) -> jax.Array:
        return self.inner.noise(key)

    def from_noise(self, noise: jax.Array) -> jax.Array:
        return jnp.tanh(self.inner.from_noise(noise))

    def from_normal(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        # From the noise, since the draw cannot be had back from an action that has rounded to a bound.
        draw = self.inner.from_noise(noise)
        log_density = -0.5 * noise**2 - self.inner.log_std - 0.5 * math.log(2 * math.pi)
        return jnp.tanh(draw), jnp.sum(log_density - _log_tanh_slope(draw), axis=-1)

    def mode(self) -> jax.Array:
        return jnp.tanh(self.inner.mean)

    def log_prob(self, action: jax.Array) -> jax.Array:
        draw = jnp.arctanh(jnp.clip(action, -1 + 1e-6, 1 - 1e-6))
        return self.inner.log_prob(draw) - _log_tanh_slope(draw).sum(axis=-1)

    def kl(self, other: Self) -> jax.Array:
        return self.inner.kl(other.inner)


class Deterministic(Distribution):
    """A policy that always takes the same action in a row. It has only `sample` and `mode`.

    Args:
        action: [..., length], each row's action.
    """

    def __init__(self, action: jax.Array) -> None:
        self.action = action

    def sample(self, key: jax.Array) -> jax.Array:
        return self.action

    def mode(self) -> jax.Array:
        return self.action


def _log_tanh_slope(x: jax.Array) -> jax.Array:
    """log(1 - tanh(x)^2), in a form that stays finite."""
    return 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))


def pick(values: jax.Array, index: jax.Array) -> jax.Array:
    """`values[..., index]` for each row. A masked sum, because a gather's gradient is a slow scatter."""
    chosen = jnp.arange(values.shape[-1]) == index[..., None]
    return jnp.sum(jnp.where(chosen, values, 0), axis=-1)


def _is_static(value: object) -> bool:
    if isinstance(value, Distribution):
        return False
    plain = bool | int | float | str | np.generic
    return all(isinstance(leaf, plain) or callable(leaf) for leaf in jax.tree.leaves(value))
