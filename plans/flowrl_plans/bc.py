"""Behaviour cloning, into the network of the plan that is to go on from it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from flax import nnx
from optax import GradientTransformation, Schedule

from flowrl import (
    ActorCritic,
    BCLoss,
    EpsilonGreedy,
    Exploration,
    GaussianNoise,
    Loss,
    Network,
    OfflineConfig,
    PlanConfig,
    QActorCritic,
    QNetwork,
    Stream,
    TrainOneStep,
    TrainResult,
    option,
)
from flowrl_plans.dqn import DQNConfig
from flowrl_plans.ppo import PPOConfig
from flowrl_plans.sac import SACConfig
from flowrl_plans.td3 import TD3Config


class _Head(NamedTuple):
    network: Callable[..., nnx.Module]
    defaults: type[PlanConfig]
    exploration: Exploration | None = None


_HEADS = {
    "ppo": _Head(ActorCritic, PPOConfig),
    "sac": _Head(QActorCritic, SACConfig),
    "td3": _Head(functools.partial(QActorCritic, deterministic=True), TD3Config, GaussianNoise()),
    "dqn": _Head(QNetwork, DQNConfig, EpsilonGreedy(start=0.05, end=0.05, decay_env_steps=1)),
}
_OF_THE_HEAD = ("hidden_sizes", "normalize_obs", "normalize_rewards")


class BCConfig(OfflineConfig):
    """The settings of `bc`."""

    head: Literal["ppo", "sac", "td3", "dqn"] = option(
        "ppo",
        "The plan whose network is trained, so that it can go on from the clone with init_from: ppo, sac, td3 or dqn.",
    )
    hidden_sizes: tuple[int, ...] | None = option(
        None, "The sizes of the hidden layers. By default, those of the plan that head names.", at_least=1
    )  # type: ignore[assignment]
    normalize_obs: bool | None = option(None, "Standardize observations. By default, as the plan that head names does.")  # type: ignore[assignment]
    normalize_rewards: bool | None = option(
        None, "Keep a normalizer of rewards for the plan that head names. By default, only if that plan has one."
    )  # type: ignore[assignment]


@BCConfig.plan_function
def bc(
    config: BCConfig,
    *,
    network: Network | None = None,
    loss: Loss | None = None,
    optimizer: GradientTransformation | None = None,
    schedules: Mapping[str, Schedule] | None = None,
) -> Stream[TrainResult]:
    """Behaviour cloning: learns to take a dataset's actions, whatever they earned. For any action space.

    The plan minimizes `BCLoss`. `head` names the online plan whose network is trained, so that the online plan can go
    on from the clone with `init_from`. `hidden_sizes` and the normalizers then default to that plan's. Only the policy
    is trained, so any critics keep their first weights.

    | `head` | The policy | The loss |
    |---|---|---|
    | `ppo` | Categorical or Gaussian, as in all the policy gradients | Minus the log-probability |
    | `sac` | Categorical, or a squashed Gaussian | Minus the log-probability |
    | `td3` | Deterministic, for Boxes | The squared error |
    | `dqn` | Q values, for a Discrete | Minus the log-probability, with the values as logits |

    Args:
        config: The settings.
        network: Your own `Network`, in place of the one that `head` names.
        loss: Your own `Loss`, in place of `BCLoss`.
        optimizer: An Optax optimizer, in place of Adam.
        schedules: Optax schedules for the loss's numeric settings, by name. `Loss` has the rules.

    Returns:
        The plan. Nothing starts until it is run.

    Raises:
        ConfigError: A setting or a schedule is invalid, or would have no effect with the parts that you passed.
    """
    head = _HEADS[config.head]
    unset = [name for name in _OF_THE_HEAD if getattr(config, name) is None]
    if network is not None:
        network = config.make_network(head.network, network)
    full = dataclasses.replace(config, **{name: getattr(head.defaults, name) for name in unset})
    policy = full.make_policy(network or full.make_network(head.network), exploration=head.exploration)
    learner = config.make_learner(policy, config.make_loss(BCLoss, loss), optimizer, loss_schedules=schedules)
    return config.make_source(learner) | TrainOneStep(learner) | config.make_evaluation(learner)
