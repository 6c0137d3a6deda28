"""Between an env's spaces and a network's: encoding observations, and scaling actions."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from flowrl.errors import ConfigError


class ObservationEncoder:
    """Makes float32 arrays of observations: a Box as it is, a Discrete one-hot."""

    def __init__(self, space: gym.Space[Any]) -> None:
        if isinstance(space, gym.spaces.Discrete):
            shape: tuple[int, ...] = (int(space.n),)
        elif isinstance(space, gym.spaces.Box):
            shape = space.shape or (1,)
        else:
            raise ConfigError(
                f"observations must be a Box or a Discrete, but the env has {space}; "
                "wrap it in gymnasium.wrappers.FlattenObservation"
            )
        self.space = space
        self.encoded_space = gym.spaces.Box(-np.inf, np.inf, shape, np.float32)

    def encode(self, obs: Any) -> jax.Array:
        if isinstance(self.space, gym.spaces.Discrete):
            return jax.nn.one_hot(obs - int(self.space.start), int(self.space.n))
        encoded = jnp.asarray(obs, jnp.float32)
        return encoded if self.space.shape else encoded[..., None]


class ActionDecoder:
    """Makes the env's actions of a policy's, with the space's own dtype and shape.

    A Discrete action counts from 0. A Box action is a flat vector in which -1 and 1 stand for the bounds of
    each bounded dimension; it is clipped to the space.
    """

    def __init__(self, space: gym.Space[Any]) -> None:
        if not isinstance(space, gym.spaces.Discrete | gym.spaces.Box):
            raise ConfigError(f"actions must be a Box or a Discrete, but the env has {space}")
        self.space = space
        self.shape: tuple[int, ...] = ()
        if isinstance(space, gym.spaces.Box):
            self._low, self._high = space.low.ravel(), space.high.ravel()
            bounded = np.isfinite(self._low) & np.isfinite(self._high)
            low, high = np.where(bounded, self._low, -1.0), np.where(bounded, self._high, 1.0)
            self._middle, self._half_range = low / 2 + high / 2, high / 2 - low / 2
            self.shape = self._low.shape

    def decode(self, actions: NDArray[Any]) -> NDArray[Any]:
        """Takes and returns one action for each env."""
        space = self.space
        if isinstance(space, gym.spaces.Discrete):
            return np.add(actions, space.start, dtype=space.dtype, casting="unsafe")  # type: ignore[no-any-return]
        scaled = self._middle + actions * self._half_range
        if np.dtype(space.dtype).kind != "f":
            scaled = np.rint(scaled)
        clipped: NDArray[Any] = np.minimum(np.maximum(scaled, self._low), self._high)
        return clipped.astype(space.dtype).reshape(-1, *space.shape)
