"""The settings that the Q-learning plans share."""

import functools

from flowrl import Network, QNetwork, ReplayConfig, option


class QLearningConfig(ReplayConfig, added=("quantiles", "noisy")):
    """The extensions of DQN's network and loss, which can be combined."""

    double: bool = option(True, "Let the online network choose the action that the target values.")
    dueling: bool = option(True, "Give the built-in network separate value and advantage outputs.")
    quantiles: int | None = option(
        None, "Learn this many quantiles of each action's return, not only its mean.", at_least=1, at_most=1024
    )
    noisy: bool = option(False, "Explore with learned noise on the weights. Epsilon still applies, unless it is 0.")

    @property
    def _q_network(self) -> functools.partial[QNetwork]:
        """`make_network` is not asked for these two settings, since a subclass may have taken their names."""
        return functools.partial(QNetwork, quantiles=self.built_in.quantiles, noisy=self.built_in.noisy)


def make_q_network(config: QLearningConfig, own: Network | None) -> Network:
    if own is not None:
        config.built_in.refuse_idle("quantiles", "noisy", because="the plan was given a network of your own")
    return config.make_network(config._q_network, own, "dueling")
