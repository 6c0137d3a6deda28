"""CartPole and Pendulum without their velocities: small tasks that only a policy with memory can solve."""

from __future__ import annotations

import dataclasses
from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.envs.classic_control.pendulum import PendulumEnv
from gymnasium.vector.utils import batch_space

from flowrl.envs.spaces import Space
from flowrl.trees import Array

_CART_AND_POLE = slice(0, None, 2)
_COSINE_AND_SINE = slice(0, 2)


class _Keep(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, kept: slice) -> None:
        super().__init__(env)
        self._kept = kept
        self.observation_space = _part_of(env.observation_space, kept)

    def observation(self, observation: Array) -> Array:
        return observation[self._kept]


class _KeepInVector(gym.vector.VectorObservationWrapper):
    def __init__(self, env: gym.vector.VectorEnv, kept: slice) -> None:
        super().__init__(env)
        self._kept = kept
        self.single_observation_space = _part_of(env.single_observation_space, kept)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)

    def observations(self, observations: Array) -> Array:
        return observations[:, self._kept]


def cart_pole(**kwargs: Any) -> gym.Env:
    return _Keep(CartPoleEnv(**kwargs), _CART_AND_POLE)


def cart_pole_vector(**kwargs: Any) -> gym.vector.VectorEnv:
    return _KeepInVector(CartPoleVectorEnv(**kwargs), _CART_AND_POLE)


def pendulum(**kwargs: Any) -> gym.Env:
    return _Keep(PendulumEnv(**kwargs), _COSINE_AND_SINE)


def register() -> None:
    """Adds the two ids to Gymnasium's registry, with the time limits of the envs that they come from."""
    for name, entry_point, vector_entry_point in (
        ("CartPole", f"{__name__}:cart_pole", f"{__name__}:cart_pole_vector"),
        ("Pendulum", f"{__name__}:pendulum", None),
    ):
        if (env_id := f"flowrl/{name}NoVelocity-v1") not in gym.registry:
            gym.registry[env_id] = dataclasses.replace(
                gym.spec(f"{name}-v1"), id=env_id, entry_point=entry_point, vector_entry_point=vector_entry_point
            )


def _part_of(space: Space, kept: slice) -> gym.spaces.Box:
    assert isinstance(space, gym.spaces.Box)
    return gym.spaces.Box(space.low[kept], space.high[kept], dtype=space.dtype)
