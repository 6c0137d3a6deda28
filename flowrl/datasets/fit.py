"""Whether what was logged in one pair of spaces can stand for another pair."""

from __future__ import annotations

import gymnasium as gym
import numpy as np

from flowrl.envs.factory import Spaces
from flowrl.envs.spaces import LeafSpace, Space, bounds, leaf_spaces, parts_of


def spaces_misfit(logged: Spaces, wanted: Spaces) -> str | None:
    """Names the first field that differs in its keys, kind, shape or choices, or returns None.

    The bounds and dtypes of Boxes may differ, since logs seldom know the bounds of their observations.
    """
    return _misfit("observations", logged[0], wanted[0]) or _misfit("actions", logged[1], wanted[1])


def playing_misfit(policy: Spaces, env: Spaces) -> str | None:
    """Names the first field that keeps a saved policy from playing in an env, or returns None.

    A saved policy scales by its own bounds. So the env's may differ, as long as each takes all that the other gives.
    """
    if misfit := spaces_misfit(policy, env):
        return misfit
    for (path, own), (_, given) in zip(leaf_spaces(policy[0], "observations"), leaf_spaces(env[0]), strict=True):
        if own.dtype.kind != "f" and not _takes_all(own, given):
            return f"{path} are {own}, which cannot hold all of {given}"
    for (path, own), (_, taken) in zip(leaf_spaces(policy[1], "actions"), leaf_spaces(env[1]), strict=True):
        if not _takes_all(taken, own):
            return f"{path} are {own}, which do not all lie in {taken}"
    return None


def _takes_all(outer: LeafSpace, inner: LeafSpace) -> bool:
    if outer == inner:
        return True
    (low, high), (least, most) = bounds(outer), bounds(inner)
    if least.dtype.kind == "f":
        if low.dtype.kind != "f":
            return False
        with np.errstate(over="ignore"):  # The same bound may have been rounded to either precision.
            low, high, least, most = (bound.astype(np.float32) for bound in (low, high, least, most))
    return bool((low <= least).all() and (most <= high).all())


def _misfit(path: str, logged: Space, wanted: Space) -> str | None:
    own, other = parts_of(logged), parts_of(wanted)
    if own is not None and other is not None and own.keys() == other.keys():
        parts = dict(other.items())
        return next(filter(None, (_misfit(f"{path}/{key}", part, parts[key]) for key, part in own.items())), None)
    return None if _alike(logged, wanted) else f"{path} are {logged}, not {wanted}"


def _alike(logged: Space, wanted: Space) -> bool:
    if isinstance(logged, gym.spaces.Box) and isinstance(wanted, gym.spaces.Box):
        # Only a uint8 Box is taken for pixels, so the two would be scaled differently.
        return logged.shape == wanted.shape and (logged.dtype == np.uint8) == (wanted.dtype == np.uint8)
    choices = gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary
    if not (isinstance(logged, choices) and isinstance(wanted, choices) and logged.shape == wanted.shape):
        return False
    return type(logged) is type(wanted) and all(map(np.array_equal, bounds(logged), bounds(wanted)))
