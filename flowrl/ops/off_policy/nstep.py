"""Multi-step returns for Q-learning."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping

import numpy as np

from flowrl.batch import Batch
from flowrl.dataflow.plan.step import Site
from flowrl.errors import check_count, check_fraction
from flowrl.ops.fragments import FragmentSource
from flowrl.ops.off_policy.joining import Joining, links_up, prefixed, source_of, with_stepped
from flowrl.ops.off_policy.sequences import Sequences
from flowrl.ops.results import expect
from flowrl.replay.buffer import ReplayBuffer
from flowrl.trees import Array, Tree, map_leaves, named_leaves

logger = logging.getLogger("flowrl")


class NStepReturns(Joining):
    """Replaces each row's reward with the discounted sum of up to `n` rewards, stopping at the end of an episode.

    The operator takes each worker's own fragments, so put it right after the rollouts. It adds two fields of the shape
    of `reward`. `steps` is the number of rewards in the sum, so `obs[t + steps]` is the observation to bootstrap from.
    `discount` is the factor for that observation's value: `gamma ** steps`, or 0 if the episode terminated. The env's
    `info_fields` are summed like the reward, and the field `one_step` keeps their values for the row's own step.

    The last n - 1 rows of a fragment need rewards from the next fragment, so the operator's state keeps those rows for
    each worker. Each output has T + n - 1 rows: the rows kept from the previous fragment, and then the new rows, of
    which the last n - 1 are marked as filler. A recurrent network must also run through those rows, so a batch that has
    `state` gets the field `stepped`.

    >>> episode = Batch(obs=np.zeros((5, 1)), reward=[[1], [2], [4], [8]], terminated=[[0], [0], [0], [1]])
    >>> [batch.reward[batch.valid].tolist() for batch in NStepReturns(n=3, gamma=0.5)([episode])]
    [[3.0, 6.0], [8.0, 8.0]]

    A sum reaches into the next fragment only if that fragment continues the previous one: its origin, if it has one,
    follows on, and it begins with the observations that the previous one ended with. At any other break, and at filler
    that pads a column, the sum stops and bootstraps with a smaller `steps`.

    If a field with one value for each column changes between fragments, the output has a value for each row in that
    field. Stored sequences must all have one shape, so before `Sequences` the operator warns instead; give such a field
    a value for each row yourself.

    Args:
        n: The largest number of rewards in a sum.
        gamma: The discount factor.

    Raises:
        ConfigError: `n` is not a whole number of at least 1, or `gamma` is not between 0 and 1.
    """

    def __init__(self, n: int, gamma: float) -> None:
        super().__init__()
        self.n = check_count("NStepReturns", "n", n)
        self.gamma = check_fraction("NStepReturns", "gamma", gamma)
        self._one_group = False
        self._warned = False

    def check(self, site: Site) -> None:
        sources = [earlier.step for earlier in site.upstream() if not earlier.inputs]
        self._one_group = len(sources) == 1 and isinstance(sources[0], FragmentSource)
        self._before_sequences = False  # Until a later Sequences says otherwise.
        for earlier in site.upstream():
            if isinstance(earlier.step, Sequences):
                raise site.error(f"it needs the fragments as the workers made them; move it before {earlier.name}")
        if self.n == 1 or any(isinstance(other.step, Sequences) for other in site.plan):
            return
        if not any(isinstance(other.actors, ReplayBuffer) for other in site.plan):
            return
        source = site
        while source.inputs:
            source = source.inputs[0]
        if isinstance(source.step, FragmentSource) and source.step.actors.recurrent:
            raise site.error(
                f"Replay draws single transitions, so a recurrent network would miss the {self.n - 1} observations "
                "before the one that it bootstraps from; store Sequences, as the r2d2 plan does, or set n_step to 1"
            )

    def process(self, item: Batch) -> Iterator[Batch]:
        expect(item, Batch, "put it right after the rollouts")
        if "steps" in item:
            raise ValueError("it needs each worker's own fragments, once; put it right after the rollouts")
        return self.join_each(item)

    def join(self, item: Batch) -> Iterator[Batch]:
        last = self._last.pop(source_of(item), None)
        if last is not None and not self._continues(last, item):
            if _info_shapes(last) == _info_shapes(item):  # A resume may have changed them, and replay takes one form.
                yield from self._finish(last)
            last = None
        if last is not None and self._before_sequences and not self._warned:
            self._warn_of_column_values(last, item)
        whole = with_stepped(item) if "state" in item else item
        joined = prefixed(whole, self.n - 1, last, spread=not self._before_sequences)
        if self.n > 1:
            self._last[source_of(item)] = joined
        yield self._with_returns(joined)

    def flush(self) -> Iterator[Batch]:
        while self._last:
            yield from self._finish(self._last.pop(next(iter(self._last))))

    def held(self) -> int:
        return len(self._last)

    def _continues(self, last: Batch, item: Batch) -> bool:
        """False after a worker's restart, or when a stage has dropped a fragment in between."""
        if item.origins:
            before, now = last.origins[0], item.origins[0]
            if (before.restart, before.envs, before.first_row + last.length) != (now.restart, now.envs, now.first_row):
                return False
        # Workers of different groups have the same numbers, so origins settle it only within one group.
        return (self._one_group and bool(item.origins)) or links_up(last, item)

    def _warn_of_column_values(self, last: Batch, item: Batch) -> None:
        """All sequences in a buffer have one shape, so such a field cannot be spread over the rows."""
        before = dict(named_leaves(last.fields))
        for path, leaf in named_leaves(item.fields):
            if len(leaf) < item.length and not np.array_equal(leaf, before[path]):
                self._warned = True
                logger.warning(
                    "the field %r has one value for each column, which changes between fragments, so the %d rows "
                    "that NStepReturns carries over get the next fragment's; give it a value for each row",
                    path,
                    self.n - 1,
                )

    def _finish(self, last: Batch) -> Iterator[Batch]:
        """Yields the kept rows with the rewards that there are, padded with filler to the usual shape."""
        length = last.length
        shift = length - (self.n - 1)

        def pad(leaf: Array) -> Array:
            return leaf if len(leaf) < length else np.concatenate([leaf[shift:], np.zeros_like(leaf[:shift])])

        while last.valid[shift:].any():  # More than once where fragments are shorter than n - 1.
            origins = tuple(origin._replace(first_row=origin.first_row + shift) for origin in last.origins)
            last = Batch.unchecked(map_leaves(pad, last.fields), last.policy, origins)
            yield self._with_returns(last)

    def _with_returns(self, batch: Batch) -> Batch:
        ready, own = batch.length - (self.n - 1), batch.fields
        valid = own["valid"].copy()
        valid[ready:] = False
        reward = np.where(valid, own["reward"], 0).astype(np.float32)
        steps = np.ones(valid.shape, np.int32)
        terminated, counted = valid & own["terminated"], valid[:ready]
        spans = [counted]
        for ahead in range(1, self.n):
            before, rows = slice(ahead - 1, ahead - 1 + ready), slice(ahead, ahead + ready)
            counted = counted & own["valid"][rows] & ~(own["terminated"][before] | own["truncated"][before])
            reward[:ready] += np.where(counted, self.gamma**ahead * own["reward"][rows], 0)
            steps[:ready] += counted
            spans.append(counted)
            terminated[:ready] |= counted & own["terminated"][rows]
        discount = np.where(terminated, 0, self.gamma**steps).astype(np.float32)
        fields = {**own, "reward": reward, "discount": discount, "steps": steps, "valid": valid}
        if _info_shapes(batch):
            fields |= self._summed_infos(own, spans)
        return Batch.unchecked(fields, batch.policy, batch.origins, env_steps=batch.env_steps)

    def _summed_infos(self, own: Mapping[str, Tree], spans: list[Array]) -> dict[str, Tree]:
        """Sums the info fields as the reward is. `spans[k]` marks the rows whose sum takes the row k steps later."""
        ready, given = len(spans[0]), own["has_info"]
        totals = {key: np.zeros_like(own[key]) for key in given}
        has_info = {key: np.zeros_like(given[key]) for key in given}
        for key in given:
            for ahead, span in enumerate(spans):
                totals[key][:ready][span] += self.gamma**ahead * own[key][ahead : ahead + ready][span]
                has_info[key][:ready] |= span & given[key][ahead : ahead + ready]
        return {**totals, "has_info": has_info, "one_step": {**{key: own[key] for key in given}, "has_info": given}}


def _info_shapes(batch: Batch) -> dict[str, tuple[int, ...]]:
    """The shape of one step's value, for each info field. A user's own field named `has_info` marks none."""
    given = batch.fields.get("has_info")
    if not isinstance(given, Mapping) or not all(isinstance(batch.fields.get(key), np.ndarray) for key in given):
        return {}
    return {key: batch[key].shape[2:] for key in given}
