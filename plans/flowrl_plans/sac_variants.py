"""What TQC and CrossQ share."""

from gymnasium.spaces import Discrete

from flowrl import ConfigError, Exploration, Network, Policy, PolicyStore, RandomAtFirst, option
from flowrl_plans.sac import SACConfig


class SACVariantConfig(SACConfig):
    """SAC's settings for Box actions, with critics that may be larger than the actor."""

    target_entropy: float | None = option(None, "What it adapts to. By default minus the action's length.")
    critic_hidden_sizes: tuple[int, ...] | None = option(
        None, "Each built-in critic's hidden layers. By default hidden_sizes.", at_least=1
    )


def make_box_policy(
    config: SACVariantConfig, built_in: Network, network: Network | None, exploration: Exploration | None
) -> Policy | PolicyStore:
    """A policy that acts at random during the warm-up. Raises `ConfigError` for Discrete actions."""
    env = config.make_env()
    for spaces in env.agent_spaces.values() if env.agent_spaces else [env.spaces]:
        if isinstance(spaces.action_space, Discrete):
            raise ConfigError(f"this plan needs Box actions, not {spaces.action_space}; use sac, dqn or pqn")
    exploration = config.make_exploration(RandomAtFirst(env_steps=config.warmup_rows), exploration)
    network = config.make_network(built_in, network, "critics", "critic_hidden_sizes")
    return config.make_policy(network, exploration=exploration)
