"""Plays episodes with one agent's saved policy, for `flowrl eval` and `flowrl record`, and reads their shared flags."""

from __future__ import annotations

import argparse
import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from flowrl.cli.arguments import Parser
from flowrl.cli.evaluation.env import check_finite, episode_seed
from flowrl.cli.evaluation.saved_policy import make_parser
from flowrl.datasets.fit import playing_misfit
from flowrl.envs.factory import EnvFactory, Spaces
from flowrl.envs.layout import take_rows
from flowrl.envs.vector import VectorEnv
from flowrl.errors import ConfigError, check_count
from flowrl.rollout.episodes import Episode
from flowrl.runs.config.values import coerce
from flowrl.runs.export.exported import ExportedPolicy
from flowrl.trees import Array, Tree, map_leaves

logger = logging.getLogger("flowrl")


class Step(NamedTuple):
    """An observation with its mask, and the step that led to it. An episode's first has no action."""

    obs: Tree
    mask: Array | None
    action: Tree = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


def make_playing_parser(command: str, description: str) -> Parser:
    parser = make_parser(command, description)
    parser.add_argument("--episodes", metavar="N", default=10, help="The number of episodes to play. Default: 10.")
    parser.add_argument(
        "--sample",
        action="store_true",
        help="Explore as in training instead of acting greedily: draw from the policy's distribution, or act with the "
        "epsilon or the noise that the run's first env had.",
    )
    parser.add_argument(
        "--seed", metavar="N", default=0, help="The seed for the env and for sampled actions. Default: 0."
    )
    parser.add_argument(
        "--env",
        help="Play in another env, given as a Gymnasium id or as module:factory. It needs the same spaces, or Boxes "
        "whose bounds still hold the policy's actions. It gets the run's wrappers, but not the run's keyword arguments "
        "or env parameters, unless the run's env had no importable name and this env takes those arguments.",
    )
    parser.add_argument(
        "--env-kwargs",
        metavar="MAPPING",
        help="Keyword arguments for the env's constructor, such as '{g: 3.7}', merged over those of the run. An "
        "argument with the name of one of the run's env parameters replaces that parameter.",
    )
    parser.add_argument(
        "--wrappers",
        metavar="TEXT",
        nargs="*",
        help="Wrap the env in these wrappers, each given as module:name, instead of the run's. With no names, the env "
        "is not wrapped.",
    )
    parser.add_argument(
        "--max-episode-steps",
        metavar="N",
        default=100_000,
        help="Cut an episode off after this many steps, with a warning. Its return and length so far still count. "
        "Default: 100000.",
    )
    return parser


def parse_playing(command: str, parser: Parser, arguments: Sequence[str]) -> argparse.Namespace:
    given = parser.parse_args(arguments)
    for name, minimum in (("episodes", 1), ("max_episode_steps", 1), ("seed", 0)):
        flag = f"--{name.replace('_', '-')}"
        setattr(given, name, check_count(command, flag, coerce(flag, getattr(given, name), int), minimum))
    if given.env_kwargs is not None:
        given.env_kwargs = coerce("--env-kwargs", given.env_kwargs, Mapping)
    given.info_keys = ()
    return given


def play_all(
    policy: ExportedPolicy,
    factory: EnvFactory,
    params: Mapping[str, object],
    given: argparse.Namespace,
    watch: Callable[[Step], None],
) -> Iterator[tuple[Episode, bool]]:
    """Yields each episode when it is over, and whether it ended by itself. `watch` may keep the steps that it gets."""
    if misfit := playing_misfit(Spaces(policy.observation_space, policy.action_space), factory.spaces):
        raise ConfigError(f"{factory!r} has {factory.spaces}, which {policy!r} does not fit: the policy's {misfit}")
    if factory.spaces.action_space != policy.action_space:
        logger.warning(
            "the env's actions are %s, and the policy's %s; the env gets them as they are, not rescaled",
            factory.spaces.action_space,
            policy.action_space,
        )
    with contextlib.closing(factory.make(1)) as env:
        for name, value in {**factory.evaluation_params, **params}.items():
            env.set_attribute(name, value)
        for number in range(given.episodes):
            yield _play(env, factory.label, policy, number, given, watch)


def warn_of_cut_off(played: Sequence[tuple[Episode, bool]], max_episode_steps: int) -> None:
    if cut_off := sum(not ended for _, ended in played):
        logger.warning("%d of %d episodes were cut off after %d steps", cut_off, len(played), max_episode_steps)


def _play(
    env: VectorEnv,
    label: str,
    policy: ExportedPolicy,
    number: int,
    given: argparse.Namespace,
    watch: Callable[[Step], None],
) -> tuple[Episode, bool]:
    written = env.layout.zeros(1)
    env.reset(episode_seed(given.seed, number), written)
    policy.reset()
    total = 0.0
    watch(step := Step(*_seen(env, written, ended=False)))
    for length in range(1, given.max_episode_steps + 1):
        check_finite(label, "obs", step.obs)
        action = policy.act(step.obs, sample=given.sample, mask=step.mask, reward=step.reward)
        # The env gets a copy, since some write to their action.
        rewards, terminated, truncated = env.step(map_leaves(np.array, take_rows(action, np.newaxis)), written)
        ended = terminated[0] or truncated[0]
        obs, mask = _seen(env, written, ended=ended)
        watch(step := Step(obs, mask, action, float(rewards[0]), bool(terminated[0]), bool(truncated[0])))
        check_finite(label, "reward", step.reward)
        total += step.reward
        if ended:
            return Episode(total, length, info=env.final_info(0, given.info_keys)), True
    return Episode(total, given.max_episode_steps), False


def _seen(env: VectorEnv, written: Array, *, ended: bool) -> tuple[Tree, Array | None]:
    """Copies of the observation and the mask that the last step led to."""
    masks = env.masks.current
    if ended and env.resets_at_once:  # It has written the next episode's first over them.
        return env.layout.view(env.final_obs(0)), None if masks is None else env.final_mask(0)
    return take_rows(env.layout.view(written.copy()), 0), None if masks is None else masks[0].copy()
