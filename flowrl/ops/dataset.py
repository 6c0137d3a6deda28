"""The source that draws batches from logged episodes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import overload

from flowrl.batch import Batch
from flowrl.dataflow.context import Item
from flowrl.dataflow.plan.bases import BaseOperator, Out, Source
from flowrl.dataflow.plan.gathers import Prefetch
from flowrl.dataflow.plan.step import Site
from flowrl.dataflow.stream import Stream
from flowrl.datasets.dataset import Dataset
from flowrl.datasets.places import DatasetName
from flowrl.datasets.reader import DatasetReader
from flowrl.envs.spaces import leaf_spaces
from flowrl.errors import ConfigError, check_count
from flowrl.limits import MAX_ROWS, MAX_UPDATES, check_memory
from flowrl.ops.results import naming
from flowrl.policies.policy import Policy
from flowrl.visibility import internal_attributes


@internal_attributes("open", "reader")
class ReadDataset(Source):
    """Yields an endless series of uniform samples from logged episodes, in the layout of `Replay`'s samples.

    This source runs on the driver, so it needs no gather. The dataset is loaded into memory and checked before the run
    starts. Actions are scaled to the range in which the policy draws them, and the policy's normalizers get the
    dataset's statistics. No row counts as an env step. A checkpoint saves the number of draws.

    A sample has T = 1, with the observation to bootstrap from in `obs[1]`. With `sequence_length`, each column is a
    sequence instead, and the sample also has `steps` and `stepped`. Every sample has `discount`, as `NStepReturns`
    defines it, and `return_to_go`, the discounted sum of the rewards up to the episode's end, on the scale at which the
    loss sees rewards. Only a terminated episode stops the bootstrap. An `action_mask` in the dataset's infos becomes a
    field of that name.

    A whole offline plan is `ReadDataset(dataset, learner.policy, batch_size=256) | TrainOneStep(learner)`.

    Args:
        dataset: A `Dataset`, a Minari id, or the path of a dataset's folder.
        policy: The policy that learns from the samples. Without an env, make the policy from the dataset's `spaces`.
        batch_size: The number of rows for each update. Each sequence counts as `sequence_length` rows.
        updates_per_sample: The number of updates that each sample has rows for. The learner makes them in one call.
        n_step: The number of rewards that are summed before bootstrapping.
        gamma: The discount factor.
        sequence_length: If given, the source draws sequences of this many rows, as a recurrent network needs.
        burn_in: The number of earlier rows that warm up the network's memory before each sequence. The memory is empty
            before those rows.
        clip_rewards: Whether rewards are clipped to the range from -1 to 1.
        seed: The seed of the draws.
        name: The name of the resource that holds the episodes.

    Raises:
        ConfigError: The dataset is missing or empty, its spaces do not fit the policy's, or `batch_size` is not a
            multiple of `sequence_length`.
    """

    advice = "raise updates_per_sample"

    def __init__(
        self,
        dataset: Dataset | DatasetName,
        policy: Policy,
        *,
        batch_size: int,
        updates_per_sample: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        sequence_length: int | None = None,
        burn_in: int = 0,
        clip_rewards: bool = False,
        seed: int = 0,
        name: str = "dataset",
    ) -> None:
        super().__init__(())
        if not isinstance(policy, Policy):
            raise ConfigError(f"ReadDataset(dataset, policy) takes one agent's Policy, not {type(policy).__name__}")
        self.batch_size = check_count("ReadDataset", "batch_size", batch_size, maximum=MAX_ROWS)
        self.updates_per_sample = check_count(
            "ReadDataset", "updates_per_sample", updates_per_sample, maximum=MAX_UPDATES
        )
        self.reader = DatasetReader(
            dataset if isinstance(dataset, Dataset) else Dataset(dataset),
            policy,
            n_step=n_step,
            gamma=gamma,
            sequence_length=sequence_length,
            burn_in=burn_in,
            clip_rewards=clip_rewards,
            seed=seed,
            name=name,
        )
        if sequence_length is not None and batch_size % sequence_length:
            raise ConfigError(
                f"ReadDataset: batch_size={batch_size} counts rows, and each sequence has {sequence_length}; "
                f"use a multiple, such as {max(1, round(batch_size / sequence_length)) * sequence_length}"
            )
        self.open = self._samples

    def check(self, site: Site) -> None:
        reader, columns = self.reader, self.batch_size * self.updates_per_sample // (self.reader.sequence_length or 1)
        length = 1 if reader.sequence_length is None else reader.burn_in + reader.sequence_length + reader.n_step - 1
        values = sum(math.prod(leaf.shape) for _, leaf in leaf_spaces(reader.own_spaces.observation_space))
        with naming(site):
            remedy = "lower batch_size, updates_per_sample, burn_in or n_step"
            # Beside its observation, a row has several indices and fields of 4 or 8 bytes.
            check_memory(f"samples of {length * columns:,} rows", length * columns * (values + 32), remedy)

    def _samples(self) -> Iterator[Batch]:
        while True:
            yield self.reader.sample(self.batch_size, self.updates_per_sample)

    def __iter__(self) -> Iterator[Batch]:
        """Starts a fresh run and yields its samples."""
        return iter(self._stream())

    @overload
    def __or__(self, other: BaseOperator[Batch, Out]) -> Stream[Out]: ...
    @overload
    def __or__(self, other: Prefetch) -> Stream[Batch]: ...
    def __or__(self, other: BaseOperator[Batch, Out] | Prefetch) -> Stream[Item]:
        return self._stream() | other

    def _stream(self) -> Stream[Batch]:
        return Stream[Batch](()).replace("Source", self)
