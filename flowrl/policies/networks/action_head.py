"""The distribution for any action space."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from flowrl.envs.spaces import Space
from flowrl.errors import ConfigError, check_positive
from flowrl.policies.distributions import MASKED_LOGIT, Categorical, Distribution, Gaussian, SampledFromNoise
from flowrl.policies.encoding.actions import ActionDecoder
from flowrl.trees import Tree


class ActionHead(nnx.Module):
    """Turns a layer's outputs into a distribution over any action space.

    Call it with an array of the shape [N, size], where `size` is its attribute, and it returns a `Distribution`. Each
    discrete choice is categorical. Each entry of a Box is Gaussian, with a learned deviation that does not depend on
    the observation. All choices and entries are independent.

    Args:
        action_space: The env's action space.
        initial_std: The initial deviation of a Box's entries, as a share of half their range.

    Raises:
        ConfigError: The space is not supported, or `initial_std` is not positive, or is set for a space without a Box.
    """

    def __init__(self, action_space: Space, *, initial_std: float = 1.0) -> None:
        decoder = ActionDecoder(action_space)
        log_std = math.log(check_positive("the network", "initial_std", initial_std))
        if log_std and not decoder.continuous:
            raise ConfigError(f"initial_std would have no effect, because {action_space} has no Box")
        self.size = decoder.mask_size + decoder.continuous
        self.choices = decoder.choices
        self.single_choice = decoder.shape == ()
        self.log_std = nnx.Param(jnp.full(decoder.continuous, log_std, jnp.float32)) if decoder.continuous else None

    def __call__(self, outputs: jax.Array) -> Distribution:
        if self.single_choice:
            return Categorical(outputs)
        logits, mean = jnp.split(outputs, [sum(self.choices)], axis=-1)
        gaussian = None if self.log_std is None else Gaussian(mean, self.log_std[...])
        if gaussian is not None and not self.choices:
            return gaussian
        return Factored(self.choices, Categorical(_by_choice(logits, self.choices, MASKED_LOGIT)), gaussian)


class Factored(SampledFromNoise):
    """Independent choices of the given sizes, padded to one width, and perhaps a Gaussian after them."""

    def __init__(self, sizes: tuple[int, ...], choices: Categorical, gaussian: Gaussian | None) -> None:
        self.sizes, self.choices, self.gaussian = sizes, choices, gaussian

    def noise(self, key: jax.Array) -> Tree:
        first, second = jax.random.split(key)
        return self.choices.noise(first), None if self.gaussian is None else self.gaussian.noise(second)

    def from_noise(self, noise: Tree) -> jax.Array:
        return self._joined(self.choices.from_noise(noise[0]), lambda gaussian: gaussian.from_noise(noise[1]))

    def mode(self) -> jax.Array:
        return self._joined(self.choices.mode(), Gaussian.mode)

    def log_prob(self, action: jax.Array) -> jax.Array:
        chosen, continuous = jnp.split(action, [len(self.sizes)], axis=-1)
        return self._summed(self.choices.log_prob(chosen), lambda gaussian: gaussian.log_prob(continuous))

    def entropy(self) -> jax.Array:
        return self._summed(self.choices.entropy(), Gaussian.entropy)

    def kl(self, other: Self) -> jax.Array:
        return self._summed(self.choices.kl(other.choices), lambda gaussian: gaussian.kl(other.gaussian or gaussian))

    def masked(self, mask: jax.Array) -> Self:
        return type(self)(self.sizes, self.choices.masked(_by_choice(mask, self.sizes, False)), self.gaussian)

    def _joined(self, chosen: jax.Array, draw: Callable[[Gaussian], jax.Array]) -> jax.Array:
        return chosen if self.gaussian is None else jnp.concatenate([chosen, draw(self.gaussian)], axis=-1)

    def _summed(self, each: jax.Array, rest: Callable[[Gaussian], jax.Array]) -> jax.Array:
        return each.sum(axis=-1) + (0 if self.gaussian is None else rest(self.gaussian))


def _by_choice(flat: jax.Array, sizes: tuple[int, ...], padding: float) -> jax.Array:
    """[..., sum(sizes)] as [..., len(sizes), max(sizes)]."""
    if len(set(sizes)) == 1:
        return flat.reshape(*flat.shape[:-1], len(sizes), sizes[0])
    counts, within = np.array(sizes)[:, None], np.arange(max(sizes))
    index = np.cumsum(counts, axis=0) - counts + np.minimum(within, counts - 1)
    return jnp.where(within < counts, flat[..., index], padding)
