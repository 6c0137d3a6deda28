"""Measures a group of learners against one learner.

    python benchmarks/learner_group.py [--only speed traffic costs] [--learners 2] [--seconds 5] [--rounds 3]

speed    Updates a second of one learner on one core, and of a group with one core for each member, in turns. The work
         is a DQN update with Adam on 4,096 rows and three layers of 512 units. It needs an idle machine.
traffic  The bytes that the driver receives from Ray for each row that APPO and Ape-X train on, with 16 KB observations.
costs    What a group adds to a batch and to an update, for a network so small that its own work does not count.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

os.environ.setdefault("PJRT_NPROC", "1")  # One core for the learner in the driver, as for each member.

import gymnasium as gym
import numpy as np
import optax
from flax import nnx

import flowrl
import flowrl_plans

OBSERVATION = gym.spaces.Box(0, 1, (4096,), np.float32)


class Wide(gym.Env):
    """Has large observations, and nothing to learn."""

    observation_space, action_space = OBSERVATION, gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.np_random.random(OBSERVATION.shape, np.float32), {}

    def step(self, action: int) -> Any:
        return self.reset()[0], 1.0, self.np_random.random() < 0.01, False, {}


class Narrow(nnx.Module):
    """Has few weights, so that nearly all that the driver receives is rows, if any are."""

    def __init__(self, observation_space: Any, action_space: Any, rngs: nnx.Rngs) -> None:
        self.head = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, inputs: flowrl.Inputs) -> flowrl.Outputs:
        head = self.head(inputs.obs[:, :4])
        return flowrl.Outputs(distribution=flowrl.Categorical(head), value=head[:, 0], q=head)


@contextlib.contextmanager
def counting_received() -> Iterator[list[int]]:
    """Lists the size of every object that Ray hands to this process, whether it is a reply or was fetched."""
    from ray._private.serialization import SerializationContext

    sizes, deserialize = [], SerializationContext.deserialize_objects

    def counting(context: Any, objects: Any, *others: Any) -> Any:
        sizes.extend(memoryview(data).nbytes for data, *_ in objects if data is not None)
        return deserialize(context, objects, *others)

    with mock.patch.object(SerializationContext, "deserialize_objects", counting):
        yield sizes


def bytes_per_row(name: str, learners: int, batches: int = 20) -> tuple[float, int]:
    """What the driver receives for each trained row, and the size of an observation."""
    settings: dict[str, Any] = {"env": Wide, "num_workers": 1, "num_learners": learners, "normalize_obs": False}
    if name == "appo":
        plan = flowrl_plans.appo(flowrl_plans.APPOConfig(**settings), network=Narrow)
    else:
        settings |= {"capacity": 8192, "warmup_rows": 512, "updates_per_sample": 1, "eval_every_updates": 0}
        plan = flowrl_plans.apex(flowrl_plans.ApexConfig(**settings), network=Narrow)
    with flowrl.start(plan) as run:
        next(run)
        with counting_received() as sizes:
            rows = sum(result.batch.rows for result in itertools.islice(run, batches))
    return sum(sizes) / rows, OBSERVATION.sample().nbytes


def make_learner(learners: int, hidden_sizes: tuple[int, ...], epochs: int = 1) -> flowrl.Learner:
    def network(*spaces: Any) -> flowrl.QNetwork:
        return flowrl.QNetwork(*spaces, hidden_sizes=hidden_sizes)

    policy = flowrl.Policy(flowrl.Spaces(gym.spaces.Box(-9, 9, (16,)), gym.spaces.Discrete(4)), network)
    learner = flowrl.Learner(policy, flowrl.DQNLoss(), optax.adam(1e-4), epochs=epochs)
    return learner if learners == 1 else flowrl.LearnerGroup(learner, num_learners=learners)


def batch_times_s(learners: list[flowrl.Learner], rows: int, seconds: float, rounds: int) -> list[float]:
    """The median time of each learner for a batch, which includes getting the weights afterwards."""
    rng = np.random.default_rng(0)
    obs, reward = rng.normal(size=(2, rows, 16)).astype(np.float32), rng.random((1, rows), np.float32)
    batch = flowrl.Batch(obs=obs, reward=reward, action=rng.integers(4, size=(1, rows)))

    def time_s(learner: flowrl.Learner, seconds: float) -> float:
        began = time.perf_counter()
        for count in itertools.count(1):
            learner.train(batch)
            learner.weights()
            if (took_s := time.perf_counter() - began) >= seconds:
                return took_s / count
        raise AssertionError

    with contextlib.ExitStack() as stack:
        for learner in learners:
            stack.enter_context(learner).keep_target(every_updates=100, tau=1.0)
            time_s(learner, 0), time_s(learner, 0)
        turns = [[time_s(learner, seconds) for learner in learners] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*turns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=["speed", "traffic", "costs"])
    parser.add_argument("--learners", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5.0, help="for each turn")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    count, chosen = arguments.learners, arguments.only or ["speed", "traffic", "costs"]
    turns = arguments.seconds, arguments.rounds
    with flowrl.RayExecutor():
        if "speed" in chosen:
            one, group = batch_times_s([make_learner(n, (512, 512, 512)) for n in (1, count)], 4096, *turns)
            print(f"an update: {one * 1e3:.1f} ms on 1 learner, {group * 1e3:.1f} ms on {count}: {one / group:.2f} x")
        if "costs" in chosen:
            learners = [make_learner(n, (64, 64), epochs) for epochs in (1, 33) for n in (1, count)]
            one, group, one_of_33, group_of_33 = batch_times_s(learners, 16, *turns)
            update_s = ((group_of_33 - one_of_33) - (group - one)) / 32
            print(
                f"a group adds {(group - one - update_s) * 1e3:.2f} ms to a batch, {update_s * 1e3:.2f} ms to an update"
            )
        for name in ("appo", "apex") if "traffic" in chosen else ():
            (alone, row_bytes), (grouped, _) = (bytes_per_row(name, n) for n in (1, count))
            print(f"{name}: for a row with an observation of {row_bytes:,} bytes, the driver receives", end=" ")
            print(f"{alone:,.0f} bytes with 1 learner, and {grouped:,.1f} with {count}")


if __name__ == "__main__":
    main()
