"""Checks the rewards, flags and reset values that an env returns, before a cast or a broadcast can change them."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from flowrl.envs.layout import Array
from flowrl.envs.notices import EnvContractError, Notices
from flowrl.errors import quoted

NUMBER_TYPES = frozenset({float, int, np.float64, np.float32, np.int64})
"""The usual types of a reward. Looking one up here costs less than calling `as_reward`."""

FLOAT32_MAX = float(np.finfo(np.float32).max)


def as_numbers(value: object) -> Array | None:
    """The value as an array of bools, integers or floats, or None if it holds anything else."""
    try:
        array = np.asarray(value)
    except ValueError:  # It is ragged.
        return None
    if array.dtype.kind in "biuf":
        return array
    if array.dtype == object and all(isinstance(entry, numbers.Number | np.bool_) for entry in array.flat):
        array = np.array(array.tolist())
    if array.dtype.kind in "biu":
        return array
    real = np.can_cast(array.dtype, np.float64, "same_kind") or (
        array.dtype == object and all(isinstance(entry, numbers.Number) for entry in array.flat)
    )
    return array.astype(np.float64) if real else None


def as_reward(reward: object, name: str = "the reward") -> float:
    """One number, which may come in an array or a list of its own."""
    if (array := as_numbers(reward)) is None or array.size != 1:
        raise EnvContractError(f"{name} from step() must be a single number, but it is {quoted(reward)}")
    return float(array.item())


def as_flag(flag: object, name: str, notices: Notices) -> bool:
    """`terminated` or `truncated`. None and whole numbers mean what Python takes them for."""
    if type(flag) is bool or type(flag) is np.bool_:
        return bool(flag)
    array = as_numbers(0 if flag is None else flag)
    problem = f"{name} from step() must be a bool, but it is {quoted(flag)}"
    if array is None or array.size != 1 or (array.dtype.kind == "f" and array.item() not in (0, 1)):
        raise EnvContractError(problem)
    if flag is None or array.item() not in (0, 1):
        notices.warn(name, problem, f"It counts as {bool(array.item())}; return a bool.")
    return bool(array.item())


def as_rewards(rewards: object, count: int) -> Array:
    """A vector env's rewards, as [count]."""
    if (array := as_numbers(rewards)) is None or array.size != count:
        raise EnvContractError(
            f"the rewards from step() must be one number for each env, with the shape ({count},), "
            f"but they are {quoted(rewards)}"
        )
    return array if array.ndim == 1 else array.reshape(count)


def as_flags(flags: object, name: str, count: int, notices: Notices) -> Array:
    """A vector env's terminations or truncations, as [count] bools."""
    if type(flags) is np.ndarray and flags.dtype.kind == "b" and flags.shape == (count,):
        return flags
    array = as_numbers(flags)
    if array is None or array.size != count:
        problem = f"{name} from step() must have the shape ({count},), but it is {quoted(flags)}"
        if array is None or array.ndim:
            raise EnvContractError(problem)
        notices.warn(f"{name} shape", problem, "It holds for every env; return one flag for each.")
        return np.full(count, as_flag(flags, name, notices))
    for odd in array[(array != 0) & (array != 1)].tolist():
        as_flag(odd, name, notices)
    return array.astype(bool).reshape(count)


def as_reset_pair(returned: Any, parts: str = "observation, info") -> tuple[Any, Any]:
    """What `reset()` returned. An old Gym env's observation may be a pair itself, so the info is looked at."""
    if type(returned) is tuple and len(returned) == 2 and type(returned[1]) is dict:
        return returned
    if not isinstance(returned, tuple | list) or len(returned) != 2 or isinstance(returned[1], numbers.Number):
        raise EnvContractError(
            f"reset() must return ({parts}), not {type(returned).__name__} {quoted(returned)}, as in the old Gym API"
        )
    return returned[0], returned[1]
