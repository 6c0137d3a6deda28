"""`flowrl record`."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Sequence

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from flowrl.cli.evaluation.env import choose_env, choose_wrappers
from flowrl.cli.evaluation.playing import Step, make_playing_parser, parse_playing, play_all, warn_of_cut_off
from flowrl.datasets.episodes import StoredEpisode
from flowrl.datasets.writer import DatasetWriter
from flowrl.envs.factory import EnvFactory
from flowrl.errors import ConfigError, printable
from flowrl.rollout.episodes import Episode
from flowrl.runs.export.exported import load_policy, policy_entry
from flowrl.runs.saving.checkpoints import find_checkpoint
from flowrl.trees import Tree, map_leaves

logger = logging.getLogger("flowrl")

DESCRIPTION = (
    "Plays episodes with a run's policy, as `flowrl eval` does, and writes them as a Minari dataset. It stores the "
    "env's own observations, rewards and action masks, and the actions as the env got them. An episode that is cut "
    "off is marked as truncated. After Ctrl-C or an error, the dataset holds the episodes that were finished."
)


def run(arguments: Sequence[str]) -> None:
    parser = make_playing_parser("record", DESCRIPTION)
    parser.add_argument(
        "dataset",
        metavar="DATASET_ID",
        help="A new Minari id, such as cartpole/expert-v0, or a new folder. An existing dataset is never overwritten.",
    )
    given = parse_playing("record", parser, arguments)
    checkpoint = find_checkpoint(given.run_dir, best=given.best)
    if any("agents" in entry for entry in checkpoint.summary["policies"].values()):
        raise ConfigError(f"{given.run_dir} is a run with many agents, and a dataset holds the episodes of one")
    entry = policy_entry(checkpoint, given.policy)
    env, wrappers = choose_env(entry, given.env, given.env_kwargs), choose_wrappers(entry, given.wrappers)
    factory = EnvFactory(env.name, kwargs=env.kwargs, wrappers=wrappers, native_vector=False)
    if factory.agent_spaces is not None:
        raise ConfigError(f"{factory!r} has many agents, unlike the run's env")
    policy = load_policy(checkpoint.path / entry["file"], seed=given.seed)
    how = "exploring" if given.sample else "greedily"
    writer = DatasetWriter(
        given.dataset,
        factory.spaces,
        env_spec=None if env.params else _spec(factory),
        description=f"Episodes of {factory.label}, played {how} by a flowrl policy after {policy.updates} updates.",
    )
    steps: list[Step] = []
    played: list[tuple[Episode, bool]] = []
    try:
        with writer:
            for one in play_all(policy, factory, env.params, given, steps.append):
                writer.add(_stored(steps))
                steps.clear()
                played.append(one)
    finally:
        if 0 < writer.episodes < given.episodes and writer.path.exists():
            logger.warning("%s has the %d episodes that were finished", writer.path, writer.episodes)
    warn_of_cut_off(played, given.max_episode_steps)
    mean = np.mean([episode.total_reward for episode, _ in played])
    print(
        printable(f"Wrote {writer.episodes} episodes of {writer.steps} steps, mean return {mean:.6g}, to {writer.path}")
    )


def _spec(factory: EnvFactory) -> EnvSpec | None:
    """What lets Minari's users make the env again, unless it would give them another."""
    if not isinstance(factory.maker, EnvSpec) or factory.wrappers or factory.only_vector or factory.evaluation_params:
        return None
    env = factory.make_single(0, 0)
    assert isinstance(env, gym.Env)
    with contextlib.closing(env), contextlib.suppress(TypeError, ValueError):  # JSON cannot hold every argument.
        if env.spec is not None and env.spec.to_json():
            # flowrl turns Gymnasium's checker off, and Minari combines only datasets whose specs are equal.
            return dataclasses.replace(env.spec, disable_env_checker=factory.maker.disable_env_checker)
    return None


def _stored(steps: Sequence[Step]) -> StoredEpisode:
    """An episode that was cut off counts as truncated, as Minari's users expect one of the two flags."""

    def stacked(trees: Sequence[Tree]) -> Tree:
        return map_leaves(lambda *leaves: np.stack(leaves), *trees)

    obs, masks, *rest = zip(*steps, strict=True)
    actions, rewards, terminations, truncations = (stacked(field[1:]) for field in rest)
    truncations[-1] |= not terminations[-1]
    return StoredEpisode(
        stacked(obs), actions, rewards, terminations, truncations, None if masks[0] is None else np.stack(masks)
    )
