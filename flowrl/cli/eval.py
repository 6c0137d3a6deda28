"""`flowrl eval`."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from flowrl.cli.arguments import path_argument
from flowrl.cli.evaluation.env import check_finite, choose_env, choose_wrappers, episode_seed, info_keys_of
from flowrl.cli.evaluation.multi_agent import MultiAgentEvaluation, count_outcomes
from flowrl.cli.evaluation.video import Film, FilmedEnv, filming
from flowrl.cli.saved_policy import make_parser
from flowrl.envs.factory import EnvFactory
from flowrl.envs.layout import take_rows
from flowrl.envs.vector import VectorEnv
from flowrl.errors import ConfigError, check_count, printable
from flowrl.rollout.episodes import Episode
from flowrl.runs.config.values import coerce
from flowrl.runs.export.exported import ExportedPolicy, load_policy, policy_entry
from flowrl.runs.reporting.summaries import Summarizer
from flowrl.runs.saving.checkpoints import find_checkpoint

logger = logging.getLogger("flowrl")


def run(arguments: Sequence[str]) -> None:
    given = _parse(arguments)
    checkpoint = find_checkpoint(given.run_dir, best=given.best)
    entries = list(checkpoint.summary["policies"].values())
    many_agents = bool(entries) and "agents" in entries[0]
    entry = entries[0] if many_agents else policy_entry(checkpoint, given.policy)
    env = choose_env(entry, given.env, given.env_kwargs)
    given.info_keys, flags = info_keys_of(checkpoint)
    wrappers = choose_wrappers(entry, given.wrappers)
    factory = EnvFactory(env.name, kwargs=env.kwargs, wrappers=wrappers, native_vector=False)
    camera: contextlib.AbstractContextManager[Film] = contextlib.nullcontext(lambda obs: None)
    if given.video is not None:
        factory = FilmedEnv(env.name, env.kwargs, wrappers)
        camera = filming(factory, given.video)
    if many_agents != (factory.agent_spaces is not None):
        raise ConfigError(f"{factory!r} has {'one agent' if many_agents else 'many agents'}, unlike the run's env")
    figures: dict[str, float | None] = {"episodes": given.episodes, "updates": checkpoint.summary["updates"]}
    with camera as film:
        if many_agents:
            played = MultiAgentEvaluation(checkpoint, factory, given, film).play_all(env.params)
        else:
            policy = load_policy(checkpoint.path / entry["file"], seed=given.seed)
            figures["updates"] = policy.updates
            played = _play_all(policy, factory, env.params, given, film)
    episodes, outcomes = [episode for episode, _ in played], dict[str, int]()
    if cut_off := sum(not ended for _, ended in played):
        logger.warning("%d of %d episodes were cut off after %d steps", cut_off, len(played), given.max_episode_steps)
    if given.opponent is not None:
        episodes, outcomes = count_outcomes(episodes, factory)
    summarizer = Summarizer(flags)
    figures |= summarizer.summarize("episode", list(map(summarizer.numeric, episodes)), given.info_keys) | outcomes
    print(json.dumps(figures) if given.json else printable(_describe(figures)))
    if given.video is not None and not given.json:
        print(printable(f"Wrote {given.video}"))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = make_parser("eval", "Plays episodes with a run's policy, greedily, and prints their mean return.")
    parser.add_argument("--episodes", metavar="N", default=10, help="How many. Default: 10.")
    parser.add_argument("--sample", action="store_true", help="Explore as in training.")
    parser.add_argument("--seed", metavar="N", default=0, help="For the env and the samples. Default: 0.")
    parser.add_argument("--env", help="Another env with the same spaces: a Gymnasium id, or module:factory.")
    parser.add_argument(
        "--env-kwargs", metavar="MAPPING", help="Keyword arguments for the env's constructor, merged over the run's."
    )
    parser.add_argument("--wrappers", metavar="TEXT", nargs="*", help="Wrappers as module:name, in place of the run's.")
    parser.add_argument("--max-episode-steps", metavar="N", default=100_000, help="Default: 100000.")
    parser.add_argument("--opponent", metavar="NAME", help="With many agents: a policy to play against, or random.")
    parser.add_argument("--video", metavar="FILE", type=path_argument, help="Film the episodes, as MP4, WebM or GIF.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    given = parser.parse_args(arguments)
    for name, minimum in (("episodes", 1), ("max_episode_steps", 1), ("seed", 0)):
        flag = f"--{name.replace('_', '-')}"
        setattr(given, name, check_count("eval", flag, coerce(flag, getattr(given, name), int), minimum))
    if given.env_kwargs is not None:
        given.env_kwargs = coerce("--env-kwargs", given.env_kwargs, Mapping)
    return given


def _describe(figures: Mapping[str, object]) -> str:
    lines = [_SUMMARY.format_map(figures)]
    if "wins" in figures:
        lines.append("{wins} wins, {draws} draws, {losses} losses".format_map(figures))
    others = {name.removesuffix("/episode_return_mean"): value for name, value in figures.items() if "/" in name}
    return "\n".join([*lines, *(f"  {name}: {value:.6g}" for name, value in others.items())])


_SUMMARY = (
    "{episodes} episodes: mean return {episode_return_mean:.6g} ({episode_return_min:.6g} to "
    "{episode_return_max:.6g}), mean length {episode_length_mean:.6g}"
)


def _play_all(
    policy: ExportedPolicy, factory: EnvFactory, params: Mapping[str, object], given: argparse.Namespace, film: Film
) -> list[tuple[Episode, bool]]:
    """Each episode, and whether it ended by itself."""
    if given.opponent is not None:
        raise ConfigError(f"--opponent is for envs with many agents, and {factory!r} has one")
    if factory.spaces != (policy.observation_space, policy.action_space):
        raise ConfigError(f"{factory!r} has {factory.spaces}, which {policy!r} does not fit")
    with contextlib.closing(factory.make(1)) as env:
        for name, value in {**factory.evaluation_params, **params}.items():
            env.set_attribute(name, value)
        return [_play(env, factory.label, policy, number, given, film) for number in range(given.episodes)]


def _play(
    env: VectorEnv, label: str, policy: ExportedPolicy, number: int, given: argparse.Namespace, film: Film
) -> tuple[Episode, bool]:
    obs = env.layout.zeros(1)
    env.reset(episode_seed(given.seed, number), obs)
    policy.reset()
    total = reward = 0.0
    film(seen := take_rows(env.layout.view(obs), 0))
    for length in range(1, given.max_episode_steps + 1):
        check_finite(label, "obs", seen)
        action = policy.act(seen, sample=given.sample, mask=env.masks.current, reward=reward)
        rewards, terminated, truncated = env.step(take_rows(action, np.newaxis), obs)
        film(seen := take_rows(env.layout.view(obs), 0))
        check_finite(label, "reward", reward := float(rewards[0]))
        total += reward
        if terminated[0] or truncated[0]:
            return Episode(total, length, info=env.final_info(0, given.info_keys)), True
    return Episode(total, given.max_episode_steps), False
