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
    """Settings for a plan that also has a replay buffer and a target network."""

    capacity: int = option(100_000, "Slots in the replay buffer, over all its shards.", at_least=2)
    warmup_rows: int = option(1_000, "Rows to store before training begins.", at_least=0)
    batch_size: int = option(64, "Rows for each update.", at_least=1, at_most=MAX_ROWS)
    updates_per_sample: int = option(
        8, "Updates whose rows are drawn and trained on in one call.", at_least=1, at_most=MAX_UPDATES
    )
    rows_per_env_step: float = option(16.0, "Rows trained on for each env step.", above=0)
    n_step: int = option(3, "Rewards summed before bootstrapping.", at_least=1, at_most=MAX_ROWS)
    priority_alpha: float = option(0.6, "How much priorities count. 0 samples uniformly.", at_least=0, at_most=1)
    priority_beta: float = option(0.4, "How fully importance weights make up for them.", at_least=0, at_most=1)
    hindsight: bool = option(False, "For goal envs: give sampled rows goals that their episodes achieved.")
    hindsight_strategy: Literal["future", "final", "episode"] = option(
        "future", "New goals come from that step or later (future), the last step (final), or any step (episode)."
    )
    hindsight_share: float = option(0.8, "The share of sampled rows that get a new goal.", above=0, at_most=1)
    dataset: str | None = option(None, "Demonstrations to mix into each batch: a Minari id, or a dataset's folder.")
    dataset_share: float = option(0.25, "The share of each batch's rows that come from it.", above=0, at_most=1)
    target_every_updates: int = option(250, "Updates between moves of the target network.", at_least=1)
    target_tau: float = option(1.0, "The share of the way that the target moves.", above=0, at_most=1)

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
        """The buffer: in the driver, or on that many actors. With `num_workers=0` those are inline."""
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
        """The schedule that trains on `rows_per_env_step` rows from the buffer for each row that is stored.

        The built-in plans never call an override of this method.
        """
        return ReplayRatio(replay, rows_per_env_step=self.rows_per_env_step)

    def make_mixing(self, learner: AnyLearner) -> Operator[Batch, Batch]:
        """A `MixDataset` stage for the learner's policy, or no stage at all if there is no `dataset`.

        The built-in plans never call an override of this method.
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
    """Settings for a plan that can replay sequences, of `fragment_length` rows after a burn-in."""

    burn_in: int | None = option(
        None,
        "Earlier rows that warm up the memory before a sequence. By default fragment_length; with no memory, "
        "single transitions are replayed unless this is set.",
        at_least=0,
        at_most=MAX_ROWS,
    )

    def make_sequences(self) -> Operator[Batch, Batch]:
        """A `Sequences` stage, or no stage at all where single transitions are replayed."""
        if self._sequence_length() is None:
            return Chain()
        return Sequences(burn_in=self._burn_in())

    def _sequence_length(self) -> int | None:
        return None if self.memory == "none" and self.burn_in is None else self.fragment_length

    def _burn_in(self) -> int:
        return (self._sequence_length() or 0) if self.burn_in is None else self.burn_in
