"""The settings of plans that learn from replay, and the buffer that is made from them."""

from __future__ import annotations

from typing import Literal, cast

from flowrl.batch import Batch
from flowrl.dataflow.operator import Chain, Operator
from flowrl.errors import ConfigError
from flowrl.limits import MAX_ROWS, MAX_UPDATES
from flowrl.ops.dataset import ReadDataset
from flowrl.ops.off_policy.mixing import MixDataset
from flowrl.ops.off_policy.replay_ratio import ReplayRatio
from flowrl.ops.off_policy.sequences import Sequences
from flowrl.policies.policy import Policy
from flowrl.replay.buffer import ReplayBuffer
from flowrl.replay.hindsight.settings import Hindsight
from flowrl.runs.config.base import Config, option
from flowrl.runs.config.parts.optimizer import AnyLearner
from flowrl.runs.config.plan_config import MemoryConfig, PlanConfig


class ReplayConfig(
    PlanConfig, added=("hindsight", "hindsight_strategy", "hindsight_share", "dataset", "dataset_share")
):
    """A `PlanConfig` for a plan that also has a replay buffer and a target network."""

    capacity: int = option(
        100_000,
        "The number of rows (stored steps) that the replay buffer holds, over all its shards. Each episode's final "
        "observation also takes one row.",
        at_least=2,
    )
    warmup_rows: int = option(
        1_000, "The number of rows (stored steps) to store in the replay buffer before training begins.", at_least=0
    )
    batch_size: int = option(
        64, "The number of rows (stored steps) that each update trains on.", at_least=1, at_most=MAX_ROWS
    )
    updates_per_sample: int = option(
        8,
        "The number of updates whose batches are drawn from replay together and trained on in one call. A higher "
        "value lowers the overhead of each update.",
        at_least=1,
        at_most=MAX_UPDATES,
    )
    rows_per_env_step: float = option(
        16.0, "The replay ratio: the number of sampled rows to train on for each new env step.", above=0
    )
    n_step: int = option(
        3,
        "The number of rewards that a target sums before it bootstraps from the value estimate.",
        at_least=1,
        at_most=MAX_ROWS,
    )
    priority_alpha: float = option(
        0.6,
        "The exponent of prioritized replay: a row is drawn in proportion to its priority to this power. With 0, "
        "rows are drawn uniformly.",
        at_least=0,
        at_most=1,
    )
    priority_beta: float = option(
        0.4,
        "How fully importance weights correct the bias of prioritized replay, from 0 (not at all) to 1 (fully).",
        at_least=0,
        at_most=1,
    )
    hindsight: bool = option(
        False,
        "Use hindsight experience replay on a goal env: sampled rows are given goals that their episodes did achieve.",
    )
    hindsight_strategy: Literal["future", "final", "episode"] = option(
        "future",
        "Where hindsight finds a row's new goal: at that step or a later one (future), at the episode's last step "
        "(final), or at any step of the episode (episode).",
    )
    hindsight_share: float = option(
        0.8, "The fraction of sampled rows that hindsight gives a new goal.", above=0, at_most=1
    )
    dataset: str | None = option(
        None, "A dataset of demonstrations to mix into every batch, given as a Minari id or as the dataset's folder."
    )
    dataset_share: float = option(
        0.25,
        "The fraction of each batch that comes from the dataset of demonstrations, rounded to whole rows or sequences.",
        above=0,
        at_most=1,
    )
    target_every_updates: int = option(
        250, "Move the target network towards the trained network at intervals of this many updates.", at_least=1
    )
    target_tau: float = option(
        1.0,
        "The fraction of the way that the target network moves towards the trained network each time. With 1, it "
        "becomes a copy.",
        above=0,
        at_most=1,
    )

    def check(self) -> None:
        super().check()
        if self.warmup_rows > self.capacity:
            raise ConfigError(f"warmup_rows is {self.warmup_rows}, more than the buffer's capacity of {self.capacity}")
        if not self.priority_alpha:
            self.refuse_idle("priority_beta", because="priority_alpha is 0")
        if not Config.built_in(self).hindsight:
            Config.built_in(self).refuse_idle("hindsight_strategy", "hindsight_share", because="hindsight is off")
        if Config.built_in(self).dataset is None:
            Config.built_in(self).refuse_idle("dataset_share", because="there is no dataset")

    def make_replay(self, *, num_shards: int = 0) -> ReplayBuffer:
        """Returns the plan's `ReplayBuffer`.

        Args:
            num_shards: The number of actors that hold the buffer. With 0, the driver holds it. If `num_workers` is 0,
                the shards run inline.

        Raises:
            ConfigError: `capacity` is too small for one fragment in each shard, or `dataset` is set for an env with
                many agents.
        """
        if Config.built_in(self).dataset is not None and self.make_env().agent_spaces is not None:
            raise ConfigError(f"dataset holds the episodes of one agent, and {self.make_env()!r} has many agents")
        needed = (self.fragment_length + self.n_step) * self.columns * max(1, num_shards)
        if self.capacity < needed:
            raise ConfigError(f"capacity is {self.capacity}, but one fragment in each shard takes {needed} slots")
        # Shards stand near whatever samples them.
        beside = "driver" if Config.built_in(self).num_learners == 1 else None
        return ReplayBuffer(
            self.capacity,
            warmup_rows=self.warmup_rows,
            priority_alpha=self.priority_alpha,
            priority_beta=self.priority_beta,
            hindsight=self._make_hindsight(),
            num_shards=num_shards,
            sequence_length=self._sequence_length(),
            seed=self.seed,
            executor=self.make_executor() if self.num_workers else "inline",
            placement=self.make_placement(beside=beside) if num_shards else None,
            timeout_s=self.timeout_s,
            max_restarts=self.max_restarts,
        )

    def make_ratio(self, replay: ReplayBuffer) -> ReplayRatio:
        """Returns the `ReplayRatio` that trains on `rows_per_env_step` sampled rows for each row that is stored.

        The built-in plans never call an override of this method.

        Args:
            replay: The buffer that the plan stores to and samples from.
        """
        return ReplayRatio(replay, rows_per_env_step=self.rows_per_env_step)

    def make_mixing(self, learner: AnyLearner) -> Operator[Batch, Batch]:
        """Returns a `MixDataset` stage that adds demonstrations to batches, or an empty chain without a `dataset`.

        If `dataset` is set and the plan has no such stage, the run warns that the setting is unused.
        The built-in plans never call an override of this method.

        Args:
            learner: The learner whose policy trains on the mixed batches.

        Raises:
            ConfigError: `dataset_share` of `batch_size` is less than one row, or less than one sequence.
        """
        if (dataset := Config.built_in(self).dataset) is None:
            return Chain()
        share, length = Config.built_in(self).dataset_share, self._sequence_length()
        if not (columns := round(share * self.batch_size / (length or 1))):
            unit = "row" if length is None else f"sequence of {length} rows"
            raise ConfigError(
                f"dataset_share={share} of batch_size={self.batch_size} is less than one {unit}; raise it"
            )
        source = ReadDataset(
            dataset,
            cast(Policy, learner.policy),  # It refuses any other.
            batch_size=columns * (length or 1),
            n_step=self.n_step,
            gamma=self.gamma,
            sequence_length=length,
            burn_in=self._burn_in(),
            clip_rewards=self.clip_rewards,
            seed=self.seed,
        )
        return MixDataset(source)

    def _sequence_length(self) -> int | None:
        return None

    def _burn_in(self) -> int:
        return 0

    def _make_hindsight(self) -> Hindsight | None:
        if not (built_in := Config.built_in(self)).hindsight:
            return None
        return Hindsight(
            self.make_env(),
            strategy=built_in.hindsight_strategy,
            share=built_in.hindsight_share,
            gamma=self.gamma,
            clip_rewards=self.clip_rewards,
        )


class SequenceConfig(ReplayConfig, MemoryConfig):
    """A `ReplayConfig` for a plan that can replay sequences, as a recurrent network needs.

    A sequence has `fragment_length` rows to train on, after `burn_in` rows that only warm up the network's memory.
    """

    burn_in: int | None = option(
        None,
        "The number of earlier steps that are replayed before each sequence, only to warm up the network's memory. "
        "By default it equals fragment_length. A network without memory replays single transitions unless this is "
        "set.",
        at_least=0,
        at_most=MAX_ROWS,
    )

    def make_sequences(self) -> Operator[Batch, Batch]:
        """Returns a `Sequences` stage, or an empty chain if the plan replays single transitions."""
        if self._sequence_length() is None:
            return Chain()
        return Sequences(burn_in=self._burn_in())

    def _sequence_length(self) -> int | None:
        return None if self.memory == "none" and self.burn_in is None else self.fragment_length

    def _burn_in(self) -> int:
        return (self._sequence_length() or 0) if self.burn_in is None else self.burn_in
