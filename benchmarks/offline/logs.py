"""The datasets of the offline benchmarks, played by scripted policies and written by plain Minari.

    python benchmarks/offline/logs.py NAME

The dataset's id is `NAME-v0`, under MINARI_DATASETS_PATH.
"""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

Script = Callable[[np.ndarray, np.random.Generator], Any]


def balance(obs: np.ndarray, rng: np.random.Generator) -> int:
    """Pushes CartPole's cart under the pole."""
    return int(obs @ [0.1, 0.5, 10.0, 2.0] > 0)


def topple(obs: np.ndarray, rng: np.random.Generator) -> int:
    """Does the opposite 80% of the time."""
    return balance(obs, rng) ^ int(rng.random() < 0.8)


def swing_up(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Pumps the pendulum to the energy of the upright position, and catches it there."""
    cos, sin, speed = map(float, obs)
    if cos > 0.9:
        torque = -10 * math.atan2(sin, cos) - 2 * speed
    else:
        torque = 15 * (1 - cos) - speed**2 / 2
        torque *= math.copysign(1, speed)
    return np.clip([torque], -2, 2).astype(np.float32)


def flail(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.uniform(-2, 2, 1).astype(np.float32)


def rock(obs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Pushes the mountain car the way that it is going."""
    return np.float32([1 if obs[1] > 0 else -1])


class Part(NamedTuple):
    """Episodes of one script, until there are enough of them and enough steps."""

    script: Script
    episodes: int = 0
    steps: int = 0


LOGS = {
    "cartpole-expert": ("CartPole-v1", [Part(balance, episodes=50)]),
    "cartpole-mixed": ("CartPole-v1", [Part(balance, episodes=10), Part(topple, steps=15_000)]),
    "pendulum-mixed": ("Pendulum-v1", [Part(swing_up, episodes=50), Part(flail, episodes=150)]),
    "mountaincar-expert": ("MountainCarContinuous-v0", [Part(rock, episodes=20)]),
}


def play(env: gym.Env[Any, Any], script: Script, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """One episode, under Minari's names."""
    obs, _ = env.reset(seed=int(rng.integers(2**31)))
    observations, steps = [obs], []
    while not steps or not any(steps[-1][2:]):
        obs, reward, terminated, truncated, _ = env.step(action := script(obs, rng))
        observations.append(obs)
        steps.append((action, reward, terminated, truncated))
    names = ("actions", "rewards", "terminations", "truncations")
    return {
        "observations": np.array(observations),
        **dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True)),
    }


def write(name: str) -> str:
    """Writes the dataset, and returns its id."""
    import minari
    from minari.data_collector import EpisodeBuffer

    env_id, parts = LOGS[name]
    env, rng, episodes = gym.make(env_id), np.random.default_rng(0), []
    for part in parts:
        own, steps = [], 0
        while len(own) < part.episodes or steps < part.steps:
            own.append(play(env, part.script, rng))
            steps += len(own[-1]["rewards"])
        mean = np.mean([episode["rewards"].sum() for episode in own])
        print(f"{name}: {len(own)} episodes of {part.script.__name__}, {steps:,} steps, mean return {mean:.0f}")
        episodes += [EpisodeBuffer(**episode) for episode in own]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Minari asks for an author and the like.
        minari.create_dataset_from_buffers(f"{name}-v0", episodes, env=env)
    return f"{name}-v0"


if __name__ == "__main__":
    print(write(sys.argv[1]))
