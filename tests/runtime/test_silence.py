"""When a node counts as cut off, on a clock and a network that the test controls."""

import copy
import types

import pytest

from flowrl import ConfigError
from flowrl.runtime import ray_calls, silence
from flowrl.runtime.silence import NodeWatch, Silence
from tests.runtime.apart import observe

NODES = {"a": "host-a:1", "b": "host-b:1"}


@pytest.fixture
def world(monkeypatch):
    world = types.SimpleNamespace(now=1000.0, down=set(), in_use={"a", "b"}, head_answers=True, reported=[])

    def check_answers(address):
        if address in world.down:
            raise ConfigError("no answer")

    def wait(seconds):
        for _ in range(seconds // 2):
            watch.check()
            world.now += 2

    monkeypatch.setattr(silence, "check_answers", check_answers)
    monkeypatch.setattr(silence, "raylets", lambda: NODES)
    monkeypatch.setattr(silence, "time", types.SimpleNamespace(monotonic=lambda: world.now))
    monkeypatch.setattr(silence, "SILENCE", Silence())
    watch = NodeWatch(lambda: world.in_use, lambda: world.head_answers, lambda node, _: world.reported.append(node))
    world.wait = wait
    return world


def test_a_node_is_reported_after_twenty_silent_seconds_and_can_be_used_again_once_it_answers(world):
    world.wait(2)
    world.down.add(NODES["b"])
    world.wait(20)
    assert (world.reported, silence.SILENCE.cut_off()) == ([], frozenset())
    world.wait(2)
    assert (world.reported, silence.SILENCE.is_cut_off(NODES["b"])) == (["b"], True)
    world.in_use, world.down = {"a"}, set()
    world.wait(2)
    assert not silence.SILENCE.cut_off()


@pytest.mark.parametrize("outcome", ["answers", "is cut off", "is found dead by Ray", "is no longer asked"])
def test_a_silent_node_is_in_doubt_until_it(world, outcome, monkeypatch):
    world.wait(2)
    assert not silence.any_node_in_doubt()
    world.down.add(NODES["b"])
    world.wait(18)
    assert silence.any_node_in_doubt()
    if outcome == "is found dead by Ray":
        monkeypatch.setattr(silence, "raylets", lambda: {"a": NODES["a"]})
    elif outcome == "is no longer asked":
        world.now += 20
    else:
        world.down = set() if outcome == "answers" else world.down
        world.wait(4)
    assert not silence.any_node_in_doubt()


def test_short_silences_do_not_add_up(world):
    for down in [set(), {NODES["b"]}] * 4:
        world.down = down
        world.wait(16)
    assert world.reported == []


def test_a_node_that_lost_its_last_actor_is_still_found_cut_off_and_in_the_end_forgotten(world):
    world.wait(2)
    world.in_use, world.down = {"a"}, {NODES["b"]}
    world.wait(30)
    assert (world.reported, silence.SILENCE.is_cut_off(NODES["b"])) == ([], True)
    world.wait(100)
    assert not silence.SILENCE.cut_off()


def test_a_node_that_never_answered_is_left_to_ray(world):
    world.down.add(NODES["b"])
    world.wait(60)
    assert (world.reported, silence.SILENCE.cut_off()) == ([], frozenset())


def test_no_node_is_blamed_while_the_head_is_silent_too(world):
    world.wait(2)
    world.down, world.head_answers = set(NODES.values()), False
    world.wait(60)
    assert world.reported == []


def test_a_shared_value_is_stored_anew_by_its_maker_once_for_each_node_that_is_cut_off(world, monkeypatch):
    store = []
    monkeypatch.setattr(ray_calls, "SILENCE", silence.SILENCE)
    monkeypatch.setattr("ray.put", lambda data: store.append(data) or len(store) - 1)
    monkeypatch.setattr("ray.get", store.__getitem__)
    large, small = ray_calls.Packed("large", inline_limit_bytes=0), ray_calls.Packed("small")
    elsewhere, stored = copy.copy(large), []
    world.wait(2)
    for node in "ba":
        world.down.add(NODES[node])
        world.wait(22)
        assert [copy.copy(one).get() for one in (large, large, small, elsewhere)] == [
            "large",
            "large",
            "small",
            "large",
        ]
        stored.append((len(store), copy.copy(large)._data, copy.copy(elsewhere)._data))
    assert stored == [(2, 1, 0), (3, 2, 0)]

    world.down.remove(NODES["a"])  # It comes back, may fetch the value, and is cut off again.
    world.wait(22)
    assert copy.copy(large)._data == 2
    world.down.add(NODES["a"])
    world.wait(22)
    assert copy.copy(large)._data == 3


@pytest.mark.slow
def test_an_actor_on_a_silent_node_is_replaced_on_another_before_ray_finds_the_node_dead(tmp_path):
    notes = observe("silent_node_scenario", tmp_path)
    assert "has not answered for 20 s" in notes["reason"]
    assert (notes["moved"], notes["alive_to_ray"]) == (True, True)
    assert notes["took_s"] < 60
