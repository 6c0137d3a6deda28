"""What TQC and CrossQ share."""

import functools
from typing import Any

from flax import nnx
from gymnasium.spaces import Discrete, Space

from flowrl import ConfigError, Exploration, Network, Policy, PolicyStore, RandomAtFirst, option
from flowrl_plans.sac import SACConfig


class SACVariantConfig(SACConfig):
    """SAC's settings for Box actions, with critics that may be larger than the actor."""

    target_entropy: float | None = option(
        None, "The entropy that the temperature adapts to reach. By default, minus the number of action dimensions."
    )
    critic_hidden_sizes: tuple[int, ...] | None = option(
        None, "The sizes of each built-in critic's hidden layers. By default, hidden_sizes.", at_least=1
    )


def make_box_policy(
    config: SACVariantConfig, built_in: Network, network: Network | None, exploration: Exploration | None
) -> Policy | PolicyStore:
    """A policy that acts at random during the warm-up, and refuses Discrete actions when its plan is checked."""
    exploration = config.make_exploration(RandomAtFirst(env_steps=config.warmup_rows), exploration)
    network = config.make_network(built_in, network, "critics", "critic_hidden_sizes")
    return config.make_policy(functools.partial(_for_boxes, network), exploration=exploration)


def _for_boxes(network: Network, observation_space: Space[Any], action_space: Space[Any], rngs: nnx.Rngs) -> nnx.Module:
    if isinstance(action_space, Discrete):
        raise ConfigError(f"this plan needs Box actions, not {action_space}; use sac, dqn or pqn")
    return network(observation_space, action_space, rngs)
