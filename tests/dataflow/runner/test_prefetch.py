import threading

import pytest

from flowrl import Actors, AsyncGather, Chunk, Concurrently, Map, Prefetch, StageError, Stream, Take, Tap
from tests.dataflow.parts import Endless, Numbered, Uses, group

THREAD = Map(lambda _: threading.current_thread())


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("flowrl Prefetch")]


def test_upstream_runs_on_another_thread_and_order_and_flushes_are_kept():
    assert list(Stream([1]) | THREAD | Prefetch()) != [threading.current_thread()]
    plan = Stream(range(7)) | Chunk(2) | Prefetch(1) | Map(sum) | Prefetch(3) | Chunk(3)
    assert list(plan) == [[1, 5, 9], [6]]


def test_inline_actors_get_no_thread():
    assert set(Numbered(group(), [2, 2]) | AsyncGather() | THREAD | Prefetch()) == {threading.current_thread()}


@pytest.mark.parametrize("depth", [1, 3])
def test_it_runs_exactly_depth_items_ahead(depth):
    made, changed = [], threading.Condition()

    def note(item):
        with changed:
            made.append(item)
            changed.notify()

    for item in Endless() | Tap(note) | Prefetch(depth) | Take(20):
        with changed:
            assert changed.wait_for(lambda item=item: made[-1] >= item + depth, timeout=30)
            assert not changed.wait_for(lambda item=item: made[-1] > item + depth, timeout=0.005)


def test_an_upstream_error_comes_after_the_items_before_it():
    seen = []
    with pytest.raises(StageError, match="Map failed: ZeroDivisionError"):
        list(Stream([2, 1, 0, 5]) | Map(lambda n: 2 // n) | Prefetch(4) | Tap(seen.append))
    assert seen == [1, 2]


def test_a_downstream_error_or_a_break_stops_the_thread():
    with pytest.raises(StageError, match="ZeroDivisionError"):
        list(Stream(Endless()) | Prefetch() | Prefetch() | Map(lambda n: 1 / (n - 3)))
    for _ in Stream(Endless()) | Prefetch():
        break


def test_take_stops_one_branchs_thread_while_the_others_go_on():
    plan = Concurrently(a=Stream(Endless()) | Prefetch() | Take(3) | Map(str), b=Stream(range(50)) | Prefetch())
    results = list(plan)
    assert [item for item in results if isinstance(item, str)] == ["0", "1", "2"]
    assert [item for item in results if isinstance(item, int)] == list(range(50))


def test_it_gathers_from_ray_actors_on_its_thread(ray):
    results = list(Numbered(group(1, ray), [30]) | AsyncGather() | Chunk(4) | Prefetch(2))
    assert [item for chunk in results for item in chunk] == [(0, n) for n in range(30)]


def test_an_inline_actor_on_both_sides_serves_one_call_at_a_time():
    class Exclusive:
        def __init__(self, index):
            self.barrier = threading.Barrier(2)

        def met_another_call(self):
            try:
                self.barrier.wait(0.05)
            except threading.BrokenBarrierError:
                self.barrier.reset()
                return False
            return True

    actors = Actors(Exclusive, count=1, executor="inline")
    ask = Map(lambda met: met + actors.call_all("met_another_call"))
    assert list([[], [], []] | Uses(actors) | ask | Prefetch() | ask) == [[False, False]] * 3
