"""A compiled env as an ordinary Gymnasium env, for whatever takes one step at a time. JAX is loaded on first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from flowrl.envs.compiled.protocol import JaxEnv
from flowrl.envs.interfaces import ResetResult, StepResult
from flowrl.envs.notices import EnvContractError
from flowrl.envs.spaces import map_space
from flowrl.trees import Array, Tree

if TYPE_CHECKING:
    from flowrl.envs.compiled.traced import TracedEnv


class GymnasiumView(gym.Env):
    """Takes one compiled call on the CPU for each step, and keeps the time limit.

    Attributes:
        jax_env: The env itself. Its attributes are the ones that `set_wrapper_attr` finds.
    """

    def __init__(self, env: JaxEnv, label: str) -> None:
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), gym.Space):
                raise EnvContractError(f"{label} has no {name}", "set it to one of gymnasium.spaces")
        self.jax_env, self._label = env, label
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._calls: dict[str, Callable[..., Tree]] = {}

    @functools.cached_property
    def traced(self) -> TracedEnv:
        """The env's checked functions."""
        from flowrl.envs.compiled.traced import TracedEnv

        return TracedEnv(self.jax_env, self._label)

    def reset(self, *, seed: int | None = None, options: object = None) -> ResetResult:
        super().reset(seed=seed)
        self._state, obs = self._call("reset", self.traced.reset)
        self._steps = 0
        return self._on_host(obs), {}

    def step(self, action: Tree) -> StepResult:
        import jax

        action = map_space(
            lambda leaf, part: np.asarray(part, leaf.dtype).reshape(leaf.shape), self.action_space, action
        )
        self._state, obs, reward, terminated, info = self._call("step", self.traced.step, self._state, action)
        self._steps += 1
        limit = self.jax_env.max_episode_steps
        truncated = limit is not None and self._steps >= limit
        info = jax.tree.map(lambda leaf: np.array(leaf)[()], info)
        return self._on_host(obs), float(reward), bool(terminated), truncated, info

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.jax_env, name) or super().has_wrapper_attr(name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self if hasattr(self, name) else self.jax_env, name)

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        if not hasattr(self.jax_env, name):
            return super().set_wrapper_attr(name, value, force=force)
        if self.traced.set_attribute(name, value):
            self._calls.clear()
        return True

    def render(self) -> None:
        return None

    def _call(self, name: str, function: Callable[..., Tree], *arguments: Tree) -> Tree:
        if name not in self._calls:
            self._calls[name] = _compiled_for_cpu(function)
        key = self.np_random.integers(2**32, size=2, dtype=np.uint32)
        *results, lost = self._calls[name](self.traced.parameters, key, *arguments)
        for cast, value in lost.items():
            if (value := np.asarray(value)) != 0:
                raise EnvContractError(f"{self._label}: {cast.problem(value)}")
        return results

    def _on_host(self, obs: Tree) -> Tree:
        return map_space(lambda leaf, value: np.array(value, leaf.dtype)[()], self.observation_space, obs)


def _compiled_for_cpu(function: Callable[..., Tree]) -> Callable[..., Tree]:
    import jax

    from flowrl.envs.compiled.traced import as_key

    def call(parameters: Tree, key: Array, *arguments: Tree) -> Tree:
        return function(parameters, as_key(key), *arguments)

    try:
        device = jax.devices("cpu")[0]
    except RuntimeError:  # JAX was started without its CPU.
        return jax.jit(call)
    return jax.jit(call, out_shardings=jax.sharding.make_single_device_sharding(device))
