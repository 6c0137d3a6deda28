"""Networks with statistics or random numbers, whose outputs can be worked out by hand."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import flowrl

SPACES = flowrl.Spaces(gym.spaces.Box(-2000, 2000, (1,)), gym.spaces.Discrete(2))
WIDTH = 32


class Normalized(nnx.Module):
    """Takes action 1 where the observation is above the running mean. Its value is the normalized observation."""

    def __init__(self, observation_space, action_space, rngs):
        self.norm = nnx.BatchNorm(observation_space.shape[0], momentum=0, epsilon=1e-12, rngs=rngs)

    def __call__(self, inputs):
        return as_outputs(self.norm(inputs.obs))


class _LinenNorm(linen.Module):
    @linen.compact
    def __call__(self, x, training):
        return linen.BatchNorm(use_running_average=not training, momentum=0, epsilon=1e-12)(x)


class LinenNormalized(nnx.Module):
    def __init__(self, observation_space, action_space, rngs):
        self.norm = nnx.bridge.ToNNX(_LinenNorm(), rngs=rngs).lazy_init(jnp.zeros((1, *observation_space.shape)), False)

    def __call__(self, inputs):
        return as_outputs(self.norm(inputs.obs, inputs.training))


class Renormalized(Normalized):
    def __init__(self, observation_space, action_space, rngs):
        self.norm = flowrl.BatchRenorm(observation_space.shape[0], momentum=0, epsilon=1e-12)


class Dropping(nnx.Module):
    """Its `extra` is a row of ones after dropout."""

    def __init__(self, observation_space, action_space, rngs):
        self.ones = nnx.Param(jnp.ones(WIDTH))
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, inputs):
        return as_outputs(self.drop(jnp.broadcast_to(self.ones[...], (len(inputs.obs), WIDTH)), inputs) - 1)

    def drop(self, x, inputs):
        return self.dropout(x)


class DroppingByHand(Dropping):
    def __init__(self, observation_space, action_space, rngs):
        self.ones = nnx.Param(jnp.ones(WIDTH))

    def drop(self, x, inputs):
        return 2 * x * jax.random.bernoulli(inputs.key, 0.5, x.shape) if inputs.training else x


class _LinenDropout(linen.Module):
    @linen.compact
    def __call__(self, x, training):
        return linen.Dropout(0.5, deterministic=not training)(x)


class LinenDropping(Dropping):
    def __init__(self, observation_space, action_space, rngs):
        self.ones = nnx.Param(jnp.ones(WIDTH))
        self.dropout = nnx.bridge.ToNNX(_LinenDropout(), rngs=rngs).lazy_init(jnp.zeros((1, WIDTH)), False)

    def drop(self, x, inputs):
        return self.dropout(x, inputs.training)


class Noisy(nnx.Module):
    """Its `extra` is the noise alone."""

    def __init__(self, observation_space, action_space, rngs):
        self.layer = flowrl.NoisyLinear(1, 4, rngs=rngs)
        self.layer.kernel[...], self.layer.bias[...] = jnp.zeros((1, 4)), jnp.zeros(4)

    def __call__(self, inputs):
        return as_outputs(self.layer(jnp.ones((len(inputs.obs), 1))))


def as_outputs(x):
    scores = jnp.stack([-x[:, 0], x[:, 0]], axis=-1)
    return flowrl.Outputs(flowrl.Categorical(scores), value=x[:, 0], q=scores, extra=x)


def showing(training=True):
    """A loss with no gradient, which outputs the network's `extra`."""

    def loss(model, batch, context):
        outputs = flowrl.unroll(model, batch, training=training)
        return 0 * outputs.value, {}, {"extra": outputs.extra}

    return loss


def learner_of(network, loss=None, **options):
    options = {"num_devices": 1} | options
    return flowrl.Learner(flowrl.Policy(SPACES, network), loss or showing(), optax.sgd(0.1), **options)


def rows(values, valid=None):
    """One step in each column. The successors are far off, so that they would show in any statistics."""
    obs = np.float32([values, np.full(len(values), -500)])[..., None]
    valid = np.ones(len(values), bool) if valid is None else np.array(valid, bool)
    return flowrl.Batch(obs=obs, reward=np.zeros((1, len(values)), np.float32), valid=valid[None])


WITH_FILLER = rows([0, 1000, 1000, 1000, 1000, 10], valid=[1, 0, 0, 0, 0, 1])
"""Of four devices, some get only filler, and none gets both valid rows."""


def statistics(params):
    """The running mean and variance of the first feature."""
    return [float(value[0]) for end in ("mean", "var") for path, value in params.items() if path.endswith(end)]
