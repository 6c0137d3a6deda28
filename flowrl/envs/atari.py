"""Atari games, through ale-py's vector env, which does the usual preprocessing in C++."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from flowrl.errors import ConfigError

_DEFAULTS = {
    # With either of these on, the reported returns would not be game scores.
    "reward_clipping": False,
    "episodic_life": False,
    # Each worker has one core. ale-py would start a thread for every core of the machine.
    "num_threads": 1,
}
_FROM_THE_ID = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")


def is_atari(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py")


def make_atari(spec: EnvSpec, count: int, kwargs: Mapping[str, Any]) -> gym.vector.VectorEnv[Any, Any, Any]:
    """Four frames to a step, and a stack of the last four, each 84 by 84 and grey, unless `kwargs` differ."""
    import ale_py
    from ale_py.vector_env import AtariVectorEnv

    if "batch_size" in kwargs:
        raise ConfigError(f"{spec.id}: a worker steps all of its envs together, so batch_size cannot be set")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    own = {key: spec.kwargs[key] for key in _FROM_THE_ID if key in spec.kwargs}
    env: gym.vector.VectorEnv[Any, Any, Any] = AtariVectorEnv(num_envs=count, **{**_DEFAULTS, **own, **kwargs})
    return env
