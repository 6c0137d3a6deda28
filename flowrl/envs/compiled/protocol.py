"""What a compiled env offers. Nothing here may load JAX."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING

from flowrl.envs.spaces import Space
from flowrl.trees import Tree

if TYPE_CHECKING:
    import jax


class JaxEnv(abc.ABC):
    """One env as two pure functions that JAX can trace. flowrl runs many copies, resets them and keeps the time limit.

    Its public attributes that are floats, or arrays of floats, reach `reset` and `step` as traced values, so
    `set_env_params` changes them with no new compilation. Any other attribute is a constant of the compiled code.

    >>> import gymnasium as gym, jax.numpy as jnp
    >>> class Walk(JaxEnv):
    ...     observation_space = gym.spaces.Box(-10, 10, (1,))
    ...     action_space = gym.spaces.Discrete(2)
    ...     max_episode_steps = 10
    ...     goal = 3.0
    ...
    ...     def reset(self, key):
    ...         return jnp.zeros(1), jnp.zeros(1)
    ...
    ...     def step(self, key, state, action):
    ...         state = state + 2 * action - 1
    ...         arrived = state[0] >= self.goal
    ...         return state, state, arrived * 1.0, arrived, {}

    Attributes:
        observation_space: A Gymnasium space. A Dict with the key `action_mask` gives the allowed actions.
        action_space: A Gymnasium space.
        max_episode_steps: An episode is truncated after this many steps. None sets no limit.
    """

    observation_space: Space
    action_space: Space
    max_episode_steps: int | None = None

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        """Returns an episode's first state and observation. The state is any tree of arrays."""

    @abc.abstractmethod
    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Tree, Tree, Tree, Tree, Mapping[str, Tree]]:
        """Returns the next state, its observation, the reward, whether the episode has terminated, and an info.

        The state keeps the structure and shapes that `reset` gave it. The info is a dict of arrays, and may be empty.
        """
