"""The bundles that a plan asks for."""

import pytest

import flowrl
from flowrl.runtime.placement.bundles import Layout
from flowrl.tune._groups import groups_of
from flowrl_plans import ApexConfig, PPOConfig, apex, ppo

CORE = {"CPU": 1}


def layout(plan, cores=64, **driver):
    return Layout.of(list(groups_of(plan, flowrl.Placement(**driver))), cores)


@pytest.mark.parametrize(
    ("settings", "cores", "bundles"),
    [
        ({"num_workers": 0}, 2, [CORE]),
        ({"num_workers": 2, "executor": "inline"}, 2, [CORE]),
        ({"num_workers": 2}, 8, [CORE] * 3),
        ({"num_workers": 2}, 2, [{"CPU": 0.666}] * 3),
        ({"num_workers": 2, "strict_placement": True}, 2.5, [{"CPU": 0.5}, CORE, CORE]),
        ({"num_workers": 2, "worker_cpus": 2}, 2, [{"memory": 1}, {"CPU": 2}, {"CPU": 2}]),
        ({"num_workers": 1, "worker_resources": {"licence": 1}}, 2, [CORE, {"CPU": 1, "licence": 1}]),
    ],
)
def test_each_worker_has_one_and_only_default_cores_are_shared(settings, cores, bundles):
    plan = ppo(PPOConfig(**settings))
    assert layout(plan, cores).bundles == bundles
    assert layout(plan, sum(bundle.get("CPU", 0) for bundle in bundles)).bundles == bundles  # As the trial sees it.


def test_shards_go_beside_the_driver():
    made = layout(apex(ApexConfig(num_workers=2, num_shards=2)), gpus=1)
    assert (made.bundles, made.assignments["replay"]) == ([{"CPU": 1, "GPU": 1}, CORE, CORE], ({}, [0, 0]))


def test_remote_envs_have_theirs():
    made = layout(ppo(PPOConfig(num_workers=2, envs_per_worker=2, remote_envs="lockstep", env_cpus=0.5)))
    assert made.bundles == [CORE] * 3 + [{"CPU": 0.5}] * 4
    assert made.assignments["workers[1].envs"] == ({"CPU": 0.5}, [5, 6])


def test_actors_that_must_share_a_node_share_a_bundle():
    first = flowrl.Actors(str, count=2, name="first", placement=flowrl.Placement(together=True, strict=True))
    second = flowrl.Actors(str, count=3, placement=flowrl.Placement(cpus=2, beside=first, strict=True))
    assert layout(flowrl.ParallelCalls(second, "upper") | flowrl.SyncGather()).bundles == [CORE, {"CPU": 8}]
