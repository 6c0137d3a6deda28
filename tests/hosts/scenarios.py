"""What runs on the head: `python -m tests.hosts.scenarios FUNCTION [ARGUMENT...]` writes its result to notes.json."""

import contextlib
import json
import os
import pathlib
import socket
import sys
import time

import jax
import numpy as np
import optax

import flowrl
from flowrl import LearnerGroup, Placement, RayExecutor, RemoteEnvs, RolloutWorkers, TrainOneStep
from flowrl.runtime.placement.nodes import live_nodes
from flowrl.runtime.ray_compat import free_resources
from tests.hosts import network
from tests.hosts.network import ADDRESSES, CLUSTER
from tests.hosts.toys import ByHost, Reporting
from tests.learning.group.toys import assert_members_identical, before_next_update, make_batch, make_learner, on_actor
from tests.plans.toys import Linear, make_plan
from tests.runtime.toys import warnings_logged

ON_CLUSTER = {"executor": "ray", "address": CLUSTER}


def hosts_of(actors):
    return [on_actor(actors, index, lambda _: socket.gethostname()) for index in range(actors.count)]


def hosts_with_learners():
    """It waits until another driver has reserved room for two."""
    taken = set()
    with RayExecutor(CLUSTER):
        while len(taken) < 2:
            time.sleep(0.1)
            free = free_resources()
            taken = {node.host for node in live_nodes().values() if not free[node.id].get("learner")}
    return [name for name, address in ADDRESSES.items() if address in taken]


def normalizers():
    def reporting(model, batch, context):
        return flowrl.unroll(model, batch).value * 0, {}, {"obs": batch.obs[:-1, :, 0], "reward": batch.reward}

    places = {"worker_resources": {"apart": 0.6}, "resources_per_learner": {"apart": 0.4, "learner": 1}}
    sizes = {"num_workers": 2, "num_learners": 2, "envs_per_worker": 1, "fragment_length": 2}
    plan = make_plan(
        "a2c", env=ByHost, network=Linear, loss=reporting, normalize_obs=True, **places, **sizes, **ON_CLUSTER
    )
    group = plan.resources["learner"]
    with flowrl.start(plan) as run:
        next(run)
        moments = plan.resources["policy"].moments["obs"]
        outputs = next(run).outputs
        return {
            "hosts": [hosts_of(plan.resources["workers"]), hosts_of(group.members)],
            "moments": [moments.samples, moments.mean.item(), moments.variance.item()],
            "obs": outputs["obs"],
            "seeds": outputs["reward"][0],
        }


def slow_link():
    """The same synchronous run in one process, and with a learner and a worker behind a link of 2 Mbit/s."""
    settings = {"env": "tests.hosts.toys:cartpole", "optimizer": optax.sgd(0.01), "num_workers": 2}
    settings |= {"envs_per_worker": 8, "fragment_length": 32, "hidden_sizes": (64, 64)}
    places = {"worker_resources": {"apart": 0.6}, "resources_per_learner": {"apart": 0.4, "learner": 1}}
    alone = make_plan("ppo", executor="inline", **settings)
    apart = make_plan("ppo", num_learners=2, **places, **settings, **ON_CLUSTER)
    notes = {"alone": [result.metrics for result in alone | flowrl.Take(4)]}
    with warnings_logged() as warnings, flowrl.start(apart) as run:
        notes["apart"] = [next(run).metrics]
        with network.slowed("node-2", 2_000_000) as delayed_packets:
            notes["apart"] += [next(run).metrics for _ in range(3)]
            notes["delayed"] = delayed_packets()
        return notes | {"restarts": run.report()["restarts"], "warnings": warnings}


def remote_envs():
    remote = RemoteEnvs(envs_per_actor=3, placement=Placement(resources={"apart": 1}))
    policy = flowrl.Policy(Reporting, Linear)
    options = {"envs_per_worker": 6, "remote_envs": remote, "info_keys": ("host", "pid")}
    with RolloutWorkers(Reporting, policy, executor=RayExecutor(CLUSTER), **options) as workers:
        episodes = workers.call(0, "sample", 1).result().episodes
    return [episode.info for episode in sorted(episodes, key=lambda episode: episode.env)]


class FindingStandIn:
    """A network that, when it reaches a worker, gives that process a second CPU client as its default device."""

    def __reduce__(self):
        return find_stand_in, ()

    def __call__(self, *arguments):
        return Linear(*arguments)


def find_stand_in():
    from jaxlib import xla_client

    has_gpu = os.environ.get("JAX_PLATFORMS") != "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES")
    if has_gpu and jax.local_devices() == jax.devices("cpu"):  # The network may arrive more than once.
        found = xla_client.make_cpu_client().devices()
        jax.local_devices = lambda: found
        jax.config.update("jax_default_device", found[0])
    return Linear


def shared_gpu():
    def facts(worker):
        from jaxlib import xla_client

        options = xla_client.generate_pjrt_gpu_plugin_options()
        on_gpu = bool(jax.live_arrays(jax.local_devices()[0].client)) and jax.local_devices() != jax.devices("cpu")
        return [on_gpu, os.environ["CUDA_VISIBLE_DEVICES"], options["preallocate"], options["memory_fraction"]]

    settings = {"env": "CartPole-v1", "num_workers": 2, "worker_gpus": 0.5, "worker_resources": {"node-1": 1}}
    settings |= {"act_on_gpu": True, **ON_CLUSTER}
    with RayExecutor(CLUSTER):
        with flowrl.start(plan := make_plan("ppo", network=FindingStandIn(), **settings)) as run:
            notes = {"updates": next(run).updates}
            notes["workers"] = [on_actor(plan.resources["workers"], index, facts) for index in range(2)]
        try:
            flowrl.start(make_plan("ppo", network=Linear, **settings)).close()
        except flowrl.FlowrlError as error:
            notes["without"] = str(error)
    return notes


def cut_during_an_update(victim):
    index, executor = int(victim), RayExecutor(CLUSTER)
    one = {"learner": 1}
    group = LearnerGroup(
        make_learner(optax.adam(0.1)),
        num_learners=2,
        save_every_updates=2,
        executor=executor,
        placement=Placement(resources=one),
    )
    plan = flowrl.Stream([make_batch(seed) for seed in range(5)]) | TrainOneStep(group)
    on_head = Placement(resources={**one, network.HEAD: 1})
    with executor, contextlib.ExitStack() as holding_head:  # So that both members start on the other hosts.
        holding_head.enter_context(flowrl.Actors(str, count=1, executor=executor, placement=on_head))
        with warnings_logged() as warnings, flowrl.start(plan) as run:
            holding_head.close()
            versions, before = [next(run).updates for _ in range(3)], hosts_of(group.members)
            before_next_update(group, index, lambda: network.cut(before[index]))
            replace, noticed = group.members.replace, []
            group.members.replace = lambda *loss: (noticed.append(time.monotonic() - began), replace(*loss))
            began = time.monotonic()
            versions.append(next(run).updates)
            seconds = time.monotonic() - began
            versions.append(next(run).updates)
            report, state, after = run.report(), assert_members_identical(group), hosts_of(group.members)
    with make_learner(optax.adam(0.1)) as alone:
        for seed in (0, 1, 3, 4):  # The third batch's update was in no state that the driver had.
            alone.train(make_batch(seed))
        expected = alone.get_state()
    states = [jax.tree.leaves((one["params"], one["optimizers"])) for one in (state, expected)]
    notes = {"versions": versions, "seconds": seconds, "report": report, "states": states, "warnings": warnings}
    return notes | {"before": before, "after": after, "noticed_s": noticed[0]}


if __name__ == "__main__":
    notes = globals()[sys.argv[1]](*sys.argv[2:])
    pathlib.Path("notes.json").write_text(json.dumps(notes, default=lambda array: np.asarray(array).tolist()))
