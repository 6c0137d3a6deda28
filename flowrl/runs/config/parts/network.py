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

    gamma: float = option(0.99, "The discount factor for future rewards.", at_least=0, at_most=1)
    hidden_sizes: tuple[int, ...] = option(
        (64, 64), "The number of units in each hidden layer of the built-in network.", at_least=1, at_most=MAX_UNITS
    )
    cnn: Literal["auto", "nature", "impala"] = option(
        "auto",
        "The convolutional network for image observations. auto chooses nature for images with sides of at least 36 "
        "pixels, and impala for smaller ones.",
    )
    normalize_obs: bool = option(False, "Standardize observations by their running mean and variance.")
    normalize_rewards: bool = option(
        False, "Divide rewards by the running standard deviation of the discounted return."
    )
    clip_rewards: bool = option(
        False, "Clip rewards to the range from -1 to 1 for training. Reported returns are not clipped."
    )

    def make_network(self, built_in: Callable[..., Module], own: Network | None = None, *fields: str) -> Network:
        """Returns the user's own network if there is one, and otherwise the built-in network with its settings.

        Args:
            built_in: The plan's network class. It gets `hidden_sizes`, and the settings of the CNN and of the memory if
                they are in use, as keyword arguments.
            own: The network that the user passed to the plan, or None.
            *fields: The names of further settings to pass to `built_in`.

        Raises:
            ConfigError: There is an `own` network, and a setting of the built-in one was changed.
        """
        fields = ("hidden_sizes", *self._torso_fields(), *fields)
        if own is None:
            return functools.partial(built_in, **{name: getattr(self, name) for name in fields})
        self.refuse_idle(*fields, because="the plan was given a network of your own")
        return own

    def make_loss(self, built_in: Callable[..., Loss], own: Loss | None = None, *fields: str) -> Loss:
        """Returns the user's own loss if there is one, and otherwise the built-in loss with its settings.

        Args:
            built_in: The plan's loss class.
            own: The loss that the user passed to the plan, or None.
            *fields: The names of the settings to pass to `built_in` as keyword arguments.

        Raises:
            ConfigError: There is an `own` loss, and one of those settings, other than `gamma`, was changed.
        """
        if own is None:
            return built_in(**{name: getattr(self, name) for name in fields})
        # The discount also serves n-step returns, GAE and reward normalization.
        self.refuse_idle(*set(fields) - {"gamma"}, because="the plan was given a loss of your own")
        return own

    def make_exploration(
        self, built_in: BuiltIn, own: Exploration | None = None, *fields: str
    ) -> Exploration | BuiltIn:
        """Returns the user's own exploration if there is one, and otherwise the built-in exploration.

        The built-in plans never call an override of this method; pass them `exploration=` instead.

        Args:
            built_in: The plan's exploration. None stands for a policy's default, which samples from the network's
                distribution.
            own: The exploration that the user passed to the plan, or None.
            *fields: The names of the settings that `built_in` was made from.

        Raises:
            ConfigError: `own` is no `Exploration`, or it is off-policy where the built-in one is on-policy, or one of
                the named settings was changed and would have no effect.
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
        """Returns a `Policy` for the env, or a `PolicyStore` if the env has many agents.

        Args:
            network: The policy's network, as `make_network` returns it.
            exploration: How the policy acts in training. By default it samples from the network's distribution.

        Raises:
            ConfigError: `policies` or `policy_cache` was changed, but the env has one agent.
        """
        make = functools.partial(self.make_kind, network, exploration=exploration)
        if (agents := self.make_env().agent_spaces) is None:
            self.refuse_idle("policies", "policy_cache", because="the env has one agent")
            return make(self.make_env(), name=DEFAULT_POLICY)
        return make_store(agents, make, shared=self.policies == "shared", cache_size=self.policy_cache, seed=self.seed)

    def make_kind(
        self, network: Network, spaces: EnvFactory | Spaces, *, name: str, exploration: Exploration | None = None
    ) -> Policy:
        """Returns one `Policy` with this config's normalizers, for a `PolicyStore` that the plan assembles itself.

        Args:
            network: The policy's network.
            spaces: The observation and action spaces, or an env that has them.
            name: The policy's name, which is also the name of its kind in the store.
            exploration: How the policy acts in training. By default it samples from the network's distribution.
        """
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
