"""Layers with random numbers or running statistics that Flax does not have."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from flax import nnx

from flowrl.errors import check_count, check_fraction, check_positive
from flowrl.policies.modes.mode import statistics_mask
from flowrl.trees import Tree
from flowrl.visibility import internal

MAX_RATIO, MAX_SHIFT = 3.0, 5.0
"""The limits of batch renormalization's r and d, as in its paper and in CrossQ."""


class NoisyLinear(nnx.Linear):
    """A linear layer whose weights have factorized Gaussian noise of a learned size (Fortunato et al., 2018).

    It computes `y = x (W + S * f(p) f(q)^T) + b + s * f(q)`, where p and q are standard normal, and
    `f(e) = sign(e) sqrt(|e|)`. It takes [..., in_features] and returns [..., out_features]. The rows of one call share
    one draw, and greedy acting uses W and b alone.

    Args:
        in_features: The input's size.
        out_features: The output's size.
        sigma: Sets the initial noise. S and s begin at `sigma / sqrt(in_features)`.
        kernel_init: The initializer of W. By default W is uniform within `1 / sqrt(in_features)`, as b is.
        bias_init: The initializer of b.
        rngs: The random numbers for the initial weights.

    Raises:
        ConfigError: `in_features` or `sigma` is not positive.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        sigma: float = 0.5,
        kernel_init: jax.nn.initializers.Initializer | None = None,
        bias_init: jax.nn.initializers.Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        bound = 1 / math.sqrt(check_count("NoisyLinear", "in_features", in_features))
        first = check_positive("NoisyLinear", "sigma", sigma) * bound

        def uniform(key: jax.Array, shape: Tree, dtype: Tree = jnp.float32, out_sharding: Tree = None) -> jax.Array:
            return jax.random.uniform(key, shape, dtype, -bound, bound)

        super().__init__(
            in_features, out_features, kernel_init=kernel_init or uniform, bias_init=bias_init or uniform, rngs=rngs
        )
        self.kernel_sigma = nnx.Param(jnp.full((in_features, out_features), first, jnp.float32))
        self.bias_sigma = nnx.Param(jnp.full(out_features, first, jnp.float32))
        self.rngs = rngs["noise"].fork()
        self.deterministic = False
        self._outputs_per_draw = 1

    @internal
    def share_noise(self, outputs: int) -> None:
        """Gives each run of that many outputs one draw, so that their mean is as noisy as a single output."""
        self._outputs_per_draw = outputs

    def __call__(self, inputs: jax.Array, out_sharding: Tree = None) -> jax.Array:
        mean = super().__call__(inputs, out_sharding)
        if self.deterministic:
            return mean
        normal = jax.random.normal(self.rngs(), (self.in_features + self.out_features,), jnp.float32)
        of_inputs, of_outputs = jnp.split(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), [self.in_features])
        if (run := self._outputs_per_draw) > 1:
            of_outputs = jnp.repeat(of_outputs[: self.out_features // run], run)
        # Never forms the noisy matrix, which a worker would need anew for each of its envs.
        return mean + ((inputs * of_inputs) @ self.kernel_sigma[...] + self.bias_sigma[...]) * of_outputs


class BatchRenorm(nnx.Module):
    """Batch renormalization (Ioffe, 2017) over all axes but the last. It returns an array of its input's shape.

    In training it computes `y = scale (r (x - mean) / std + d) + bias`, with the mean and deviation of the valid rows.
    Here `r = std / running std`, cut off at 1/3 and 3, and `d = (mean - running mean) / running std`, cut off at -5 and
    5. Neither r nor d passes a gradient. Outside of training, the layer uses the running statistics alone.

    Args:
        num_features: The size of the last axis.
        momentum: The share of the running statistics that each update keeps.
        epsilon: A small number that is added to the variances.
        warmup_updates: For this many passes in training, r is 1 and d is 0, which is plain batch normalization.
        rngs: Not used. The layer takes it so that it can be made as `nnx.BatchNorm` is.

    Raises:
        ConfigError: `momentum`, `epsilon` or `warmup_updates` is out of range.
    """

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        warmup_updates: int = 100_000,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.momentum = check_fraction("BatchRenorm", "momentum", momentum)
        self.epsilon = check_positive("BatchRenorm", "epsilon", epsilon)
        self.warmup_updates = check_count("BatchRenorm", "warmup_updates", warmup_updates, minimum=0, maximum=2**31 - 2)
        zeros, ones = jnp.zeros(num_features, jnp.float32), jnp.ones(num_features, jnp.float32)
        self.scale, self.bias = nnx.Param(ones), nnx.Param(zeros)
        self.mean, self.var = nnx.BatchStat(zeros), nnx.BatchStat(ones)
        self.updates = nnx.BatchStat(jnp.zeros((), jnp.int32))
        self.use_running_average = False

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        running_mean, running_std = self.mean[...], jnp.sqrt(self.var[...] + self.epsilon)
        if self.use_running_average:
            return (x - running_mean) * (self.scale[...] / running_std) + self.bias[...]
        axes, mask = range(x.ndim - 1), statistics_mask(x) if mask is None else mask
        mean, var = jnp.mean(x, axes, jnp.float32, where=mask), jnp.var(x, axes, jnp.float32, where=mask)
        std, warm = jnp.sqrt(var + self.epsilon), self.updates[...] >= self.warmup_updates
        ratio = jnp.where(warm, jnp.clip(std / running_std, 1 / MAX_RATIO, MAX_RATIO), 1)
        shift = jnp.where(warm, jnp.clip((mean - running_mean) / running_std, -MAX_SHIFT, MAX_SHIFT), 0)
        for running, new in ((self.mean, mean), (self.var, var)):
            running[...] = jax.lax.stop_gradient(self.momentum * running[...] + (1 - self.momentum) * new)
        self.updates[...] = jnp.minimum(self.updates[...] + 1, self.warmup_updates)
        normalized = (x - mean) / std * jax.lax.stop_gradient(ratio) + jax.lax.stop_gradient(shift)
        return normalized * self.scale[...] + self.bias[...]
