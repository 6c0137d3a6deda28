"""Learner actors say when they leave a GPU idle. Only the warning is tested, so no actor starts."""

import pytest

import flowrl
from flowrl.learning import devices
from flowrl.runtime.placement import nodes
from tests.learning.test_learner import make


@pytest.mark.parametrize(
    ("drivers", "clusters", "reserved", "executor", "warnings"),
    [
        (True, 0, 0, "ray", 1),
        (False, 2, 0, "ray", 1),
        (False, 0, 0, "ray", 0),
        (True, 2, 0.5, "ray", 0),
        (True, 0, 0, "inline", 0),
    ],
)
def test_training_on_the_cpu_beside_a_gpu_is_warned_of(
    drivers, clusters, reserved, executor, warnings, monkeypatch, caplog
):
    monkeypatch.setattr(devices, "is_accelerator", lambda device: drivers)
    monkeypatch.setattr(nodes, "live_nodes", lambda: {"id": nodes.Node("id", "host", {"CPU": 4, "GPU": clusters})})
    store = flowrl.PolicyStore(make())
    learners = flowrl.LearnerActors(store, 16, executor=executor, placement=flowrl.Placement(gpus=reserved))
    learners._warn_of_idle_gpus()
    assert caplog.text.count("set learner_gpus") == warnings
