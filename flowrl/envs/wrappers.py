"""Warns of wrappers whose state no checkpoint holds, or that change the returns that are reported."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym

from flowrl.envs.faults import Fault, advice

_STATISTICS = re.compile(r"(^|_)(rms|running|mean)(_|$)")
"""Names of the attributes in which wrappers keep running statistics, as Gymnasium's do in `obs_rms`."""

_RESCALING = re.compile(r"(?=.*reward).*(clip|scal|norm|lambda|transform)", re.IGNORECASE)
"""Names of wrappers that change rewards without being a `RewardWrapper`, such as SuperSuit's."""

_NORMALIZE_OBS = "flowrl's normalize_obs (--normalize-obs)"
_NORMALIZE_REWARDS = "flowrl's normalize_rewards (--normalize-rewards)"
_CLIP_REWARDS = "flowrl's clip_rewards (--clip-rewards)"
_REPORTED = "so the returns in reports, evaluations and stop_return are not the env's own"


def wrapper_faults(env: object, kwargs: Mapping[str, Any]) -> Iterator[Fault]:
    """Advice on an env, a vector env or a PettingZoo env that was made with `kwargs`."""
    for setting in ("reward_clipping", "reward_clip"):  # ale-py's name and EnvPool's.
        if kwargs.get(setting) and isinstance(env, gym.vector.VectorEnv):
            yield advice(setting, f"{setting} changes rewards, {_REPORTED}", f"Use {_CLIP_REWARDS} instead.")
    for wrapper in _wrappers(env):
        name = type(wrapper).__name__
        attributes = getattr(wrapper, "__dict__", {})
        keeps_statistics = any(_STATISTICS.search(key) for key in attributes)
        if isinstance(wrapper, gym.RewardWrapper | gym.vector.VectorRewardWrapper) or _RESCALING.search(name):
            own = _CLIP_REWARDS if "clip" in name.lower() else _NORMALIZE_REWARDS
            remedy = f"If it is there to scale rewards for training, use {own} instead."
            yield advice(name, f"the wrapper {name} changes rewards, {_REPORTED}", remedy)
        elif keeps_statistics and getattr(wrapper, "update_running_mean", True):
            problem = (
                f"the wrapper {name} keeps running statistics, which differ for each copy of the env, and which "
                "evaluation, a resumed run and an exported policy do not get"
            )
            yield advice(name, problem, f"Remove it, and use {_NORMALIZE_OBS}, or for rewards {_NORMALIZE_REWARDS}.")


def _wrappers(env: Any) -> Iterator[object]:
    """From the outside in, and on into the first env of a vector env."""
    while (inner := _wrapped_by(env)) is not None:
        yield env
        env = inner
    if isinstance(env, gym.vector.SyncVectorEnv):
        yield from _wrappers(env.envs[0])
    elif isinstance(env, gym.vector.AsyncVectorEnv):  # Its envs are in other processes.
        yield from _wrappers_in_another(env)


def _wrappers_in_another(env: gym.vector.AsyncVectorEnv) -> list[object]:
    # A second env may be refused what the first holds, such as a port. That must not fail the run.
    with contextlib.suppress(Exception), contextlib.closing(env.env_fns[0]()) as one:
        return list(_wrappers(one))
    return []


def _wrapped_by(env: object) -> object | None:
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return env.env
    if getattr(env, "unwrapped", env) is env:
        return None
    # PettingZoo's wrappers have no common base, and its conversions name the env differently.
    own = getattr(env, "__dict__", {})
    inner: object | None = own.get("env", own.get("aec_env"))
    return inner
