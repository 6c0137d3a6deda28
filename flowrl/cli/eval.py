"""`flowrl eval`."""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Mapping, Sequence

from flowrl.cli.arguments import path_argument
from flowrl.cli.evaluation.env import choose_env, choose_wrappers, info_keys_of
from flowrl.cli.evaluation.multi_agent import MultiAgentEvaluation, count_outcomes
from flowrl.cli.evaluation.playing import make_playing_parser, parse_playing, play_all, warn_of_cut_off
from flowrl.cli.evaluation.video import Film, FilmedEnv, filming
from flowrl.envs.factory import EnvFactory
from flowrl.errors import ConfigError, printable
from flowrl.runs.export.exported import load_policy, policy_entry
from flowrl.runs.reporting.summaries import Summarizer
from flowrl.runs.saving.checkpoints import find_checkpoint

DESCRIPTION = (
    "Plays episodes with a run's policy, and prints their return, their length and the run's info keys. By default it "
    "acts greedily, with the newest checkpoint, in the run's env with its arguments, wrappers and env parameters. "
    "With many agents, an episode's return is the sum over the agents of trainable policies, as in training."
)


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
    if given.opponent is not None and not many_agents:
        raise ConfigError(f"--opponent is for envs with many agents, and {factory!r} has one")
    figures: dict[str, float | None] = {"episodes": given.episodes, "updates": checkpoint.summary["updates"]}
    with camera as film:
        if many_agents:
            played = MultiAgentEvaluation(checkpoint, factory, given, film).play_all(env.params)
        else:
            policy = load_policy(checkpoint.path / entry["file"], seed=given.seed)
            figures["updates"] = policy.updates
            played = list(play_all(policy, factory, env.params, given, lambda step: film(step.obs)))
    episodes, outcomes = [episode for episode, _ in played], dict[str, int]()
    warn_of_cut_off(played, given.max_episode_steps)
    if given.opponent is not None:
        episodes, outcomes = count_outcomes(episodes, factory)
    summarizer = Summarizer(flags)
    figures |= summarizer.summarize("episode", list(map(summarizer.numeric, episodes)), given.info_keys) | outcomes
    print(json.dumps(figures) if given.json else printable(_describe(figures)))
    if given.video is not None and not given.json:
        print(printable(f"Wrote {given.video}"))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = make_playing_parser("eval", DESCRIPTION)
    parser.add_argument(
        "--opponent",
        metavar="NAME",
        help="In an env with many agents, play against this policy, or against `random`, from each seat in turn, and "
        "count wins, draws and losses. In an env without chance, add --sample, or the same games repeat.",
    )
    parser.add_argument(
        "--video",
        metavar="FILE",
        type=path_argument,
        help="Film the episodes into one .mp4, .webm or .gif file, at the env's render_fps. This needs the video "
        "extra. The env is made with render_mode='rgb_array', and its render() must return a uint8 array of shape "
        "(height, width, 3). An Atari game is shown small and grey, as the policy sees it.",
    )
    parser.add_argument("--json", action="store_true", help="Print the figures as one JSON object.")
    return parse_playing("eval", parser, arguments)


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
