"""A shard's contents as arrays, which can be saved, and dealt out to another number of shards."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypedDict

import numpy as np

from flowrl.replay.streamed import blocks, bytes_per_row
from flowrl.trees import Array, Tree, map_leaves, map_named_leaves, named_leaves

Rows: TypeAlias = dict[str, Tree]
"""One entry for each slot, oldest first, under `fields`, `valid` and `priority`. Any leaf may be a `StreamedArray`.

Transitions also have `frames`, the fields with a successor, and `ahead`: how many slots later a valid row's
successor lies. Only `stacks` does not go by slot. It holds the planes of each image in `obs`, and the entries
hold indices into those. With hindsight, `next` is like `ahead` for a single step, and `episode` has one number for
all the rows of an episode, which no other episode in any shard has.
"""


class Dump(TypedDict):
    """What one shard holds of one policy, as it is saved."""

    policy: str
    max_priority: float
    sequence_length: int | None
    rows: Rows


class Span(NamedTuple):
    """The slots of some rows from `start` to `stop`. Those from there to `end` count only as successors."""

    rows: Rows
    start: int
    stop: int
    end: int


def deal(shards: Sequence[Rows], count: int) -> list[list[Span]]:
    """Splits the slots of some shards evenly over `count` others. Each valid row goes to exactly one."""
    firsts = [0, *itertools.accumulate(len(rows["valid"]) for rows in shards)]
    cuts = firsts if len(shards) == count else np.linspace(0, firsts[-1], count + 1).astype(int).tolist()
    return [
        [
            _span(rows, max(start, first) - first, min(stop, last) - first)
            for rows, (first, last) in zip(shards, itertools.pairwise(firsts), strict=True)
            if max(start, first) < min(stop, last)
        ]
        for start, stop in itertools.pairwise(cuts)
    ]


def pieces(spans: Sequence[Span], slots: int) -> Iterator[Rows]:
    """The newest `slots` slots of some spans, as small `Rows` to be loaded one after another.

    A piece brings either planes or entries. The entries' indices count through all the planes before them.
    Successors lie later than their rows, so leaving out the oldest slots cuts none off.
    """
    excess = sum(span.end - span.start for span in spans) - slots
    sent = collections.Counter[str]()
    for span in spans:
        if (start := span.start + max(0, excess)) < span.end:
            yield from _pieces(span._replace(start=start), sent)
        excess -= span.end - span.start


def _span(rows: Rows, start: int, stop: int) -> Span:
    end = stop
    if "ahead" in rows and stop < len(rows["valid"]):
        for block in blocks(start, stop, bytes_per_row(rows["ahead"])):
            successors = np.arange(block.start, block.stop) + rows["ahead"][block]
            end = int(successors[rows["valid"][block]].max(initial=end - 1)) + 1
    return Span(rows, start, stop, end)


def _pieces(span: Span, sent: collections.Counter[str]) -> Iterator[Rows]:
    entries = {key: part for key, part in span.rows.items() if key != "stacks"}
    stacks = span.rows.get("stacks", {})
    obs_key = "frames" if "frames" in entries else "fields"
    no_planes = {path: {**stack, "planes": stack["planes"][:0]} for path, stack in stacks.items()}
    no_entries = _taken(entries, slice(0))
    numbers: dict[str, Array] = {}
    for path, stack in stacks.items():
        planes, indices = stack["planes"], dict(named_leaves(entries[obs_key]))[path]
        used = np.zeros(len(planes), bool)
        for block in blocks(span.start, span.end, bytes_per_row(indices)):
            used[indices[block]] = True
        numbers[path] = sent[path] + np.cumsum(used) - 1
        sent[path] += int(np.count_nonzero(used))
        for block in blocks(0, len(planes), bytes_per_row(planes)):
            if used[block].any():
                yield {**no_entries, "stacks": {**no_planes, path: {**stack, "planes": planes[block][used[block]]}}}
    for block in blocks(span.start, span.end, sum(bytes_per_row(leaf) for _, leaf in named_leaves(entries))):
        piece = _taken(entries, block)
        piece[obs_key] = map_named_leaves(
            lambda path, leaf: numbers[path][leaf] if path in numbers else leaf, piece[obs_key]
        )
        if block.stop > span.stop:
            piece["valid"] = piece["valid"] & (np.arange(block.start, block.stop) < span.stop)
        yield {**piece, "stacks": no_planes}


def _taken(entries: Rows, block: slice) -> Rows:
    return dict(map_leaves(lambda leaf: leaf[block], entries))
