"""The bounds that a policy's weights depend on. Logs and an env may state other ones for the same values."""

from __future__ import annotations

from collections.abc import Mapping

import gymnasium as gym
import numpy as np

from flowrl.envs.factory import Spaces
from flowrl.envs.spaces import LeafSpace, bounds, has_bounds, leaf_spaces
from flowrl.errors import ConfigError
from flowrl.policies.encoding.observations import image_shape, pixel_divisor
from flowrl.trees import Array


def units_of(spaces: Spaces) -> dict[str, str]:
    """How each field is scaled for a network, in words that a checkpoint can keep and a message can show."""
    units = {path: _range(leaf) for path, leaf in leaf_spaces(spaces.action_space, "actions")}
    for path, leaf in leaf_spaces(spaces.observation_space, "observations"):
        if not isinstance(leaf, gym.spaces.Box):
            units[path] = _range(leaf)
        elif image_shape(leaf) is not None:
            units[path] = f"as pixels that are divided by {pixel_divisor(leaf):g}"
    return units


def check_units(saved: Mapping[str, str], spaces: Spaces) -> None:
    """Raises `ConfigError` if weights that were learned in the saved units would act differently in these spaces."""
    for path, own in units_of(spaces).items():
        if saved.get(path, own) != own:
            raise ConfigError(
                f"the saved policy learned {path} {saved[path]}, and this run has them {own}, so the same weights "
                "would give other actions; train on the dataset anew, with this run's env as --env"
            )


def other_action_bounds(logged: Spaces, env: Spaces) -> str | None:
    """Names the first action for which logs state other bounds than an env that they fit, as rescaled ones would."""
    for (path, own), (_, other) in zip(leaf_spaces(logged[1], "actions"), leaf_spaces(env[1]), strict=True):
        if has_bounds(*bounds(own)).all() and _range(own) != _range(other):
            return f"{path} {_range(own)}, and the env has them {_range(other)}"
    return None


def _range(leaf: LeafSpace) -> str:
    low, high = np.broadcast_arrays(*bounds(leaf))
    bounded = has_bounds(low, high)
    return f"from {_listed(np.where(bounded, low, -np.inf))} to {_listed(np.where(bounded, high, np.inf))}"


def _listed(values: Array) -> str:
    """As float32, so that the same bound is the same text in a Box of either precision."""
    texts = [str(value).removesuffix(".0") for value in values.astype(np.float32).ravel() + np.float32(0)]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
