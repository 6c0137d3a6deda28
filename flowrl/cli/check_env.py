"""`flowrl check-env`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from flowrl.cli.arguments import Parser
from flowrl.cli.flags import add_flag, as_flag, settings_of
from flowrl.envs.check.multi_agent import MultiAgentCheck
from flowrl.envs.check.single_agent import SingleAgentCheck
from flowrl.envs.factory import EnvFactory
from flowrl.envs.interfaces import is_multi_agent
from flowrl.envs.notices import Notices
from flowrl.errors import FlowrlError, printable
from flowrl.runs.config.base import Config, option
from flowrl.runs.config.scalars import Value


class CheckOptions(Config):
    """How much to play."""

    env_kwargs: Mapping[str, Value] = option({}, "Keyword arguments for the env's constructor, such as '{size: 9}'.")
    wrappers: tuple[str, ...] = option((), "Wrappers to put around the env, each as module:name, innermost first.")
    episodes: int = option(5, "The number of episodes to play.", at_least=1)
    max_episode_steps: int = option(10_000, "An episode counts as endless after this many steps.", at_least=1)
    max_seconds: float = option(20.0, "Stop playing after this many seconds.", above=0)


def run(arguments: Sequence[str]) -> None:
    parser = Parser(
        prog="flowrl check-env",
        description="Plays an env with random allowed actions, and says what is wrong with the env and how to mend it. "
        "It checks each agent of a PettingZoo env, and does not start Ray. The exit status is 1 if it finds an error, "
        "0 if it has only advice, and 2 if it cannot find the env.",
    )
    parser.add_argument("env", metavar="ENV", help="The env, as a Gymnasium id, pettingzoo/ID or module:factory.")
    settings = settings_of(CheckOptions)
    for setting in settings.values():
        add_flag(parser.add_argument, setting)
    given = vars(parser.parse_args(arguments))
    env = given.pop("env")
    options = CheckOptions(**{name: settings[name].read(as_flag(name), value) for name, value in given.items()})
    factory = EnvFactory(env, kwargs=options.env_kwargs, wrappers=options.wrappers)
    check = MultiAgentCheck(factory) if _has_many_agents(factory) else SingleAgentCheck(factory)
    check.play(episodes=options.episodes, max_episode_steps=options.max_episode_steps, max_s=options.max_seconds)
    lines = [factory.label, *(f"  {name:14}{value}" for name, value in _summary(check))]
    faults = sorted(check.faults.values(), key=lambda fault: not fault.is_error)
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
            getattr(env, "close", lambda: None)()
    return many


def _summary(check: SingleAgentCheck | MultiAgentCheck) -> Iterator[tuple[str, object]]:
    yield from check.describe()
    if check.steps:
        sources = " and ".join(sorted(check.mask_sources))
        yield "action masks", f"from {sources}" if sources else "none"
        if check.lengths:
            yield "episodes", f"{len(check.lengths)}, of {min(check.lengths)} to {max(check.lengths)} steps"
        yield "speed", f"{check.steps / max(check.step_s, 1e-9):,.0f} steps a second, for one env"
