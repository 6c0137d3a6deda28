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
    """Chooses a worker's actions from a network's outputs. This base class samples, and records `log_prob`.

    To explore another way, subclass it and pass an instance as a plan's `exploration`. A worker calls `levels` once for
    each fragment, and turns each step's `noise` into actions with `explore`. Set `on_policy` to False unless the
    actions are samples with a recorded `log_prob`; the policy gradients then refuse the class.
    """

    reads = "distribution"
    """The name of the field of `Outputs` that the exploration needs."""

    level_name: str | None = None
    """The name under which the run reports the mean of `levels`, or None to report nothing."""

    on_policy = True
    """Whether the actions are samples whose `log_prob` is recorded, as the policy gradients need."""

    def check(self, action_space: Space) -> None:
        """Raises `ConfigError` if this exploration cannot act in `action_space`."""

    def levels(self, *, env_steps: int, worker: int, num_workers: int, num_envs: int) -> NDArray[np.float32]:
        """Says how much each of a worker's envs explores. It is plain NumPy, and is called once for each fragment.

        Args:
            env_steps: The env steps of all workers so far.
            worker: This worker's index.
            num_workers: The number of workers.
            num_envs: The number of this worker's envs.

        Returns:
            [num_envs], the level of each env, such as its epsilon.
        """
        return np.zeros(num_envs, np.float32)

    def noise(self, outputs: Outputs, key: jax.Array) -> Tree:
        """Returns one step's random numbers, drawn with `key`.

        They may depend on the shapes of the network's `outputs`, but not on their values.
        """
        return outputs.distribution.noise(key)

    def first_noise_state(self, action_shape: tuple[int, ...]) -> Tree:
        """Returns one env's noise state at the start of an episode, or None if the noise has no state.

        Override it for noise that depends on earlier steps. `action_shape` is the shape of one env's action.
        """
        return None

    def correlate_noise(self, noise: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Combines one step's random numbers with those of earlier steps.

        It is called only if `first_noise_state` returns a state. flowrl keeps a state for each env or agent.

        Args:
            noise: What `noise` returned for this step.
            state: [N, ...], each row's state from the previous step.

        Returns:
            The noise that `explore` gets.
            The next state, [N, ...].
        """
        return noise, state

    def explore(self, outputs: Outputs, noise: Tree, levels: jax.Array) -> tuple[Tree, dict[str, jax.Array]]:
        """Chooses the actions for one step of N rows, as a pure JAX function.

        Args:
            outputs: The network's outputs.
            noise: This step's random numbers.
            levels: [N], each row's level.

        Returns:
            The actions, [N, ...].
            Further fields for the batch by name, each [N, ...], such as `log_prob`.
        """
        action = outputs.distribution.from_noise(noise)
        return action, {"log_prob": outputs.distribution.log_prob(action)}

    def greedy(self, outputs: Outputs) -> Tree:
        """Returns the actions for evaluation, [N, ...], from the network's `outputs`."""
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
    """Takes a random allowed action with the probability epsilon, and otherwise the action with the highest `q`.

    Args:
        start: The first epsilon.
        end: The last epsilon.
        decay_env_steps: The env steps, of all workers together, over which epsilon moves linearly to `end`.

    Raises:
        ConfigError: An epsilon is not between 0 and 1, or `decay_env_steps` is not a positive integer.
    """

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
    """Explores as `EpsilonGreedy` does, but with a fixed epsilon for each worker (Horgan et al., 2018).

    Worker i of N has the epsilon `base ** (1 + alpha * i / (N - 1))`. With fewer than 8 workers, i and N count envs
    instead, so that the whole range is still used.

    Args:
        base: The largest epsilon.
        alpha: Spreads the epsilons. The smallest is `base ** (1 + alpha)`.

    Raises:
        ConfigError: `base` is not between 0 and 1.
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
    """Adds independent Gaussian noise to the most likely action, for bounded Box actions.

    Args:
        std: The noise's standard deviation, as a share of half the action's range.
        random_env_steps: For this many env steps, of all workers together, actions are uniformly random instead, and
            the reported level is 1.

    Raises:
        ConfigError: `std` is not at least 0 and below 1, or `random_env_steps` is negative.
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
    """Adds noise that is correlated in time, which suits envs with momentum (Lillicrap et al., 2016).

    Each step adds `x = (1 - theta) x + std e` to the action, where e is standard normal. The deviation of x settles at
    `std / sqrt(theta (2 - theta))`. Each env or agent has its own x, which is 0 before an episode's first step. Greedy
    actions have no noise. An exported policy does not keep x, so with `sample=True` it draws each step's noise as for
    an episode's first step.

    Args:
        std: The deviation of each step's new noise, as a share of half the action's range.
        random_env_steps: For this many env steps, of all workers together, actions are uniformly random and independent
            instead.
        theta: The share of x that each step forgets.

    Raises:
        ConfigError: `std` or `random_env_steps` is out of range as in `GaussianNoise`, or `theta` is not from 0 to 1.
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
    """Takes uniformly random actions at first, and then samples from the network's distribution.

    Args:
        env_steps: The number of env steps, of all workers together, with random actions.

    Raises:
        ConfigError: `env_steps` is negative.
    """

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
