"""`flowrl eval`."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from flowrl.cli.eval_games import evaluate_games
from flowrl.cli.saved_policy import make_parser
from flowrl.cli.video import FilmedEnv, filming
from flowrl.dataflow.context import derive_seed
from flowrl.envs.factory import EnvFactory
from flowrl.envs.layout import take_rows
from flowrl.envs.vector import VectorEnv
from flowrl.errors import ConfigError, check_count, printable
from flowrl.rollout.episodes import Episode
from flowrl.runs.checkpoints import find_checkpoint
from flowrl.runs.exported import ExportedPolicy, load_policy, policy_entry
from flowrl.runs.reports import summarize
from flowrl.runs.state import decode
from flowrl.runs.values import coerce


def run(arguments: Sequence[str]) -> None:
    parser = make_parser("eval", "Plays episodes with a run's policy, greedily, and prints their mean return.")
    parser.add_argument("--episodes", metavar="N", default=10, help="How many. Default: 10.")
    parser.add_argument("--sample", action="store_true", help="Explore as in training.")
    parser.add_argument("--seed", metavar="N", default=0, help="For the env and the samples. Default: 0.")
    parser.add_argument("--env", help="Another env with the same spaces: a Gymnasium id, or module:factory.")
    parser.add_argument("--env-kwargs", metavar="MAPPING", help="Other arguments for the env.")
    parser.add_argument("--max-episode-steps", metavar="N", default=100_000, help="Default: 100000.")
    parser.add_argument("--opponent", metavar="NAME", help="With many agents: a policy to play against, or random.")
    parser.add_argument("--video", metavar="FILE", type=pathlib.Path, help="Film the episodes, as MP4, WebM or GIF.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    given = parser.parse_args(arguments)
    for name, minimum in (("episodes", 1), ("max_episode_steps", 1), ("seed", 0)):
        flag = f"--{name.replace('_', '-')}"
        setattr(given, name, check_count("eval", flag, coerce(flag, getattr(given, name), int), minimum))
    checkpoint = find_checkpoint(given.run_dir, best=given.best)
    entries = list(checkpoint.summary["policies"].values())
    many_agents = bool(entries) and "agents" in entries[0]
    saved = entries[0] if many_agents else policy_entry(checkpoint, given.policy)
    file = checkpoint.path / saved["file"]
    saved = {key: decode(saved[key], []) for key in ("env", "env_kwargs", "env_params")}
    if given.env is not None:
        saved = {"env": given.env, "env_kwargs": {}, "env_params": {}}
    if saved["env"] is None:
        raise ConfigError("this run's env cannot be made again from its name; give it as --env module:factory")
    kwargs = saved["env_kwargs"] if given.env_kwargs is None else coerce("--env-kwargs", given.env_kwargs, Mapping)
    factory = EnvFactory(saved["env"], kwargs=kwargs, native_vector=False)
    camera: contextlib.AbstractContextManager[Callable[[Any], None]] = contextlib.nullcontext(lambda obs: None)
    if given.video is not None:
        factory = FilmedEnv(saved["env"], kwargs)
        camera = filming(factory, given.video.expanduser())
    if many_agents != (factory.agent_spaces is not None):
        raise ConfigError(f"{factory!r} has {'one agent' if many_agents else 'many agents'}, unlike the run's env")
    with camera as film:
        if many_agents:
            figures = evaluate_games(checkpoint, factory, saved["env_params"], given, film)
        else:
            figures = _evaluate(load_policy(file, seed=given.seed), factory, saved["env_params"], given, film)
    figures = {"episodes": given.episodes, "updates": checkpoint.summary["updates"], **figures}
    print(json.dumps(figures) if given.json else printable(_describe(figures)))
    if given.video is not None and not given.json:
        print(printable(f"Wrote {given.video}"))


def _evaluate(
    policy: ExportedPolicy,
    factory: EnvFactory,
    params: Mapping[str, Any],
    given: argparse.Namespace,
    film: Callable[[Any], None],
) -> dict[str, Any]:
    if given.opponent is not None:
        raise ConfigError(f"--opponent is for envs with many agents, and {factory!r} has one")
    if factory.spaces != (policy.observation_space, policy.action_space):
        raise ConfigError(f"{factory!r} has {factory.spaces}, which {policy!r} does not fit")
    with contextlib.closing(factory.make(1)) as env:
        for name, value in params.items():
            env.set_attribute(name, value)
        seeds = [derive_seed(given.seed, "eval", episode) // 4 for episode in range(given.episodes)]
        episodes = [_play(env, policy, seed, given.max_episode_steps, film, sample=given.sample) for seed in seeds]
    return {**summarize("episode", episodes), "updates": policy.updates}


def _describe(figures: Mapping[str, Any]) -> str:
    lines = [_SUMMARY.format_map(figures)]
    if "wins" in figures:
        lines.append("{wins} wins, {draws} draws, {losses} losses".format_map(figures))
    lines += [f"  {name.rpartition('/')[0]}: {value:.6g}" for name, value in figures.items() if "/" in name]
    return "\n".join(lines)


_SUMMARY = (
    "{episodes} episodes: mean return {episode_return_mean:.6g} ({episode_return_min:.6g} to "
    "{episode_return_max:.6g}), mean length {episode_length_mean:.6g}"
)


def _play(
    env: VectorEnv, policy: ExportedPolicy, seed: int, max_steps: int, film: Callable[[Any], None], *, sample: bool
) -> Episode:
    obs = env.layout.zeros(1)
    env.reset(seed, obs)
    policy.reset()
    total = reward = 0.0
    film(seen := take_rows(env.layout.view(obs), 0))
    for length in range(1, max_steps + 1):
        action = policy.act(seen, sample=sample, mask=env.masks.current, reward=reward)
        rewards, terminated, truncated = env.step(take_rows(action, np.newaxis), obs)
        film(seen := take_rows(env.layout.view(obs), 0))
        reward = float(rewards[0])
        total += reward
        if terminated[0] or truncated[0]:
            return Episode(total, length)
    logging.getLogger("flowrl").warning("an episode was cut off after %d steps", max_steps)
    return Episode(total, max_steps)
