import pytest

from flowrl import Actors, ConfigError, ParallelCalls, Placement, SyncGather, Take
from flowrl.dataflow.actors.placement import PlacementError
from tests.runtime.toys import Probe


@pytest.mark.parametrize(
    ("wishes", "message"),
    [
        ({"cpus": -1}, "cpus must be 0 or"),
        ({"cpus": "2"}, "cpus must be 0 or"),
        ({"gpus": float("nan")}, "gpus must be 0 or"),
        ({"gpus": 1.5}, "a fraction of one or a whole number"),
        ({"memory_bytes": -1}, "memory_bytes must be"),
        ({"resources": ["licence"]}, "resources must be like"),
        ({"resources": {"GPU": 1}}, "ask for GPU with gpus="),
        ({"resources": {"licence": True}}, r"resources\['licence'\] must be"),
        ({"beside": "learner"}, "'driver' or a resource itself"),
        ({"beside": "driver", "together": True}, "not both"),
        ({"wait_s": 0}, "wait_s must be"),
    ],
)
def test_a_bad_placement_is_refused_when_made(wishes, message):
    with pytest.raises(ConfigError, match=message):
        Placement(**wishes)


def test_a_group_takes_only_a_placement():
    with pytest.raises(ConfigError, match="placement must be a Placement"):
        Actors(Probe, count=1, placement={"cpus": 1})


def test_a_plan_starts_the_group_that_its_actors_go_beside():
    anchor = Actors(Probe, count=1, name="anchor", executor="inline")
    actors = Actors(Probe, count=1, executor="inline", placement=Placement(beside=anchor, gpus=8))
    assert [anchor.running for _ in ParallelCalls(actors, "pid") | SyncGather() | Take(1)] == [True]
    assert not anchor.running


def test_embedded_ray_cannot_grow_so_it_refuses_without_waiting(ray):
    actors = Actors(Probe, count=2, placement=Placement(resources={"licence": 1}, wait_s=3600))
    with pytest.raises(PlacementError, match=r"(?s)actors needs 2 x \(1 licence\).*the driver's\): no licence"):
        actors.__enter__()
    assert not actors.running
