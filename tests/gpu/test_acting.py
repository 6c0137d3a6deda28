"""Policies that act on a GPU give what they give on the CPU."""

import gc
import os

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import flowrl
from flowrl import ConfigError, Placement, PolicyStore, RemoteEnvs, RolloutWorkers
from flowrl.policies.functions import RecurrentState
from flowrl.policies.inference.accelerator import AcceleratorInference
from flowrl.policies.inference.xla import XlaInference
from tests.envs.multi_agent_fakes import Staggered
from tests.plans.toys import Linear, compilations, make_plan
from tests.policies.inference import test_inference as suite
from tests.rollout.harness import CountingFromSeven, check_layout, make_workers, sample

slow = pytest.mark.slow
SUITE = [
    suite.test_loading_other_weights_traces_nothing,
    suite.test_weights_may_differ_in_which_arrays_they_hold,
    suite.test_the_state_of_one_call_goes_into_the_next,
]


@pytest.fixture(autouse=True)
def _full_precision(monkeypatch):
    """Turns TF32 off, and undoes what workers set for the driver."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def acted_on(monkeypatch):
    """The devices on which compiled policies have made their actions."""
    devices = set()
    for inference in (XlaInference, AcceleratorInference):

        def noting(self, fields, fetch=inference._fetch):
            devices.update(leaf.device for leaf in jax.tree.leaves(fields))
            return fetch(self, fields)

        monkeypatch.setattr(inference, "_fetch", noting)
    return devices


@pytest.mark.parametrize(
    "name", [name if "masked" in name else pytest.param(name, marks=slow) for name in suite.POLICIES]
)
def test_it_acts_as_the_function_does(name, on_cpu):
    with on_cpu():
        suite.calls_of(name)
    suite.test_weights_that_are_loaded_together_each_act_as_the_function_does(AcceleratorInference, name)


@pytest.mark.parametrize("test", SUITE, ids=lambda test: test.__name__)
def test_it_passes_the_rest_of_the_suite_of_every_inference(test):
    test(AcceleratorInference)


def test_the_state_stays_there_and_weights_leave_when_they_are_dropped(gpus):
    def held():
        gc.collect()
        return [array.device for array in jax.live_arrays(gpus[0].client) if array.shape == (12_345,)]

    act = AcceleratorInference(suite.scaled).load(suite.scale_by(1, large=np.zeros(12_345, np.float32)))
    _, state = act(np.float32([1, 2]), RecurrentState(np.float32([0, 10]), np.zeros(2, bool)), None, None)
    assert (state.device, held()) == (gpus[0], [gpus[0]])
    del act
    assert not held()


@pytest.mark.parametrize("remote", [None, RemoteEnvs(asynchronous=True, min_batch=2, envs_per_actor=2)])
def test_a_worker_makes_the_cpus_fragments_and_compiles_once_for_batches_of_any_size(remote, gpus, acted_on):
    def fragments(act_on_gpu):
        with make_workers("plain", CountingFromSeven, envs=5, remote_envs=remote, act_on_gpu=act_on_gpu) as workers:
            return sample(workers, 6)

    with compilations() as compiled:
        there = fragments(True)
    assert acted_on == {gpus[0]}
    assert sum("jit(act)" in str(one) for one in compiled) == 1
    check_layout(there)
    for one, other in zip(there, fragments(False), strict=True):
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), dict(one.batch.fields), dict(other.batch.fields))


def test_many_agents_act_there(gpus, acted_on):
    env, runs = flowrl.EnvFactory(Staggered), []
    for act_on_gpu in (True, False):
        store = PolicyStore(flowrl.Policy(env.agent_spaces["agent_0"], Linear))
        with RolloutWorkers(env, store, envs_per_worker=2, act_on_gpu=act_on_gpu) as workers:
            runs.append([dict(batch.fields) for batch in sample(workers)[0].batches])
    assert runs[0]
    assert acted_on == {gpus[0]}
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), *runs)


@slow
def test_a_plan_trains_and_evaluates_with_both_the_policy_and_the_learner_there(gpus, acted_on):
    settings = {"env": "CartPole-v1", "network": Linear, "eval_every_updates": 1, "eval_episodes": 1}
    runs = []
    for act_on_gpu in (True, False):
        plan = make_plan("ppo", act_on_gpu=act_on_gpu, **settings)
        runs.append([result.metrics for result in plan | flowrl.Take(3)])
        assert plan.resources["eval_workers"].act_on_gpu == act_on_gpu
    assert acted_on == {gpus[0]}
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), *runs)


def test_without_a_gpu_it_is_refused_before_an_env_is_stepped(on_cpu, monkeypatch):
    monkeypatch.setattr(RolloutWorkers, "start", lambda self: pytest.fail("the workers were started"))
    with on_cpu(), pytest.raises(ConfigError, match="act_on_gpu is set, but JAX finds no GPU"):
        flowrl.start(make_plan("ppo", env="CartPole-v1", act_on_gpu=True))


def test_workers_on_ray_must_reserve_a_gpu():
    with pytest.raises(ConfigError, match="set worker_gpus"):
        flowrl.start(make_plan("ppo", env="CartPole-v1", executor="ray", num_workers=2, act_on_gpu=True))


def test_a_reserved_gpu_is_for_the_envs_unless_the_policy_is_to_act_on_it():
    def env_vars(**options):
        return make_workers(executor="ray", num_workers=2, placement=Placement(gpus=1), **options).env_vars

    assert env_vars()["JAX_PLATFORMS"] == "cpu"
    assert "JAX_PLATFORMS" not in env_vars(act_on_gpu=True)


def test_workers_that_share_a_gpu_take_memory_as_needed_up_to_their_share_and_the_driver_leaves_it():
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options_of_jax

    del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
    workers = make_workers(executor="ray", num_workers=4, placement=Placement(gpus=0.25), act_on_gpu=True)
    assert options_of_jax()["preallocate"] is False
    of_the_node = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}
    os.environ.update(of_the_node | workers.env_vars)
    assert (options_of_jax()["preallocate"], options_of_jax()["memory_fraction"]) == (False, 0.25)


@pytest.mark.parametrize(
    ("num_workers", "eval_workers", "worker_gpus", "evaluates_there"),
    [(0, 0, 0, True), (0, 1, 0, False), (0, 1, 0.5, True), (2, 0, 0.25, False), (2, 1, 0.25, True)],
)
def test_evaluation_uses_a_gpu_where_one_has_been_asked_for(num_workers, eval_workers, worker_gpus, evaluates_there):
    counts = {"num_workers": num_workers, "eval_workers": eval_workers, "worker_gpus": worker_gpus}
    resources = make_plan("ppo", executor="ray", act_on_gpu=True, eval_every_updates=1, **counts).resources
    assert (resources["workers"].act_on_gpu, resources["eval_workers"].act_on_gpu) == (True, evaluates_there)
