"""The settings of a plan's env, and its seed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

from flowrl.envs.factory import EnvFactory
from flowrl.runs.config.base import Config, option


class EnvSettings(Config, added=("wrappers", "info_fields")):
    """The env, how its agents get policies, and the seed. Every other part builds on this one."""

    env: str | Callable[..., Any] = option(
        "CartPole-v1",
        "The env to train on: a Gymnasium id, pettingzoo/ID, or module:name of a class or function that makes the env.",
    )
    env_kwargs: Mapping[str, Any] = option({}, "Keyword arguments for the env's constructor, such as '{g: 9.8}'.")
    wrappers: tuple[str | Callable[..., Any], ...] = option(
        (), "Wrappers to put around the env, each given as module:name, with the innermost first."
    )
    native_vector: bool = option(
        True,
        "Use the env's own vectorized implementation if it has one, rather than stepping separate copies of the env.",
    )
    observe_previous: bool = option(False, "Add the previous action and the previous reward to each observation.")
    info_keys: tuple[str, ...] = option(
        (), "Keys of the env's info to read at the end of each episode and to report as means, such as is_success."
    )
    info_fields: tuple[str, ...] = option(
        (),
        "Keys of the env's info to copy into batches at every step, for your own operators and losses. Name a number "
        "as in cost, and an array with its shape, as in position:3.",
    )
    policies: Literal["shared", "separate"] = option(
        "shared",
        "In an env with many agents, whether agents with equal spaces train one policy together (shared) or each "
        "agent trains its own (separate).",
    )
    policy_cache: int = option(
        16,
        "In an env with many agents, the number of policies that the main process and each worker keep in memory.",
        at_least=1,
    )
    seed: int = option(
        0, "The seed for the initial weights, the envs, exploration and the sampling of batches.", at_least=0
    )

    def check(self) -> None:
        super().check()
        self.make_env()

    def make_env(self) -> EnvFactory:
        """Returns the `EnvFactory` for `env`, with its arguments and wrappers. Every call returns the same object."""
        return self._env

    @functools.cached_property
    def _env(self) -> EnvFactory:
        return EnvFactory(
            self.env,
            kwargs=self.env_kwargs,
            wrappers=Config.built_in(self).wrappers,
            info_fields=Config.built_in(self).info_fields,
            native_vector=self.native_vector,
            observe_previous=self.observe_previous,
            global_state=getattr(self, "global_state", False),  # Only plans whose critic can use it have the field.
        )
