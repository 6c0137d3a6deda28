"""Whether what was logged in one pair of spaces can stand for another pair."""

from __future__ import annotations

import gymnasium as gym
import numpy as np

from flowrl.envs.factory import Spaces
from flowrl.envs.spaces import Space, bounds, parts_of


def spaces_misfit(logged: Spaces, wanted: Spaces) -> str | None:
    """Names the first field that differs in its keys, kind, shape or choices, or returns None.

    The bounds and dtypes of Boxes may differ, since logs seldom know the bounds of their observations.
    """
    return _misfit("observations", logged[0], wanted[0]) or _misfit("actions", logged[1], wanted[1])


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
