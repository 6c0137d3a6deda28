"""CartPole and Pendulum without their velocities: small tasks that only a policy with memory can solve."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.envs.classic_control.pendulum import PendulumEnv

from flowrl.envs.spaces import Space
from flowrl.trees import Array

_CART_AND_POLE = slice(0, None, 2)
_COSINE_AND_SINE = slice(0, 2)


def cart_pole(**kwargs: Any) -> gym.Env:
    env = CartPoleEnv(**kwargs)
    return gym.wrappers.TransformObservation(env, *_keeping(_CART_AND_POLE, env.observation_space))


def cart_pole_vector(**kwargs: Any) -> gym.vector.VectorEnv:
    env = CartPoleVectorEnv(**kwargs)
    keep, space = _keeping(_CART_AND_POLE, env.single_observation_space)
    return gym.wrappers.vector.TransformObservation(env, keep, single_observation_space=space)


def pendulum(**kwargs: Any) -> gym.Env:
    env = PendulumEnv(**kwargs)
    return gym.wrappers.TransformObservation(env, *_keeping(_COSINE_AND_SINE, env.observation_space))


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


def _keeping(entries: slice, space: Space) -> tuple[Callable[[Array], Array], Space]:
    """What takes those entries of observations, and their space."""
    assert isinstance(space, gym.spaces.Box)
    return operator.itemgetter((..., entries)), gym.spaces.Box(space.low[entries], space.high[entries])
