"""The settings that the policy gradients share."""

from flowrl import ActorCritic, Exploration, MemoryConfig, Network, Policy, PolicyStore, option


class OnPolicyConfig(MemoryConfig):
    """The settings of an actor-critic that samples its actions, and normalizes observations and rewards."""

    normalize_obs: bool = True
    normalize_rewards: bool = True
    learning_rate: float = 1e-3
    global_state: bool = option(
        False, "With many agents, give the critic the env's state(), which the policy never sees."
    )
    initial_std: float = option(
        1.0, "The initial standard deviation of Box actions, as a share of half their range.", above=0
    )
    gae_lambda: float = option(
        0.95,
        "The lambda of advantage estimation: 0 uses one-step targets, and 1 uses whole returns.",
        at_least=0,
        at_most=1,
    )
    value_weight: float = option(0.5, "The weight of the value loss beside the policy's loss.", at_least=0)
    entropy_weight: float = option(
        0.0, "The weight of the entropy bonus. A higher weight keeps the policy exploring.", at_least=0
    )


def make_actor_critic(
    config: OnPolicyConfig, network: Network | None, exploration: Exploration | None = None
) -> Policy | PolicyStore:
    own = {} if exploration is None else {"exploration": OnPolicyConfig.make_exploration(config, None, exploration)}
    return config.make_policy(config.make_network(ActorCritic, network, "initial_std"), **own)
