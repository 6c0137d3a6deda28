"""The public description of hindsight, which a replay buffer takes."""

from __future__ import annotations

import typing

from flowrl.envs.factory import EnvLike, as_factory
from flowrl.errors import ConfigError, check_fraction
from flowrl.replay.hindsight.episodes import Strategy
from flowrl.replay.hindsight.goal_env import check_goal_env


class Hindsight:
    """Hindsight experience replay (Andrychowicz et al., 2017), for `ReplayBuffer(..., hindsight=...)`.

    A sampled row may get a goal that its episode achieved, as the `desired_goal` of both its observations. The row's
    reward is then the env's `compute_reward` of the next achieved goal. If the env has `compute_terminated`, that alone
    decides whether the step ends the episode; otherwise the stored end stands. An n-step return and the info fields are
    summed anew, and stop at a step that terminates under the new goal. Stored rows never change, so a row gets another
    goal each time, and its priority is the error of its latest draw.

    >>> from flowrl import ReplayBuffer
    >>> replay = ReplayBuffer(10_000, hindsight=Hindsight("flowrl/BitFlip-v1", strategy="final"))

    **The env's functions.** Each shard makes its own copy of the env, which `set_env_params` does not reach. The
    functions are called row by row at first. They get all rows at once, with an array of infos, only after both ways
    have agreed on 256 rows. Their `info` has the keys that `info_fields` names, as float32, and reading another key is
    an error. A `JaxEnv` needs the same methods, which get NumPy arrays outside the compiled code. A wrapper that
    changes rewards or goals needs a `compute_reward` of its own; a trial step before the run warns if the two rewards
    differ.

    **Rewards and normalizers.** A row with a new goal gets only the env's reward, so put a stage that adds a bonus
    after `Replay`. Reward clipping and the normalizers apply as to any row, with statistics of the real goals and
    rewards. With `normalize_obs`, a desired goal that never varies gets a warning, because all new goals would be
    clipped.

    **Episodes.** Each env's rows go to one shard, so there must be at least as many envs as shards. If a worker is lost
    or a stage drops a fragment, the episode stops there, and no goal crosses the gap. A batch without `origins` is
    joined to no other. `checkpoint_replay` saves the episodes too, but resuming with another number of shards may cut
    some in two. Rows that were saved without hindsight keep their goals.

    A plan is refused before it starts if it combines hindsight with sequences, a recurrent network, `observe_previous`,
    many agents, or an env that comes only as a vector env.

    Args:
        env: The workers' env. Its observations are a Dict with `achieved_goal` and `desired_goal`, and it or one of its
            wrappers has `compute_reward(achieved_goal, desired_goal, info)`.
        strategy: Which step achieved the new goal. `"future"` draws from the row's step and the later ones that are
            stored so far. `"final"` takes the step that ended the episode; until that is stored, the row keeps its own
            goal. `"episode"` draws from all the episode's steps that the buffer still holds.
        share: The chance that a sampled row gets a new goal.
        gamma: The discount, which must be that of the plan's `NStepReturns`.
        clip_rewards: Whether new rewards are clipped, which must be as in the plan's `RolloutWorkers`.

    Raises:
        ConfigError: An argument is out of range, the env's observations have no such goals, or it has many agents.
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
