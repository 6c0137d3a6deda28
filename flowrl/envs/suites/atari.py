"""Atari games, through ale-py's vector env, which does the usual preprocessing in C++."""

from __future__ import annotations

import inspect
import re
from typing import Unpack

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from flowrl.envs.interfaces import EnvKwargs, ResetArguments, ResetResult, VectorStepResult
from flowrl.envs.notices import Notices
from flowrl.errors import ConfigError
from flowrl.trees import Array

_DEFAULTS = {
    # With either of these on, the reported returns would not be game scores.
    "reward_clipping": False,
    "episodic_life": False,
    # Each worker has one core. ale-py would start a thread for every core of the machine.
    "num_threads": 1,
}
_FIRE = 1
_FIRE_STEPS = 2
"""With sticky actions, the game misses one press in 250."""


def is_atari(spec: EnvSpec) -> bool:
    """Whether an id goes through the vector env. One that registers wrappers or RAM has its own preprocessing."""
    own_preprocessing = spec.additional_wrappers or spec.kwargs.get("obs_type") == "ram"
    return str(spec.entry_point).startswith("ale_py") and not own_preprocessing


def make_atari(spec: EnvSpec, count: int, kwargs: EnvKwargs, notices: Notices) -> gym.vector.VectorEnv:
    """Four frames to a step, and a stack of the last four, each 84 by 84 and grey, unless the settings differ."""
    import ale_py
    from ale_py.vector_env import AtariVectorEnv

    settings = {"max_episode_steps": spec.max_episode_steps, **_registered(spec, kwargs, notices), **kwargs}
    if "batch_size" in settings:
        raise ConfigError(f"{spec.id}: a worker steps all of its envs together, so batch_size cannot be set")
    limit = settings.pop("max_episode_steps")
    if settings.get("obs_type") in ("rgb", "grayscale"):
        settings.setdefault("grayscale", settings.pop("obs_type") == "grayscale")
    if settings.pop("render_mode", None):
        problem = "render_mode has no effect, because ale-py's vector env does not render"
        notices.warn("render_mode", problem, "Film a policy with flowrl eval --video.")
    for name in ("mode", "difficulty", "sound_obs", "max_num_frames_per_episode", "disable_env_checker"):
        if not settings.get(name):  # The game's default.
            settings.pop(name, None)
    if unknown := sorted(settings.keys() - inspect.signature(AtariVectorEnv).parameters.keys()):
        raise ConfigError(
            f"{spec.id}: ale-py's vector env, which plays Atari ids, has no setting {', '.join(unknown)}. For one "
            "that only AtariEnv has, pass a function that returns gymnasium.make(...) with your own preprocessing"
        )
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env: gym.vector.VectorEnv = AtariVectorEnv(num_envs=count, **{**_DEFAULTS, **settings})
    if limit not in (None, -1):
        if AutoresetMode(settings.get("autoreset_mode", AutoresetMode.NEXT_STEP)) is not AutoresetMode.NEXT_STEP:
            env.close()
            raise ConfigError(f"{spec.id}: max_episode_steps needs the default autoreset_mode")
        env = _StepLimit(env, limit)
    return env


def _registered(spec: EnvSpec, kwargs: EnvKwargs, notices: Notices) -> EnvKwargs:
    settings = dict(spec.kwargs)
    if settings.get("frameskip") == 1 and re.search(r"NoFrameskip-v\d+$", spec.id):
        del settings["frameskip"]  # These ids leave the skipping to the preprocessing.
    elif isinstance(settings.get("frameskip"), tuple | list) and "frameskip" not in kwargs:
        problem = f"frameskip is 4, not the registered {settings.pop('frameskip')}: ale-py's vector env draws none"
        notices.warn("frameskip", problem, "Choose a fixed frameskip in env_kwargs.")
    return settings


class _StepLimit(gym.vector.VectorWrapper):
    """`TimeLimit` for a vector env that resets on the step after an episode's end."""

    def __init__(self, env: gym.vector.VectorEnv, limit: int) -> None:
        super().__init__(env)
        self._limit = limit

    def reset(self, **arguments: Unpack[ResetArguments]) -> ResetResult:
        self._steps = np.zeros(self.num_envs, np.int64)
        self._ended = self._cut = np.zeros(self.num_envs, bool)
        return self.env.reset(**arguments)

    def step(self, actions: Array) -> VectorStepResult:
        obs, rewards, terminations, truncations, info = self.env.step(actions)
        if (cut := self._cut).any():
            obs[cut] = self.env.reset(options={"reset_mask": cut})[0][cut]
            rewards[cut] = terminations[cut] = truncations[cut] = 0
        self._steps = np.where(self._ended, 0, self._steps + 1)
        self._cut = (self._steps >= self._limit) & ~(terminations | truncations)
        self._ended = terminations | truncations | self._cut
        return obs, rewards, terminations, truncations | self._cut, info


class ServeBall(gym.vector.VectorWrapper):
    """Presses FIRE at the start of each of Breakout's lives. Without it, the game waits until its frame limit.

    Attributes:
        serves_ball: Whether it does. It is off in training, where the policy's own action must be played.
    """

    def __init__(self, env: gym.vector.VectorEnv) -> None:
        super().__init__(env)
        self.serves_ball = False

    def reset(self, **arguments: Unpack[ResetArguments]) -> ResetResult:
        self._lives, self._presses = np.zeros((2, self.num_envs), np.int64)
        return self.env.reset(**arguments)

    def step(self, actions: Array) -> VectorStepResult:
        if not self.serves_ball:
            return self.env.step(actions)
        actions, pressing = actions.copy(), self._presses > 0
        if actions.ndim == 1:
            actions[pressing] = _FIRE
        else:
            actions[pressing, -1] = 1  # The last entry of a continuous action is the button.
        returned = self.env.step(actions)
        lives = np.array(returned[-1]["lives"])
        self._lives, self._presses = lives, np.where(lives != self._lives, _FIRE_STEPS, self._presses - pressing)
        return returned
