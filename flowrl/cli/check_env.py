"""`flowrl check-env`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from flowrl.cli.arguments import Parser
from flowrl.envs.checkup import Checkup
from flowrl.envs.factory import EnvFactory
from flowrl.errors import ConfigError, FlowrlError, check_count, check_positive
from flowrl.runs.values import coerce


def run(arguments: Sequence[str]) -> None:
    parser = Parser(
        prog="flowrl check-env",
        description="Plays an env with random actions, and says what is wrong with it and how to mend that.",
    )
    parser.add_argument("env", metavar="ENV", help="A Gymnasium id, or module:factory.")
    parser.add_argument("--env-kwargs", metavar="MAPPING", default={}, help="Arguments for the env.")
    parser.add_argument("--episodes", metavar="N", type=int, default=5, help="How many. Default: 5.")
    parser.add_argument("--max-episode-steps", metavar="N", type=int, default=10_000, help="Default: 10000.")
    parser.add_argument("--max-seconds", metavar="S", type=float, default=20.0, help="For playing. Default: 20.")
    given = parser.parse_args(arguments)
    factory = EnvFactory(given.env, kwargs=coerce("--env-kwargs", given.env_kwargs, Mapping))
    if _has_many_agents(factory):
        raise ConfigError(
            f"{factory.label} has many agents; check it with pettingzoo.test's api_test or parallel_api_test"
        )
    checkup = Checkup(
        factory,
        episodes=check_count("check-env", "--episodes", given.episodes),
        max_episode_steps=check_count("check-env", "--max-episode-steps", given.max_episode_steps),
        max_s=check_positive("check-env", "--max-seconds", given.max_seconds),
    )
    print(factory.label)
    for name, value in _summary(checkup).items():
        print(f"  {name:14}{value}")
    faults = sorted(checkup.faults.values(), key=lambda fault: not fault.is_error)
    for fault in faults:
        print(f"\n{'error' if fault.is_error else 'advice'}: {fault.problem}\n  {fault.remedy}")
    if errors := sum(fault.is_error for fault in faults):
        raise FlowrlError(f"{factory.label} has {errors} error{'s' * (errors > 1)} to mend before training")
    print("\nNo errors.")


def _has_many_agents(factory: EnvFactory) -> bool:
    try:
        return factory.agent_spaces is not None
    except Exception:  # The check says what is wrong with it.
        return False


def _summary(checkup: Checkup) -> dict[str, object]:
    lines: dict[str, object] = {}
    if checkup.spaces is not None:
        lines["observations"], lines["actions"] = checkup.spaces
    if checkup.steps:
        sources = " and ".join(sorted(checkup.mask_sources))
        lines["action masks"] = f"from {sources}" if sources else "none"
        if checkup.lengths:
            lines["episodes"] = f"{len(checkup.lengths)}, of {min(checkup.lengths)} to {max(checkup.lengths)} steps"
        lines["speed"] = f"{checkup.steps / max(checkup.step_s, 1e-9):,.0f} steps a second, for one env"
    return lines
