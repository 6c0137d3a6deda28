"""The settings of a plan's network, and of what it sees and learns from."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar

from flowrl.batch import DEFAULT_POLICY
from flowrl.envs.factory import EnvFactory, Spaces
from flowrl.errors import ConfigError, quoted
from flowrl.learning.store.policy_store import PolicyStore
from flowrl.limits import MAX_UNITS
from flowrl.losses.context import Loss
from flowrl.policies.exploration import Exploration
from flowrl.policies.network import Module, Network
from flowrl.policies.policy import Policy
from flowrl.runs.config.agents import make_store
from flowrl.runs.config.base import option
from flowrl.runs.config.parts.env import EnvSettings

AnyPolicy: TypeAlias = Policy | PolicyStore
BuiltIn = TypeVar("BuiltIn", bound=Exploration | None)


class NetworkSettings(EnvSettings):
    """The discount, the built-in network and the normalizers."""

    gamma: float = option(0.99, "The discount.", at_least=0, at_most=1)
    hidden_sizes: tuple[int, ...] = option(
        (64, 64), "The built-in network's hidden layers.", at_least=1, at_most=MAX_UNITS
    )
    cnn: Literal["auto", "nature", "impala"] = option("auto", "For images: nature, impala, or auto by their size.")
    normalize_obs: bool = option(False, "Standardize observations by their running mean and variance.")
    normalize_rewards: bool = option(False, "Divide rewards by the running deviation of the discounted return.")
    clip_rewards: bool = option(False, "Train on rewards cut off at -1 and 1. Reported returns stay the env's own.")

    def make_network(self, built_in: Callable[..., Module], own: Network | None = None, *fields: str) -> Network:
        """The user's own network, or else the built-in one with `hidden_sizes` and the named fields."""
        fields = ("hidden_sizes", *self._torso_fields(), *fields)
        if own is None:
            return functools.partial(built_in, **{name: getattr(self, name) for name in fields})
        self.refuse_idle(*fields, because="the plan was given a network of your own")
        return own

    def make_loss(self, built_in: Callable[..., Loss], own: Loss | None = None, *fields: str) -> Loss:
        """The user's own loss, or else the built-in one with the named fields."""
        if own is None:
            return built_in(**{name: getattr(self, name) for name in fields})
        # The discount also serves n-step returns, GAE and reward normalization.
        self.refuse_idle(*set(fields) - {"gamma"}, because="the plan was given a loss of your own")
        return own

    def make_exploration(
        self, built_in: BuiltIn, own: Exploration | None = None, *fields: str
    ) -> Exploration | BuiltIn:
        """The user's own exploration, or else the built-in one, which was made from the named fields.

        A `built_in` of None stands for a policy's default, which samples from the network's distribution.
        The built-in plans never call an override of this method; pass them `exploration=`.

        Raises:
            ConfigError: The user's is no `Exploration`, or is off-policy where the built-in one is on-policy, or
                one of the fields is set and would have no effect.
        """
        if own is None:
            return built_in
        if not isinstance(own, Exploration):
            raise ConfigError(f"exploration must be an Exploration, such as GaussianNoise(std=0.2), not {quoted(own)}")
        if (built_in is None or built_in.on_policy) and not own.on_policy:
            raise ConfigError(
                f"this plan learns from the probabilities of its actions, which {type(own).__name__} does not record; "
                "use it in a plan with replay, or subclass Exploration"
            )
        self.refuse_idle(*fields, because="the plan was given an exploration of your own")
        return own

    def make_policy(self, network: Network, *, exploration: Exploration | None = None) -> AnyPolicy:
        """A `Policy`, or for an env with many agents, a `PolicyStore`."""
        make = functools.partial(self.make_kind, network, exploration=exploration)
        if (agents := self.make_env().agent_spaces) is None:
            self.refuse_idle("policies", "policy_cache", because="the env has one agent")
            return make(self.make_env(), name=DEFAULT_POLICY)
        return make_store(agents, make, shared=self.policies == "shared", cache_size=self.policy_cache, seed=self.seed)

    def make_kind(
        self, network: Network, spaces: EnvFactory | Spaces, *, name: str, exploration: Exploration | None = None
    ) -> Policy:
        """One `Policy` with this config's normalizers, for a `PolicyStore` that the plan puts together itself."""
        return Policy(
            spaces,
            network,
            exploration=exploration,
            normalize_obs=self.normalize_obs,
            normalize_rewards_gamma=self.gamma if self.normalize_rewards else None,
            name=name,
        )

    def _torso_fields(self) -> tuple[str, ...]:
        """Only those in use, so that `make_network` also serves a network without a `Torso`."""
        return () if self.cnn == "auto" else ("cnn",)
