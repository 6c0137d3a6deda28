"""`flowrl eval`."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowrl.cli.saved_policy import find_policy, make_parser
from flowrl.dataflow.context import derive_seed
from flowrl.envs.factory import EnvFactory
from flowrl.envs.layout import take_rows
from flowrl.envs.vector import VectorEnv
from flowrl.errors import ConfigError, check_count
from flowrl.rollout.episodes import Episode
from flowrl.runs.exported import ExportedPolicy, load_policy
from flowrl.runs.reports import summarize
from flowrl.runs.values import coerce


def run(arguments: Sequence[str]) -> None:
    parser = make_parser("eval", "Plays episodes with a run's policy, greedily, and prints their mean return.")
    parser.add_argument("--episodes", metavar="N", type=int, default=10, help="How many. Default: 10.")
    parser.add_argument("--sample", action="store_true", help="Explore as in training.")
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="For the env and the samples. Default: 0.")
    parser.add_argument("--env", help="Another env with the same spaces: a Gymnasium id, or module:factory.")
    parser.add_argument("--env-kwargs", metavar="MAPPING", help="Other arguments for the env.")
    parser.add_argument("--max-episode-steps", metavar="N", type=int, default=100_000, help="Default: 100000.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    given = parser.parse_args(arguments)
    for name, minimum in (("episodes", 1), ("max_episode_steps", 1), ("seed", 0)):
        check_count("eval", f"--{name.replace('_', '-')}", getattr(given, name), minimum)
    file, saved = find_policy(given)
    if given.env is not None:
        saved = {"env": given.env, "env_kwargs": {}, "env_params": {}}
    if saved["env"] is None:
        raise ConfigError("this run's env cannot be made again from its name; give it as --env module:factory")
    kwargs = saved["env_kwargs"] if given.env_kwargs is None else coerce("--env-kwargs", given.env_kwargs, Mapping)
    factory, policy = EnvFactory(saved["env"], kwargs=kwargs, native_vector=False), load_policy(file, seed=given.seed)
    if factory.spaces != (policy.observation_space, policy.action_space):
        raise ConfigError(f"{factory!r} has {factory.spaces}, which {policy!r} does not fit")

    with contextlib.closing(factory.make(1)) as env:
        for name, value in saved["env_params"].items():
            env.set_attribute(name, value)
        seeds = [derive_seed(given.seed, "eval", episode) // 4 for episode in range(given.episodes)]
        episodes = [_play(env, policy, seed, given.max_episode_steps, sample=given.sample) for seed in seeds]
    figures: dict[str, Any] = {"episodes": len(episodes), **summarize("episode", episodes), "updates": policy.updates}
    print(json.dumps(figures) if given.json else _SUMMARY.format(**figures))


_SUMMARY = (
    "{episodes} episodes: mean return {episode_return_mean:.6g} ({episode_return_min:.6g} to "
    "{episode_return_max:.6g}), mean length {episode_length_mean:.6g}"
)


def _play(env: VectorEnv, policy: ExportedPolicy, seed: int, max_steps: int, *, sample: bool) -> Episode:
    obs = env.layout.zeros(1)
    env.reset(seed, obs)
    policy.reset()
    total = reward = 0.0
    for length in range(1, max_steps + 1):
        action = policy.act(take_rows(env.layout.view(obs), 0), sample=sample, mask=env.masks.current, reward=reward)
        rewards, terminated, truncated = env.step(take_rows(action, np.newaxis), obs)
        reward = float(rewards[0])
        total += reward
        if terminated[0] or truncated[0]:
            return Episode(total, length)
    logging.getLogger("flowrl").warning("an episode was cut off after %d steps", max_steps)
    return Episode(total, max_steps)
