"""Warns of wrappers whose state no checkpoint holds, or that change the returns that are reported.

A user's own wrapper is recognized by its base class, by its name, or by attributes such as `obs_rms`, `running_mean`,
a `RunningMeanStd`, or a `mean` beside a `count`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import gymnasium as gym

from flowrl.envs.interfaces import EnvKwargs
from flowrl.envs.notices import Notices

_STATISTICS = re.compile(r"(^|_)(rms|running)(_|$)|^Running|Welford")
"""Names of attributes, or of their classes, that hold running statistics, as `obs_rms` and `RunningMeanStd` do."""

_COUNTS = {"count", "n", "num", "steps", "momentum", "decay", "alpha"}
"""Words in the names of what a running mean is updated with."""

_RESCALING = re.compile(r"(?=.*reward).*(clip|scal|norm|lambda|transform)", re.IGNORECASE)
"""Names of wrappers that change rewards without being a `RewardWrapper`, such as SuperSuit's."""

_NORMALIZE_OBS = "flowrl's normalize_obs (--normalize-obs)"
_NORMALIZE_REWARDS = "flowrl's normalize_rewards (--normalize-rewards)"
_CLIP_REWARDS = "flowrl's clip_rewards (--clip-rewards)"
_REPORTED = "so the returns in reports, evaluations and stop_return are not the env's own"


class _Wrapper(NamedTuple):
    name: str
    changes_rewards: bool
    keeps_statistics: bool


def warn_of_wrappers(env: object, kwargs: EnvKwargs, notices: Notices) -> None:
    """Takes an env, a vector env or a PettingZoo env that was made with `kwargs`."""
    for setting in ("reward_clipping", "reward_clip"):  # ale-py's name and EnvPool's.
        if kwargs.get(setting) and isinstance(env, gym.vector.VectorEnv):
            notices.warn(setting, f"{setting} changes rewards, {_REPORTED}", f"Use {_CLIP_REWARDS} instead.")
    for name, changes_rewards, keeps_statistics in _wrappers(env):
        if changes_rewards or _RESCALING.search(name):
            own = _CLIP_REWARDS if "clip" in name.lower() else _NORMALIZE_REWARDS
            remedy = f"If it is there to scale rewards for training, use {own} instead."
            notices.warn(name, f"the wrapper {name} changes rewards, {_REPORTED}", remedy)
        elif keeps_statistics:
            problem = (
                f"the wrapper {name} keeps running statistics, which differ for each copy of the env, and which "
                "evaluation, a resumed run and an exported policy do not get"
            )
            notices.warn(name, problem, f"Remove it, and use {_NORMALIZE_OBS}, or for rewards {_NORMALIZE_REWARDS}.")


def _wrappers(env: object) -> Iterator[_Wrapper]:
    """From the outside in, and on into the first env of a vector env."""
    while (inner := _wrapped_by(env)) is not None:
        yield _Wrapper(
            type(env).__name__,
            isinstance(env, gym.RewardWrapper | gym.vector.VectorRewardWrapper),
            _keeps_statistics(getattr(env, "__dict__", {})) and getattr(env, "update_running_mean", True),
        )
        env = inner
    if isinstance(env, gym.vector.SyncVectorEnv):
        yield from _wrappers(env.envs[0])
    elif isinstance(env, gym.vector.AsyncVectorEnv):  # Its envs are in other processes, which can tell their names.
        for name in re.findall(r"<(\w+)(?=<)", env.call("__str__")[0]):
            yield _Wrapper(name, False, name == gym.wrappers.NormalizeObservation.__name__)


def _keeps_statistics(attributes: Mapping[str, object]) -> bool:
    """A mean alone may be a constant."""
    words = {word for name in attributes for word in name.split("_")}
    names = [*attributes, *(type(value).__name__ for value in attributes.values())]
    return any(map(_STATISTICS.search, names)) or ("mean" in words and bool(words & _COUNTS))


def _wrapped_by(env: object) -> object | None:
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return env.env
    if getattr(env, "unwrapped", env) is env:
        return None
    # PettingZoo's wrappers have no common base, and its conversions name the env differently.
    own = getattr(env, "__dict__", {})
    inner: object | None = own.get("env", own.get("aec_env"))
    return inner
