"""What users' envs offer: Gymnasium's interface and PettingZoo's two. PettingZoo itself is never imported."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol, SupportsFloat, TypeAlias, TypedDict, TypeGuard

from flowrl.envs.spaces import Space
from flowrl.trees import Array, Tree

Agent: TypeAlias = Hashable

Info: TypeAlias = Mapping[str, Any]
"""What an env tells besides its observation. The env decides the keys and the values."""

EnvKwargs: TypeAlias = Mapping[str, Any]
"""Keyword arguments for an env's constructor."""

ResetResult: TypeAlias = tuple[Tree, dict[str, Tree]]
StepResult: TypeAlias = tuple[Tree, SupportsFloat, bool, bool, dict[str, Tree]]
VectorStepResult: TypeAlias = tuple[Tree, Array, Array, Array, dict[str, Tree]]


class ResetArguments(TypedDict, total=False):
    """Wrappers pass on only those that they were given, since many envs lack `options`."""

    seed: int | None
    options: dict[str, Any] | None


class PettingZooEnv(Protocol):
    """What both kinds have. `possible_agents`, `unwrapped` and `action_masks` are read if they are there."""

    @property
    def agents(self) -> Sequence[Agent]: ...

    @property
    def state_space(self) -> Space:
        """Needed only for `global_state`, as `state()` is."""

    def state(self) -> Tree: ...

    def observation_space(self, agent: Agent, /) -> Space: ...

    def action_space(self, agent: Agent, /) -> Space: ...

    def reset(self, *, seed: int | None) -> object: ...

    def close(self) -> None: ...


class ParallelEnv(PettingZooEnv, Protocol):
    """All agents act at once."""

    def step(self, actions: Mapping[Agent, Tree], /) -> tuple[Mapping[Agent, Tree], ...]:
        """Returns the observations, rewards, terminations, truncations and infos."""


class AECEnv(PettingZooEnv, Protocol):
    """One agent acts at a time."""

    @property
    def agent_selection(self) -> Agent: ...

    def last(self) -> tuple[Tree, object, object, object, Info | None]: ...

    def step(self, action: Tree, /) -> None: ...


def is_multi_agent(env: object) -> TypeGuard[ParallelEnv | AECEnv]:
    """Whether an env has PettingZoo's interface, in which the spaces are methods."""
    return callable(getattr(env, "observation_space", None)) and callable(getattr(env, "action_space", None))
