"""What can be wrong with an env, its spaces and the values that it returns, and how to mend each."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from flowrl.envs.layout import misfits
from flowrl.envs.masks import MASK_KEY, check_mask_size
from flowrl.envs.spaces import LEAF_KINDS, SUPPORTED, has_bounds, leaf_spaces, map_space
from flowrl.trees import named_leaves

MIGRATE = "Move it to Gymnasium's API, or wrap it in shimmy's GymV21CompatibilityV0."


class Fault(NamedTuple):
    """One thing that is wrong.

    Attributes:
        is_error: Whether training would fail or learn from wrong data. If not, this is advice.
        kind: What it has in common with the same fault at another step.
    """

    is_error: bool
    kind: str
    problem: str
    remedy: str


def error(kind: str, problem: str, remedy: str) -> Fault:
    return Fault(True, kind, problem, remedy)


def advice(kind: str, problem: str, remedy: str) -> Fault:
    return Fault(False, kind, problem, remedy)


def class_faults(env: Any) -> Iterator[Fault]:
    name = type(env).__name__
    if isinstance(env, gym.vector.VectorEnv):
        yield error("class", "the factory returns a vector env", "Give the factory a num_envs parameter.")
    elif any(base.__module__.partition(".")[0] == "gym" for base in type(env).__mro__):
        yield error("class", f"{name} is an env of the old Gym", MIGRATE)
    elif not isinstance(env, gym.Env):
        yield error("class", f"{name} is not a gymnasium.Env", "Return an instance of a subclass of gymnasium.Env.")


def space_faults(env: Any) -> Iterator[Fault]:
    for name in ("observation_space", "action_space"):
        space = getattr(env, name, None)
        if not isinstance(space, gym.Space):
            problem = f"the env has no {name}" if space is None else f"{name} is {space!r}, not a Gymnasium space"
            yield error(name, problem, f"Set self.{name} in __init__, to one of gymnasium.spaces.")
            continue
        leaves = leaf_spaces(space, name)
        for path, leaf in leaves or [(name, space)]:
            if not isinstance(leaf, LEAF_KINDS):
                yield error(path, f"{path} is {leaf}, which flowrl cannot take", f"Convert it to {SUPPORTED}.")
            elif (
                name == "action_space"
                and isinstance(leaf, gym.spaces.Box)
                and not has_bounds(leaf.low, leaf.high).all()
            ):
                remedy = "Give it finite bounds: actions are scaled to them, and SAC, DDPG and TD3 need them."
                yield advice(path, f"{path} is unbounded", remedy)


def observed_mask_faults(observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> Iterator[Fault]:
    if isinstance(observation_space, gym.spaces.Dict) and MASK_KEY in observation_space.spaces:
        shapes = [leaf.shape for _, leaf in leaf_spaces(observation_space[MASK_KEY])]
        remedy = "Make it a vector with a 0 or 1 for each option, or give it another key."
        if any(len(shape) != 1 for shape in shapes):
            yield error("mask", f"obs['action_mask'] is {observation_space[MASK_KEY]}, not a vector", remedy)
            return
        try:
            check_mask_size(sum(shape[0] for shape in shapes), action_space, "obs['action_mask']")
        except ValueError as misfit:
            yield error("mask", str(misfit), remedy)


def observation_faults(space: gym.Space[Any], obs: Any) -> Iterator[Fault]:
    wrong = list(misfits(space, obs))
    for misfit in wrong:
        yield error(misfit.split()[0], misfit, "Change the observation or observation_space, so that they agree.")
    if wrong:
        return
    if isinstance(space, gym.spaces.Dict) and (extra := obs.keys() - space.keys()):
        problem = f"obs has keys that its space lacks: {', '.join(sorted(map(str, extra)))}"
        yield advice("extra keys", problem, "The policy never sees them; add them to observation_space if it should.")
    values = named_leaves(map_space(lambda _, leaf: np.asarray(leaf), space, obs))
    for (path, leaf), (_, value) in zip(leaf_spaces(space, "obs"), values, strict=True):
        yield from _leaf_faults(path, leaf, value)


def _leaf_faults(path: str, space: Any, value: Any) -> Iterator[Fault]:
    if value.dtype.kind not in "biuf":
        yield error(f"{path} dtype", f"{path} holds {value.dtype} values", f"Return numbers of type {space.dtype}.")
        return
    if not np.isfinite(value).all():
        yield error(f"{path} NaN", f"{path} holds a NaN or an infinity", "Find what overflows or divides by 0.")
        return
    if value.dtype.kind == "f" and space.dtype.kind != "f" and (value != np.rint(value)).any():
        problem = f"{path} holds fractions, which its space's {space.dtype} would cut off"
        yield error(f"{path} fractions", problem, "Make the space a Box of float32.")
    elif isinstance(space, gym.spaces.Box) and value.dtype != space.dtype:
        problem = f"{path} is {value.dtype}, but its space is {space.dtype}"
        yield advice(f"{path} dtype", problem, f"flowrl casts it; return np.asarray(..., np.{space.dtype}) yourself.")
    low, high = bounds(space)
    compared = value.astype(space.dtype) if space.dtype.kind == "f" else value  # A bound may round as the value does.
    if (outside := np.asarray((compared < low) | (compared > high))).any():
        at = tuple(np.argwhere(outside)[0].tolist())
        limits = " to ".join(f"{np.broadcast_to(bound, value.shape)[at]:g}" for bound in (low, high))
        problem = f"{path}{list(at) if at else ''} is {value[at]:g}, outside its space's range of {limits}"
        yield error(f"{path} range", problem, "Widen the space, or clip the observation.")
    is_image = value.ndim >= 2 and sorted(value.shape)[-2] >= 16
    if is_image and space.dtype.kind == "f" and value.min() >= 0 and (np.all(high == 255) or 32 < value.max() <= 255):
        remedy = "Make it uint8, which is scaled for the network and takes a quarter of the memory, or divide by 255."
        yield advice(f"{path} image", f"{path} looks like an image of floats from 0 to 255", remedy)


def bounds(space: Any) -> tuple[Any, Any]:
    if isinstance(space, gym.spaces.Box):
        return space.low, space.high
    if isinstance(space, gym.spaces.MultiBinary):
        return 0, 1
    return space.start, space.start + (space.n if isinstance(space, gym.spaces.Discrete) else space.nvec) - 1


def reward_faults(reward: Any) -> Iterator[Fault]:
    number = np.asarray(reward)[()] if getattr(reward, "shape", None) == () else reward
    if not isinstance(number, numbers.Real | np.bool_):
        yield error("reward", f"the reward is {reward!r}, not a single number", "Return float(reward).")
    elif not np.isfinite(float(number)):
        yield error("reward NaN", f"the reward is {reward}", "Find what overflows or divides by 0.")


def flag_faults(name: str, flag: Any) -> Iterator[Fault]:
    if not isinstance(flag, bool | np.bool_):
        usable = getattr(flag, "shape", ()) == () and not isinstance(flag, str | Mapping) and flag in (0, 1)
        yield Fault(not usable, name, f"{name} is {flag!r}, not a bool", f"Return bool({name}).")


def info_faults(info: Any) -> Iterator[Fault]:
    if not isinstance(info, Mapping):
        yield error("info", f"info is {info!r}, not a dict", "Return {} if there is nothing to tell.")
        return
    parts = [part for _, part in named_leaves(info.get(MASK_KEY)) if part is not None]
    if not all(np.isin(part, (0, 1)).all() for part in parts):
        remedy = "Give 1 for an allowed action and 0 for any other, not indices or logits."
        yield error("mask values", "info['action_mask'] holds values other than 0 and 1", remedy)
