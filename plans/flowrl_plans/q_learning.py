"""The settings that the Q-learning plans share."""

import functools
from collections.abc import Callable

from flowrl import Config, Network, QNetwork, ReplayConfig, option


class QLearningConfig(ReplayConfig, added=("quantiles", "noisy")):
    """The extensions of DQN's network and loss, which can be combined."""

    double: bool = option(
        True, "Use double Q-learning: the online network chooses the action that the target network values."
    )
    dueling: bool = option(True, "Give the built-in network separate value and advantage outputs.")
    quantiles: int | None = option(
        None, "Learn this many quantiles of each action's return, not only its mean.", at_least=1, at_most=1024
    )
    noisy: bool = option(False, "Explore with learned noise on the weights. Epsilon still applies, unless it is 0.")

    def _q_network(self) -> Callable[..., QNetwork]:
        """`make_network` is not asked for these two settings, since a subclass may have taken their names."""
        if not ((own := Config.built_in(self)).quantiles or own.noisy):
            return QNetwork
        return functools.partial(QNetwork, quantiles=own.quantiles, noisy=own.noisy)


def make_q_network(config: QLearningConfig, own: Network | None) -> Network:
    if own is not None:
        Config.built_in(config).refuse_idle("quantiles", "noisy", because="the plan was given a network of your own")
    return config.make_network(QLearningConfig._q_network(config), own, "dueling")
