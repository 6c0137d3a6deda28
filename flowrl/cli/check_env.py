"""`flowrl check-env`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flowrl.cli.arguments import Parser
from flowrl.cli.flags import add_flag, as_flag, settings_of
from flowrl.envs.check.multi_agent import MultiAgentCheck
from flowrl.envs.check.single_agent import EnvCheck
from flowrl.envs.factory import EnvFactory
from flowrl.envs.multi_agent import is_multi_agent
from flowrl.envs.notices import Notices
from flowrl.errors import FlowrlError, printable
from flowrl.runs.config.base import Config, option


class CheckOptions(Config):
    """How much to play."""

    env_kwargs: Mapping[str, Any] = option({}, "Arguments for the env, such as '{size: 9}'.")
    episodes: int = option(5, "Episodes to play.", at_least=1)
    max_episode_steps: int = option(10_000, "Steps after which an episode counts as endless.", at_least=1)
    max_seconds: float = option(20.0, "How long to play at most.", above=0)


def run(arguments: Sequence[str]) -> None:
    parser = Parser(
        prog="flowrl check-env",
        description="Plays an env with random actions, and says what is wrong with it and how to mend that.",
    )
    parser.add_argument("env", metavar="ENV", help="A Gymnasium id, pettingzoo/ID, or module:factory.")
    settings = settings_of(CheckOptions)
    for setting in settings.values():
        add_flag(parser, setting)
    given = vars(parser.parse_args(arguments))
    env = given.pop("env")
    options = CheckOptions(**{name: settings[name].read(as_flag(name), value) for name, value in given.items()})
    factory = EnvFactory(env, kwargs=options.env_kwargs)
    checkup = (MultiAgentCheck if _has_many_agents(factory) else EnvCheck)(
        factory, episodes=options.episodes, max_episode_steps=options.max_episode_steps, max_s=options.max_seconds
    )
    lines = [factory.label, *(f"  {name:14}{value}" for name, value in _summary(checkup))]
    faults = sorted(checkup.faults.values(), key=lambda fault: not fault.is_error)
    lines += [f"\n{'error' if fault.is_error else 'advice'}: {fault.problem}\n  {fault.remedy}" for fault in faults]
    print(printable("\n".join(lines)))
    if errors := sum(fault.is_error for fault in faults):
        raise FlowrlError(f"{factory.label} has {errors} error{'s' * (errors > 1)} to mend before training")
    print("\nNo errors.")


def _has_many_agents(factory: EnvFactory) -> bool:
    many = False
    with contextlib.suppress(Exception):  # The check says what is wrong with it.
        if not factory.only_vector:
            many = is_multi_agent(env := factory.reporting_to(Notices(factory.label, silent=True)).make_single(0, 0))
            env.close()
    return many


def _summary(checkup: EnvCheck) -> Iterator[tuple[str, object]]:
    if isinstance(checkup, MultiAgentCheck):
        yield "steps", "one agent at a time" if checkup.turn_based else "all agents at once"
        alike: dict[str, list[Any]] = {}
        for agent, spaces in checkup.agents.items():
            alike.setdefault(repr(spaces), []).append(agent)
        for agents in alike.values():
            more = f" and {len(agents) - 4} more" if len(agents) > 4 else ""
            yield "agents", ", ".join(map(str, agents[:4])) + more
            yield from zip(("observations", "actions"), checkup.agents[agents[0]], strict=True)
    elif checkup.spaces is not None:
        yield from zip(("observations", "actions"), checkup.spaces, strict=True)
    if checkup.steps:
        sources = " and ".join(sorted(checkup.mask_sources))
        yield "action masks", f"from {sources}" if sources else "none"
        if checkup.lengths:
            yield "episodes", f"{len(checkup.lengths)}, of {min(checkup.lengths)} to {max(checkup.lengths)} steps"
        yield "speed", f"{checkup.steps / max(checkup.step_s, 1e-9):,.0f} steps a second, for one env"
