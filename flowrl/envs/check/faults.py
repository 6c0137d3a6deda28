"""What can be wrong with an env, its spaces and the values that it returns, and how to mend each.

These rules are stricter than those of training, which lets through whatever it can take without loss.

The errors are: an exception; the old Gym API; a missing or unsupported space; an observation with the wrong keys or
shape, or outside its space; a NaN; a reward that is not one number; a flag that is not true or false; a bad mask; and
a factory that cannot be sent to workers, or that returns one instance twice.

Advice is given for: an observation with another dtype or extra keys; flags given as 0 and 1; a seed that does not
repeat an episode; an episode that does not end; images as floats from 0 to 255; unbounded actions; a wrapper that
normalizes or rescales; and a turn-based env whose rewards do not add up.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from flowrl.envs.masks import MASK_KEY, check_mask_size
from flowrl.envs.multi_agent import AgentStep
from flowrl.envs.spaces import (
    LEAF_KINDS,
    SUPPORTED,
    LeafSpace,
    Space,
    bounds,
    has_bounds,
    leaf_arrays,
    leaf_spaces,
    misfits,
)
from flowrl.trees import Array


class Fault(NamedTuple):
    """One thing that is wrong.

    Attributes:
        is_error: Whether training would fail or learn from wrong data. If not, this is advice.
        kind: What it has in common with the same fault at another step.
        is_fatal: Whether it stands in the way of finding more.
    """

    is_error: bool
    kind: str
    problem: str
    remedy: str
    is_fatal: bool = False


def error(kind: str, problem: str, remedy: str) -> Fault:
    return Fault(True, kind, problem, remedy, is_fatal=True)


def advice(kind: str, problem: str, remedy: str) -> Fault:
    return Fault(False, kind, problem, remedy)


def space_faults(env: object, remedy_for_none: str) -> Iterator[Fault]:
    for name in ("observation_space", "action_space"):
        space = getattr(env, name, None)
        if not isinstance(space, gym.Space):
            problem = f"the env has no {name}" if space is None else f"{name} is {space!r}, not a Gymnasium space"
            yield error(name, problem, remedy_for_none.format(name=name))
            continue
        leaves = leaf_spaces(space, name)
        for path, leaf in leaves or [(name, space)]:
            if not isinstance(leaf, LEAF_KINDS):
                yield error(path, f"{path} is {leaf}, which flowrl cannot take", f"Convert it to {SUPPORTED}.")
            elif name == "action_space" and not has_bounds(*bounds(leaf)).all():
                remedy = "Give it finite bounds: actions are scaled to them, and SAC, DDPG and TD3 need them."
                yield advice(path, f"{path} is unbounded", remedy)


def observed_mask_faults(observation_space: Space, action_space: Space) -> Iterator[Fault]:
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


def step_faults(space: Space, step: AgentStep) -> Iterator[Fault]:
    """The faults of what one agent was given, whose observation space is `space`."""
    yield from _reward_faults(step.reward)
    yield from _flag_faults("terminated", step.terminated)
    yield from _flag_faults("truncated", step.truncated)
    for path, misfit in (wrong := list(misfits(space, step.obs))):
        yield error(path, misfit, "Change the observation or observation_space, so that they agree.")
    if not wrong:
        for (path, leaf), value in zip(leaf_spaces(space, "obs"), leaf_arrays(space, step.obs), strict=True):
            yield from _leaf_faults(path, leaf, value)
    if not isinstance(step.info, Mapping):
        yield error("info", f"info is {step.info!r}, not a dict", "Return {} if there is nothing to tell.")


def _leaf_faults(path: str, space: LeafSpace, value: Array) -> Iterator[Fault]:
    dtype = np.dtype(space.dtype)
    if value.dtype.kind not in "biuf":
        yield error(f"{path} dtype", f"{path} holds {value.dtype} values", f"Return numbers of type {dtype}.")
        return
    if not np.isfinite(value).all():
        yield error(f"{path} NaN", f"{path} holds a NaN or an infinity", "Find what overflows or divides by 0.")
        return
    if value.dtype.kind == "f" and dtype.kind != "f" and (value != np.rint(value)).any():
        problem = f"{path} holds fractions, which its space's {dtype} would cut off"
        yield error(f"{path} fractions", problem, "Make the space a Box of float32.")
    elif isinstance(space, gym.spaces.Box) and value.dtype != dtype:
        problem = f"{path} is {value.dtype}, but its space is {dtype}"
        yield advice(f"{path} dtype", problem, f"flowrl casts it; return np.asarray(..., np.{dtype}) yourself.")
    low, high = bounds(space)
    compared = value.astype(dtype) if dtype.kind == "f" else value  # A bound may round as the value does.
    if (outside := np.asarray((compared < low) | (compared > high))).any():
        at = tuple(np.argwhere(outside)[0].tolist())
        limits = " to ".join(f"{np.broadcast_to(bound, value.shape)[at]:g}" for bound in (low, high))
        problem = f"{path}{list(at) if at else ''} is {value[at]:g}, outside its space's range of {limits}"
        yield Fault(True, f"{path} range", problem, "Widen the space, or clip the observation.")
    is_image = value.ndim >= 2 and sorted(value.shape)[-2] >= 16
    if is_image and dtype.kind == "f" and value.min() >= 0 and (np.all(high == 255) or 32 < value.max() <= 255):
        remedy = "Make it uint8, which is scaled for the network and takes a quarter of the memory, or divide by 255."
        yield advice(f"{path} image", f"{path} looks like an image of floats from 0 to 255", remedy)


def _reward_faults(reward: object) -> Iterator[Fault]:
    number = np.asarray(reward)[()] if getattr(reward, "shape", None) == () else reward
    if not isinstance(number, numbers.Real | np.bool_):
        yield error("reward", f"the reward is {reward!r}, not a single number", "Return float(reward).")
    elif not np.isfinite(float(number)):
        yield error("reward NaN", f"the reward is {reward}", "Find what overflows or divides by 0.")


def _flag_faults(name: str, flag: object) -> Iterator[Fault]:
    if not isinstance(flag, bool | np.bool_):
        usable = getattr(flag, "shape", ()) == () and not isinstance(flag, str | Mapping) and flag in (0, 1)
        yield (advice if usable else error)(name, f"{name} is {flag!r}, not a bool", f"Return bool({name}).")
