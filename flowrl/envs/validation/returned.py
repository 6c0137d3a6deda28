"""Checks what factories and envs return, before a cast or a broadcast can change them."""

from __future__ import annotations

import numbers

import gymnasium as gym
import numpy as np

from flowrl.envs.notices import EnvContractError, Notices
from flowrl.errors import quoted
from flowrl.trees import Array, Tree

NUMBER_TYPES = frozenset({float, int, np.float64, np.float32, np.int64})
"""The usual types of a reward. Looking one up here costs less than calling `as_reward`."""

_BOOL_TYPES = (bool, np.bool_)

FLOAT32_MAX = float(np.finfo(np.float32).max)


def class_fault(env: object) -> tuple[str, str]:
    """What is wrong, and how to mend it, when a factory returns something other than a `gym.Env`."""
    name = type(env).__name__
    if isinstance(env, gym.vector.VectorEnv):
        return "the factory returns a vector env", "Give the factory a num_envs parameter."
    if any(base.__module__.partition(".")[0] == "gym" for base in type(env).__mro__):
        remedy = "Move it to Gymnasium's API, or wrap it in shimmy's GymV21CompatibilityV0."
        return f"{name} is an env of the old Gym", remedy
    return f"{name} is not a gymnasium.Env", "Return an instance of a subclass of gymnasium.Env."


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


def _as_flag(flag: object, name: str, notices: Notices) -> bool:
    """`terminated` or `truncated`. None, whole numbers and lists of things mean what Python takes them for."""
    array = as_numbers(0 if flag is None else flag)
    problem = f"{name} from step() must be a bool, but it is {quoted(flag)}"
    if isinstance(flag, list) and (array is None or not array.size):  # As in `done or collisions`.
        notices.warn(name, problem, f"It counts as {bool(flag)}; return a bool.")
        return bool(flag)
    if array is None or array.size != 1 or (array.dtype.kind == "f" and array.item() not in (0, 1)):
        raise EnvContractError(problem)
    if flag is None or array.item() not in (0, 1):
        notices.warn(name, problem, f"It counts as {bool(array.item())}; return a bool.")
    return bool(array.item())


def as_ends(terminated: object, truncated: object, notices: Notices) -> tuple[bool, bool]:
    """Both flags of one step."""
    if type(terminated) in _BOOL_TYPES and type(truncated) in _BOOL_TYPES:
        return bool(terminated), bool(truncated)
    return _as_flag(terminated, "terminated", notices), _as_flag(truncated, "truncated", notices)


def as_rewards(rewards: object, count: int) -> Array:
    """A vector env's rewards, as [count]."""
    if (array := as_numbers(rewards)) is None or not _is_one_each(array, count):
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
    if array is None or not _is_one_each(array, count):
        problem = f"{name} from step() must have the shape ({count},), but it is {quoted(flags)}"
        if array is None or array.ndim:
            raise EnvContractError(problem)
        notices.warn(f"{name} shape", problem, "It holds for every env; return one flag for each.")
        return np.full(count, _as_flag(flags, name, notices))
    for odd in array[(array != 0) & (array != 1)].tolist():
        _as_flag(odd, name, notices)
    return array.astype(bool).reshape(count)


def _is_one_each(array: Array, count: int) -> bool:
    return array.size == count and (count in array.shape or count == 1)


def as_reset_pair(returned: object, parts: str = "observation, info") -> tuple[Tree, Tree]:
    """What `reset()` returned. An old Gym env's observation may be a pair itself, so the info is looked at."""
    if type(returned) is tuple and len(returned) == 2 and type(returned[1]) is dict:
        return returned
    if not isinstance(returned, tuple | list) or len(returned) != 2 or isinstance(returned[1], numbers.Number):
        raise EnvContractError(
            f"reset() must return ({parts}), not {type(returned).__name__} {quoted(returned)}, as in the old Gym API"
        )
    return returned[0], returned[1]
