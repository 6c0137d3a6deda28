"""Trains on the same batches with 1, 2 and 4 devices, and pickles the results to the path that it is given.

JAX fixes its number of CPU devices when it loads, so this runs in a process of its own.
"""

import pathlib
import pickle
import sys

import jax
import numpy as np
import optax
from gymnasium.spaces import Box, Discrete

import flowrl
from flowrl.learning.local_devices import local_devices
from flowrl.learning.updates.update import TrainState
from tests.plans.toys import PLANS, Linear, compilations, counters, linear_for, make_plan

COUNTS = (1, 2, 4)


def with_td_errors(loss):
    def both(model, batch, context):
        per_row, metrics, _ = loss(model, batch, context)
        value = flowrl.unroll(model, batch, slice(None)).value
        return per_row, metrics, {"td_error": batch.reward + value[1:] - value[:-1], "reward": batch.reward}

    return both


# No case's columns, or its minibatches' rows or columns, divide among four devices.
CASES = {
    "blocks": ({"loss": flowrl.DQNLoss()}, 3),
    "column_minibatches": ({"loss": flowrl.APPOLoss(kl_target=1e-4), "epochs": 2, "minibatches": 3}, 1),
    "row_minibatches": (
        {"loss": with_td_errors(flowrl.PPOLoss()), "prepare": flowrl.GAE(), "epochs": 2, "minibatches": 3},
        1,
    ),
}


def make_batch(blocks):
    rng, shape = np.random.default_rng(0), (3, 9)
    valid = rng.random(shape) < np.linspace(1.5, 0.2, 9)  # The last devices get the most filler.
    return flowrl.Batch(
        obs=rng.normal(size=(4, 9, 2)).astype(np.float32),
        reward=np.where(valid, rng.normal(size=shape), np.nan).astype(np.float32),
        action=rng.integers(2, size=shape),
        log_prob=np.log(rng.uniform(0.3, 0.7, shape)).astype(np.float32),
        terminated=rng.random(shape) < 0.2,
        valid=valid,
        blocks=blocks,
    )


def run(case, count):
    options, blocks = CASES[case]
    policy = flowrl.Policy(flowrl.Spaces(Box(-9, 9, (2,)), Discrete(2)), Linear)
    shuffle = "rows" if case == "row_minibatches" else "columns"
    with flowrl.Learner(policy, optimizer=optax.sgd(0.1), shuffle=shuffle, num_devices=count, **options) as learner:
        learner.keep_target(every_updates=2, tau=1.0)
        with compilations() as first:
            learner.train(make_batch(blocks))
        with compilations() as second:
            metrics, outputs = learner.train(make_batch(blocks))
        return {
            "values": {"state": jax.device_get(learner.state)._asdict(), "metrics": metrics, "outputs": outputs},
            "compilations": (len(first), len(second)),
            "devices": len(learner.state.params["actor"].devices()),
        }


def run_plan(name, count):
    """Three updates of a whole plan. SGD, because Adam would hide a wrong factor in the gradients."""
    sizes = {"envs_per_worker": 3, "batch_size": 24 if name == "r2d2" else 18, "num_devices": count}
    plan = make_plan(name, env=counters(plan=name)[0], network=linear_for(name), optimizer=optax.sgd(0.01), **sizes)
    results = [(result.metrics, result.outputs) for result in plan | flowrl.Take(3)]
    state = plan.resources["learner"].state
    return {"values": (results, jax.device_get(state.params)), "devices": len(state.params["actor"].devices())}


def move_arrays(count):
    """What `Devices` does outside its compiled function."""
    devices, batch = local_devices(count), make_batch(1)
    state = devices.place(TrainState({"w": np.arange(3.0)}, None, {}, {}, np.zeros(2, np.uint32), np.int32(0)))
    transferred = devices.transfer(batch)
    changed = transferred.replace(reward=batch.reward + 1)
    return {
        "kind": type(devices).__name__,
        "state_copies": [shard.data.tolist() for shard in state.params["w"].addressable_shards],
        "writeable": devices.to_host(state.params)["w"].flags.writeable,
        "arranged": devices.arrange(batch)["reward"],
        "transferred": np.asarray(devices.fields(transferred)["reward"]),
        "batch_devices": len(devices.fields(transferred)["reward"].devices()),
        "changed": devices.fields(changed)["reward"],
    }


if __name__ == "__main__":
    results = {(case, count): run(case, count) for case in CASES for count in COUNTS}
    results |= {(name, count): run_plan(name, count) for name in PLANS for count in (1, 4)}
    results |= {("arrays", count): move_arrays(count) for count in COUNTS}
    pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(results))
