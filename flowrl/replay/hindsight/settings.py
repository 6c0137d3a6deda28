"""The public description of hindsight, which a replay buffer takes."""

from __future__ import annotations

import typing

from flowrl.envs.factory import EnvLike, as_factory
from flowrl.errors import ConfigError, check_fraction
from flowrl.replay.hindsight.episodes import Strategy
from flowrl.replay.hindsight.goal_env import check_goal_env


class Hindsight:
    """Hindsight experience replay (Andrychowicz et al., 2017), for `ReplayBuffer(..., hindsight=...)`.

    A sampled row may get a goal that its episode achieved, as the `desired_goal` of both its observations. Its
    reward, and its end if the env has `compute_terminated`, are then the env's for that goal, summed as
    `NStepReturns` summed the old ones. The stored rows do not change.

    >>> from flowrl import ReplayBuffer
    >>> replay = ReplayBuffer(10_000, hindsight=Hindsight("flowrl/BitFlip-v1", strategy="final"))

    Args:
        env: The workers' env. Its observations are a Dict with `achieved_goal` and `desired_goal`, and it or one of
            its wrappers has `compute_reward(achieved_goal, desired_goal, info)`. Each shard makes a copy.
        strategy: The new goal was achieved by this step or a later one (`future`), by the step that ended the
            episode (`final`), or by any of its steps (`episode`).
        share: The chance that a sampled row gets a new goal.
        gamma: That of `NStepReturns`.
        clip_rewards: That of `RolloutWorkers`.

    Raises:
        ConfigError: If the env's observations have no such goals, or it has many agents.
    """

    def __init__(
        self,
        env: EnvLike,
        *,
        strategy: Strategy = "future",
        share: float = 0.8,
        gamma: float = 0.99,
        clip_rewards: bool = False,
    ) -> None:
        if strategy not in typing.get_args(Strategy):
            raise ConfigError(f"Hindsight: strategy must be 'future', 'final' or 'episode', not {strategy!r}")
        self.env = as_factory(env)
        self.strategy = strategy
        self.share = check_fraction("Hindsight", "share", share)
        self.gamma = check_fraction("Hindsight", "gamma", gamma)
        self.clip_rewards = clip_rewards
        check_goal_env(self.env)
