"""What the offline plans with critics share."""

from gymnasium import Space, spaces

from flowrl import ConfigError, Learner, OfflineConfig, Stream, TrainOneStep, TrainResult, UpdateTargetNetwork, option


class OfflineQConfig(OfflineConfig):
    """The settings of an offline plan with n-step returns and a target network that follows slowly."""

    hidden_sizes: tuple[int, ...] = (128, 128)
    n_step: int = option(1, "The number of rewards that a target sums before it bootstraps from a value.", at_least=1)
    target_every_updates: int = option(1, "The number of updates between moves of the target network.", at_least=1)
    target_tau: float = option(
        0.005,
        "The share of the way to the trained weights that the target network goes in each move.",
        above=0,
        at_most=1,
    )


def require_actions(config: OfflineQConfig, *, or_discrete: bool) -> None:
    """Refuses the actions that no critic of these plans can value."""
    space = config.spaces.action_space
    if not (_is_bounded(space) or (or_discrete and isinstance(space, spaces.Discrete))):
        wanted = "Discrete actions, or Boxes" if or_discrete else "Boxes"
        raise ConfigError(
            f"dataset {config.dataset} does not fit this plan: in episode 0 and all others, actions are {space}, "
            f"but it needs {wanted} with finite bounds; bc and marwil take any actions"
        )


def _is_bounded(space: Space[object]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_is_bounded, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Box) and space.is_bounded()


def offline_q_dataflow(config: OfflineQConfig, learner: Learner) -> Stream[TrainResult]:
    return (
        config.make_source(learner, n_step=config.n_step)
        | TrainOneStep(learner)
        | UpdateTargetNetwork(learner, every_updates=config.target_every_updates, tau=config.target_tau)
        | config.make_evaluation(learner)
    )
