"""Brax's envs as compiled envs."""

from __future__ import annotations

import contextlib
import io
import pkgutil
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np

from flowrl.envs.compiled.protocol import JaxEnv
from flowrl.errors import ConfigError, suggest
from flowrl.trees import Tree, map_leaves

if TYPE_CHECKING:
    import jax

PREFIX = "brax/"
EPISODE_STEPS = 1000
"""The limit that Brax's own `create` gives every env."""


class BraxTask:
    """Makes the env that `brax/<its name>` names."""

    def __init__(self, env_id: str) -> None:
        self.id = env_id

    def __call__(self, *, max_episode_steps: int | None = EPISODE_STEPS, **kwargs: object) -> JaxEnv:
        envs, name = _brax_envs(), self.id.removeprefix(PREFIX)
        try:
            with warnings.catch_warnings():  # It advises on Brax's own future, whenever a model is loaded.
                warnings.filterwarnings("ignore", category=UserWarning, module="brax")
                return BraxEnv(envs.get_environment(name, **kwargs), max_episode_steps)
        except KeyError as error:
            if error.args != (name,):
                raise
        # Its registry is private. Its modules have the envs' names, but for one underscore.
        modules = {module.name for module in pkgutil.iter_modules(envs.__path__) if not module.ispkg}
        known = [PREFIX + one.replace("half_", "half") for one in modules - {"base"} if not one.endswith("_test")]
        raise ConfigError(f"unknown env {self.id!r}; {suggest(self.id, known)}")


class BraxEnv(JaxEnv):
    """An env without Brax's wrappers, which would reuse one first state and hide the last observation.

    A step's info is the env's `metrics`.
    """

    def __init__(self, env: Tree, max_episode_steps: int | None) -> None:
        import jax

        self._env, self.max_episode_steps = env, max_episode_steps
        self._reset = jax.jit(env.reset)  # So that it is traced once, here and for the sampler.
        obs = jax.eval_shape(self._reset, jax.eval_shape(jax.random.key, 0)).obs
        boxes = map_leaves(lambda leaf: gym.spaces.Box(-np.inf, np.inf, leaf.shape, np.float32), obs)
        self.observation_space = gym.spaces.Dict(boxes) if isinstance(boxes, dict) else boxes
        self.action_space = gym.spaces.Box(-1, 1, (env.action_size,), np.float32)

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        state = self._reset(key)
        return state, state.obs

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Tree, Tree, Tree, Tree, Mapping[str, Tree]]:
        state = self._env.step(state, action)
        return state, state.obs, state.reward, state.done, state.metrics


def _brax_envs() -> ModuleType:
    with contextlib.redirect_stdout(io.StringIO()):  # MJX prints the optional packages that it lacks.
        from brax import envs

    module: ModuleType = envs
    return module
