import collections
import dataclasses
import itertools

import numpy as np
import pytest

from flowrl import Chunk, ConfigError, Filter, Flatten, Fork, Map, Operator, Shuffle, StageError, Stream, Take, Tap
from flowrl.dataflow.runner.run import Run


def test_each_call_works_on_a_fresh_copy():
    chunk = Chunk(2)
    first, second = chunk(range(3)), chunk("abc")
    assert list(zip(first, second, strict=True)) == [([0, 1], ["a", "b"]), ([2], ["c"])]
    assert chunk.held() == 0


def test_an_item_passes_every_stage_before_the_next_is_read():
    log = []
    plan = Stream(["ab", "c"]) | Tap(log.append) | Flatten() | Map(str.upper) | Tap(log.append)
    assert log == []
    assert list(plan) == ["A", "B", "C"]
    assert log == ["ab", "A", "B", "c", "C"]


def test_false_items_and_none_are_items_like_any_other():
    items = [None, 0, "", [], False]
    assert list((Map(lambda item: item) | Filter(lambda _: True) | Chunk(2) | Flatten())(items)) == items


def test_flushing_runs_from_the_first_stage_to_the_last():
    assert list((Chunk(2) | Chunk(2))(range(5))) == [[[0, 1], [2, 3]], [[4]]]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_take_reads_no_more_than_it_yields(count):
    source = itertools.count()
    assert list(Take(count)(source)) == list(range(count))
    assert next(source) == count


def test_take_flushes_what_follows_and_drops_what_came_before():
    seen = []
    assert list((Shuffle(1) | Take(3) | Chunk(2))(itertools.count())) == [[0, 1], [2]]
    assert len(list((Shuffle(5) | Tap(seen.append) | Take(2))(itertools.count()))) == len(seen) == 2


def test_take_stops_a_stage_in_the_middle_of_an_item_or_of_its_flush():
    assert list((Flatten() | Take(2))([itertools.count()])) == [0, 1]
    assert len(list((Shuffle(10) | Take(2))(range(5)))) == 2


def test_a_finished_operator_is_flushed_once():
    class SumToTen(Operator):
        total = 0

        def process(self, item):
            self.total += item
            self.finished = self.total >= 10
            return ()

        def flush(self):
            yield self.total

    assert list(SumToTen()(itertools.count())) == list(SumToTen()(range(5))) == [10]


def test_shuffle_follows_the_runs_seed_and_stays_within_its_window():
    def shuffled(seed):
        return list(Run((Stream(range(50)) | Shuffle(4)).stages, seed=seed).results())

    assert shuffled(1) == shuffled(1) != shuffled(2)
    assert sorted(shuffled(1)) == list(range(50))
    assert all(item < position + 4 for position, item in enumerate(shuffled(1)))


def test_fork_serves_and_flushes_its_branches_in_order():
    fork = Fork(a=Chunk(2), b=Map(str) | Chunk(2))
    assert list(fork(range(3))) == [[0, 1], ["0", "1"], [2], ["2"]]
    assert list((fork | Chunk(9))(range(1))) == [[[0], ["0"]]]


def test_fork_goes_on_until_its_last_branch_has_finished():
    source = itertools.count()
    assert list(Fork(a=Take(1), b=Fork(c=Take(0), d=Take(3) | Map(str)))(source)) == [0, "0", "1", "2"]
    assert next(source) == 3


def test_take_after_a_fork_stops_the_later_branches():
    seen = []
    assert list((Fork(a=Map(str), b=Tap(seen.append)) | Take(3))(itertools.count())) == ["0", 0, "1"]
    assert seen == [0]


@pytest.mark.parametrize(
    ("item", "message"),
    [("abc", "str; write yield"), (collections.namedtuple("Pair", "a b")(1, 2), "Pair"), (None, r"NoneType; .*\(\)")],
)
def test_returning_an_item_instead_of_yielding_it_is_an_error(item, message):
    class Returns(Operator):
        def process(self, item):
            return item

    with pytest.raises(StageError, match=rf"process\(\) must yield its items, but it returned {message}"):
        list(Returns()([item]))


def test_an_iterable_with_an_or_operator_of_its_own_is_a_source_like_any_other():
    rows = np.arange(4).reshape(2, 2)
    assert list(Map(sum)(rows)) == list(rows | Map(sum)) == [1, 5]
    assert list(Map(str.upper)({"a": 1}.keys())) == ["A"]


def test_an_operator_may_be_a_frozen_dataclass():
    @dataclasses.dataclass(frozen=True)
    class Scale(Operator):
        factor: int

        def process(self, item):
            yield self.context.stage, self.factor * item

    assert list(Scale(3).named("Triple")([2])) == [("Triple", 6)]


@pytest.mark.parametrize(
    "make", [lambda: Chunk(0), lambda: Shuffle(1.5), lambda: Take(-1), lambda: Map(3), Fork, lambda: Fork(a=abs)]
)
def test_bad_arguments_are_refused_at_once(make):
    with pytest.raises(ConfigError):
        make()
