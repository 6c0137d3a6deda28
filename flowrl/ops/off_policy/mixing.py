"""The stage that gives logged episodes, such as demonstrations, a share of each batch from replay."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import numpy as np

from flowrl.batch import Batch
from flowrl.dataflow.context import Context, derive_seed
from flowrl.dataflow.operator import Operator
from flowrl.dataflow.plan.step import Site
from flowrl.envs.masks import MASK_KEY
from flowrl.errors import ConfigError
from flowrl.ops.dataset import ReadDataset
from flowrl.ops.off_policy.replay import Replay
from flowrl.ops.results import expect
from flowrl.trees import Array, State, Tree, map_leaves

logger = logging.getLogger("flowrl")

_NO_REPLAY_ID = -1
_NEVER_LOGGED = {"from_dataset", "has_info", "importance_weight", "noise_key", "one_step", "replay_id"}
"""Fields of flowrl's own bookkeeping, which no user would look for in a dataset."""


class MixDataset(Operator[Batch, Batch]):
    """Replaces some rows of each sample from replay with rows from a dataset, such as demonstrations.

    Put the operator between the gather of `Replay` and `TrainOneStep`. For example, this edit takes 32 rows of each
    update from a dataset: `plan.insert_before("TrainOneStep", MixDataset(ReadDataset(dataset, policy,
    batch_size=32)))`.

    Batches keep their size, the replaced rows are chosen at random, and the field `from_dataset` marks them. The
    dataset's rows never enter the buffer, so they are never evicted, have no priority, and get no hindsight goals. They
    count as `dataset_rows`, and count neither as env steps nor towards `warmup_rows`. Their `importance_weight` is the
    mean weight in their update, so that their share of the loss equals their share of the rows. They have zeros in any
    field that the dataset lacks, and a warning names such fields. The operator's state is a count of its batches, which
    seeds its choices.

    Args:
        source: A `ReadDataset`, whose `batch_size` is the number of each update's rows that come from the dataset. Give
            it the plan's `n_step` and `gamma`, and also `sequence_length` and `burn_in` if the buffer holds sequences.

    Raises:
        ConfigError: `source` is not a `ReadDataset`.
    """

    driver_only = True
    keeps_length = True
    advice = "raise updates_per_sample"

    def __init__(self, source: ReadDataset) -> None:
        if not isinstance(source, ReadDataset):
            raise ConfigError(f"MixDataset takes a ReadDataset, not {type(source).__name__}")
        self._reader, self._rows = source.reader, source.batch_size

    def check(self, site: Site) -> None:
        reader = self._reader
        for replay in (earlier.step for earlier in site.upstream() if isinstance(earlier.step, Replay)):
            if self._rows > replay.batch_size:
                raise site.error(f"it takes {self._rows} rows of each update, and Replay draws {replay.batch_size}")
            if reader.sequence_length != (length := replay.replay.sequence_length):
                raise site.error(
                    f"{replay.replay.name} has sequence_length={length}, and the ReadDataset has "
                    f"{reader.sequence_length}; make the two equal"
                )

    def setup(self, context: Context) -> None:
        self._batches, self._warned = 0, False

    def process(self, item: Batch) -> Iterator[Batch]:
        expect(item, Batch, "put it before TrainOneStep")
        if item.policy != self._reader.policy.name:
            yield item
            return
        logged = self._reader.sample(self._rows, item.blocks)
        self._check(item, logged)
        width, count = item.columns // item.blocks, logged.columns // item.blocks
        rng = np.random.default_rng([derive_seed(self._reader.seed, "mixing"), self._batches])
        self._batches += 1
        # A prioritized sample is ordered by its rows' places in the buffer, so fixed columns would favour some ages.
        chosen = rng.random((item.blocks, width)).argsort(axis=1)[:, :count]
        columns = (chosen + width * np.arange(item.blocks)[:, None]).ravel()

        def put(own: Array, values: Array | float) -> Array:
            mixed = own.copy()
            mixed[:, columns] = values
            return mixed

        given = {**logged.fields, "from_dataset": True, "replay_id": _NO_REPLAY_ID}
        given.setdefault(MASK_KEY, True)
        if "importance_weight" in item:
            given["importance_weight"] = item.importance_weight[0].reshape(-1, width).mean(axis=1).repeat(count)
        fields: dict[str, Tree] = {"from_dataset": np.zeros(item.valid.shape, bool), **item.fields}
        for name, tree in fields.items():
            fields[name] = (
                map_leaves(put, tree, given[name]) if name in given else map_leaves(lambda x: put(x, 0), tree)
            )
        self.context.count("dataset_rows", logged.valid_rows)
        yield Batch.unchecked(fields, item.policy, blocks=item.blocks, env_steps=item.env_steps)

    def get_state(self) -> State:
        return {"batches": self._batches}

    def set_state(self, state: State) -> None:
        self._batches = state["batches"]

    def _check(self, item: Batch, logged: Batch) -> None:
        if logged.length != item.length or logged.columns > item.columns:
            raise ValueError(
                f"{logged!r} from the dataset does not fit into {item!r}; give ReadDataset the plan's n_step, "
                "sequence_length and burn_in, and at most its batch_size"
            )
        if self._reader.n_step > 1 and "discount" not in item:
            raise ValueError("the dataset's rewards are summed over n_step, and the batch's are not; set n_step to 1")
        if not self._warned:
            self._warned = True
            for name in sorted(item.fields.keys() - logged.fields.keys() - _NEVER_LOGGED):
                instead = "allow every action" if name == MASK_KEY else "have zeros there"
                logger.warning("%r has no field %r, so its rows %s", self._reader.dataset, name, instead)
