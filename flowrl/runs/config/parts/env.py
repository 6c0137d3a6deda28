"""The settings of a plan's env, and its seed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

from flowrl.envs.factory import EnvFactory
from flowrl.runs.config.base import Config, option


class EnvSettings(Config, added=("wrappers", "info_fields")):
    """The env, how its agents get policies, and the seed. Every other part builds on this one."""

    env: str | Callable[..., Any] = option("CartPole-v1", "A Gymnasium id, or module:factory.")
    env_kwargs: Mapping[str, Any] = option({}, "Arguments for the env, such as '{g: 9.8}'.")
    wrappers: tuple[str | Callable[..., Any], ...] = option((), "The env's wrappers as module:name, innermost first.")
    native_vector: bool = option(True, "Use the env's own vector form, where it has one.")
    observe_previous: bool = option(False, "Add the previous action and reward to each observation.")
    info_keys: tuple[str, ...] = option((), "Keys of each episode's last info to keep and report.")
    info_fields: tuple[str, ...] = option((), "Keys of each step's info to put in batches, such as cost or position:3.")
    policies: Literal["shared", "separate"] = option(
        "shared", "With many agents: one policy for all those of equal spaces (shared), or one each (separate)."
    )
    policy_cache: int = option(16, "With many agents: policies that the driver and each worker hold.", at_least=1)
    seed: int = option(0, "Seeds the weights, envs, actions and samples.", at_least=0)

    def check(self) -> None:
        super().check()
        self.make_env()

    def make_env(self) -> EnvFactory:
        """The env's description, with `env_kwargs` and `wrappers`. It is the same object on every call."""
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
