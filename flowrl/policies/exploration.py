"""How a worker turns a network's outputs into actions."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from flowrl.envs.spaces import Space
from flowrl.errors import ConfigError, check_count, check_fraction
from flowrl.policies.distributions import MASKED_LOGIT, Categorical
from flowrl.policies.encoding.actions import require_bounded, require_discrete
from flowrl.policies.network import Outputs
from flowrl.trees import Tree

MIN_WORKERS_FOR_OWN_EPSILON = 8
"""With fewer workers than this, `ApexEpsilons` gives each env its own epsilon instead."""


class Exploration:
    """Samples from the network's distribution, and records `log_prob`. Subclass it to explore another way."""

    reads = "distribution"
    """The field of `Outputs` that it needs."""

    level_name: str | None = None
    """What `levels` are called in the reports, if they mean anything."""

    on_policy = True
    """Whether its actions are samples whose `log_prob` it records, as the policy gradients need."""

    def check(self, action_space: Space) -> None:
        """Raises `ConfigError` for a space that it cannot explore."""

    def levels(self, *, env_steps: int, worker: int, num_workers: int, num_envs: int) -> NDArray[np.float32]:
        """How much each of a worker's envs explores. Plain NumPy, called once for each fragment."""
        return np.zeros(num_envs, np.float32)

    def noise(self, outputs: Outputs, key: jax.Array) -> Tree:
        """One step's random numbers. They may depend on the outputs' shapes, but not their values."""
        return outputs.distribution.noise(key)

    def first_noise_state(self, action_shape: tuple[int, ...]) -> Tree:
        """For noise that depends on earlier steps: one env's state when an episode begins. Otherwise None."""
        return None

    def correlate_noise(self, noise: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Turns one step's `noise` into what `explore` gets, and returns that with the next state, [N, ...].

        It is called only if there is a `first_noise_state`. flowrl keeps a state for each env or agent.
        """
        return noise, state

    def explore(self, outputs: Outputs, noise: Tree, levels: jax.Array) -> tuple[Tree, dict[str, jax.Array]]:
        """The actions, and further fields for the batch."""
        action = outputs.distribution.from_noise(noise)
        return action, {"log_prob": outputs.distribution.log_prob(action)}

    def greedy(self, outputs: Outputs) -> Tree:
        """The actions for evaluation."""
        return outputs.distribution.mode()


class _RandomWithEpsilon(Exploration):
    """Takes the action of highest Q, or with probability epsilon one of the allowed actions at random."""

    reads = "q"
    level_name = "epsilon"
    on_policy = False

    def check(self, action_space: Space) -> None:
        require_discrete(action_space)

    def noise(self, outputs: Outputs, key: jax.Array) -> jax.Array:
        rows, actions = outputs.q.shape
        return jax.random.uniform(key, (rows, 1 + actions))

    def explore(self, outputs: Outputs, noise: Tree, levels: jax.Array) -> tuple[Tree, dict[str, jax.Array]]:
        random_scores = jnp.where(outputs.q > MASKED_LOGIT, noise[:, 1:], -1)
        return jnp.argmax(jnp.where(noise[:, :1] < levels[:, None], random_scores, outputs.q), axis=-1), {}

    def greedy(self, outputs: Outputs) -> jax.Array:
        return jnp.argmax(outputs.q, axis=-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpsilonGreedy(_RandomWithEpsilon):
    """Epsilon falls in a line from `start` to `end`, over the env steps of all workers together."""

    start: float = 1.0
    end: float = 0.05
    decay_env_steps: int = 10_000

    def __post_init__(self) -> None:
        check_fraction("EpsilonGreedy", "start", self.start)
        check_fraction("EpsilonGreedy", "end", self.end)
        check_count("EpsilonGreedy", "decay_env_steps", self.decay_env_steps)

    def levels(self, *, env_steps: int, worker: int, num_workers: int, num_envs: int) -> NDArray[np.float32]:
        progress = min(1.0, env_steps / self.decay_env_steps)
        return np.full(num_envs, self.start + progress * (self.end - self.start), np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ApexEpsilons(_RandomWithEpsilon):
    """Actor i of N keeps the epsilon `base ** (1 + alpha * i / (N - 1))` (Horgan et al., 2018).

    An actor is a worker where there are at least 8. With fewer it is an env, so the whole range is still used.
    """

    base: float = 0.4
    alpha: float = 7.0

    def __post_init__(self) -> None:
        check_fraction("ApexEpsilons", "base", self.base)

    def levels(self, *, env_steps: int, worker: int, num_workers: int, num_envs: int) -> NDArray[np.float32]:
        if num_workers >= MIN_WORKERS_FOR_OWN_EPSILON:
            actor, actors = np.full(num_envs, worker), num_workers
        else:
            actor, actors = worker * num_envs + np.arange(num_envs), num_workers * num_envs
        return np.asarray(self.base ** (1 + self.alpha * actor / max(1, actors - 1)), np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GaussianNoise(Exploration):
    """Adds noise to the most likely action, with `std` as a share of half the action's range.

    For the first `random_env_steps` of all workers together, actions are uniformly random, and the level is 1.
    """

    std: float = 0.1
    random_env_steps: int = 0
    level_name = "action_noise"
    on_policy = False

    def __post_init__(self) -> None:
        name = type(self).__name__
        if check_fraction(name, "std", self.std) == 1:
            raise ConfigError(f"{name}: std must be below 1, which is half the action's range")
        check_count(name, "random_env_steps", self.random_env_steps, minimum=0)

    def check(self, action_space: Space) -> None:
        require_bounded(action_space)

    def levels(self, *, env_steps: int, worker: int, num_workers: int, num_envs: int) -> NDArray[np.float32]:
        return np.full(num_envs, 1 if env_steps < self.random_env_steps else self.std, np.float32)

    def noise(self, outputs: Outputs, key: jax.Array) -> jax.Array:
        return jax.random.normal(key, self.greedy(outputs).shape)

    def explore(self, outputs: Outputs, noise: Tree, levels: jax.Array) -> tuple[Tree, dict[str, jax.Array]]:
        noisy = jnp.clip(self.greedy(outputs) + levels[:, None] * noise, -1, 1)
        return jnp.where(levels[:, None] < 1, noisy, jax.lax.erf(noise / math.sqrt(2))), {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class OrnsteinUhlenbeckNoise(GaussianNoise):
    """`GaussianNoise` that lingers, for envs with momentum (Lillicrap et al., 2016).

    Each step adds x = (1 - theta) x + std e to the action, with e standard normal. Each env or agent has its own
    x, which is 0 before an episode's first step. Its deviation settles at `std / sqrt(theta (2 - theta))`.
    The `random_env_steps` are uniform and independent.
    """

    std: float = 0.2
    theta: float = 0.15

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction(type(self).__name__, "theta", self.theta)

    def first_noise_state(self, action_shape: tuple[int, ...]) -> Tree:
        return np.zeros(action_shape, np.float32)

    def correlate_noise(self, noise: Tree, state: Tree) -> tuple[Tree, Tree]:
        state = ((1 - self.theta) * state + noise).astype(state.dtype)  # In units of the level.
        return (noise, state), state

    def explore(self, outputs: Outputs, noise: Tree, levels: jax.Array) -> tuple[Tree, dict[str, jax.Array]]:
        fresh, lingering = noise
        return super().explore(outputs, jnp.where(levels[:, None] < 1, lingering, fresh), levels)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomAtFirst(Exploration):
    """Samples from the network's distribution, after `env_steps` of uniformly random actions by all workers."""

    env_steps: int
    level_name = "random_share"
    on_policy = False

    def __post_init__(self) -> None:
        check_count("RandomAtFirst", "env_steps", self.env_steps, minimum=0)

    def check(self, action_space: Space) -> None:
        require_bounded(action_space, or_discrete=True)

    def levels(self, *, env_steps: int, worker: int, num_workers: int, num_envs: int) -> NDArray[np.float32]:
        return np.full(num_envs, env_steps < self.env_steps, np.float32)

    def noise(self, outputs: Outputs, key: jax.Array) -> Tree:
        own, uniform = jax.random.split(key)
        distribution = outputs.distribution
        shape = (distribution.logits if isinstance(distribution, Categorical) else distribution.mode()).shape
        return distribution.noise(own), jax.random.uniform(uniform, shape, minval=-1)

    def explore(self, outputs: Outputs, noise: Tree, levels: jax.Array) -> tuple[Tree, dict[str, jax.Array]]:
        distribution, random = outputs.distribution, noise[1]
        if isinstance(distribution, Categorical):
            random = jnp.argmax(jnp.where(distribution.logits > MASKED_LOGIT, random, -2), axis=-1)
        at_first = jnp.expand_dims(levels > 0, range(1, random.ndim))
        return jnp.where(at_first, random, distribution.from_noise(noise[0])), {}
