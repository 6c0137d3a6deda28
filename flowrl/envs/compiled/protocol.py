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
    """One env, written as two pure functions that JAX can trace.

    flowrl runs many copies, resets each copy when its episode ends, and keeps the time limit.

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
        observation_space: A Gymnasium space. A `Dict` with the key `action_mask` gives the allowed actions. Without
            that key, a mask in the info or an `action_masks()` method is an error.
        action_space: A Gymnasium space.
        max_episode_steps: An episode is truncated after this many steps. None sets no limit.

    **Attributes of your own.** Neither method may set or change an attribute. A public attribute that is a float, or
    an array of floats, reaches the methods as a traced value, and so does `max_episode_steps`. A Python `if` cannot
    test such a value, and `set_env_params` changes it with no new compilation.

    Any other attribute, such as an int, a string or a float whose name begins with an underscore, is a constant of the
    compiled code. It can be a size, or be tested by an `if`. `set_env_params` changes it by compiling again, and the
    state must keep its shapes. An attribute such as `self.step = jax.jit(self.step)` would keep the old values, so
    `set_env_params` refuses an env that has one.

    **Values.** Values of 64 bits have 32 bits in compiled code and in batches, unless JAX's 64-bit mode is on. A value
    that its space's dtype cannot hold, such as 300 in a uint8, is an error. A NaN, a discrete observation outside its
    space, or a mask that allows no action stops the run, with the copy and the step at which it first appeared.

    **Devices.** Each device steps an equal share of a worker's envs, and the random numbers do not depend on the
    number of devices. In the driver, a fragment stays on the learner's devices. The host reads only the rewards and
    the flags, and a stage that reads another field, as replay does, gets it as a NumPy array on first use. A Ray
    worker steps its envs on one CPU core, or on its GPU with `act_on_gpu`. A run starts a few seconds later until its
    code is in the compilation cache. `flowrl eval`, `flowrl record` and `flowrl check-env` make one compiled call for
    each step, and `--video` cannot film a compiled env.

    **gymnax and Brax.** Both suites treat a time limit as the end of the task, and replace an episode's last
    observation with the next episode's first. flowrl calls their raw steps instead, so a limit is a truncation, values
    are bootstrapped from the true last observation, and each episode has a newly drawn first state.

    - `max_episode_steps` is by default gymnax's own limit, and 1,000 for Brax. The float fields of a gymnax env's
      `EnvParams` are traced too. A step's info is gymnax's own, or a Brax env's `metrics`.
    - `DiscountingChain-bsuite` observes how near its limit is, and so terminates there. `SimpleBandit-bsuite` fails in
      gymnax 0.0.9 itself.
    - MinAtar's observations are uint8 arrays of 0 and 1, with 10 by 10 cells. That is too small for the built-in CNNs,
      so the built-in networks flatten them.
    """

    observation_space: Space
    action_space: Space
    max_episode_steps: int | None = None

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        """Begins an episode of one env.

        Args:
            key: A JAX random key, which is new in every call. Drawing from NumPy or Python's `random` is an error.

        Returns:
            The first state, which is any tree of arrays, and its observation, with the shapes of `observation_space`.
        """

    @abc.abstractmethod
    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Tree, Tree, Tree, Tree, Mapping[str, Tree]]:
        """Makes one step of one env.

        After an episode's end it is called once more, on the last state. That result is thrown away, even a NaN.

        Args:
            key: A JAX random key, which is new in every call.
            state: What `reset` or the previous `step` returned.
            action: An action inside `action_space`, with that space's structure.

        Returns:
            The next state, its observation, the reward, whether the episode has terminated, and an info. The state
                keeps the structure and shapes that `reset` gave it. The reward and the flag have the shape () or (1,),
                and a flag that is a float must be 0 or 1. The info is a dict of arrays with the same keys in every
                step, and may be empty. `info_keys` and `info_fields` choose from it.
        """
