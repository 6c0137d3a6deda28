"""Times a learner alone with the Nature CNN, beside a bare jitted update of the same work, on whatever JAX finds.

    python benchmarks/learner.py [--rows 512] [--seconds 10] [--rounds 3] [--bfloat16]

Both make DQN updates with Adam on 84x84x4 frames. The bare update keeps one batch on the device, and never waits for
a result. flowrl runs a plan that is given host batches, and also reads each update's metrics, TD errors and weights.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax

import flowrl

ACTIONS, FRAMES = 6, (84, 84, 4)
OPTIMIZER = optax.adam(1e-4)


def make_batch(rows: int) -> flowrl.Batch:
    rng = np.random.default_rng(0)
    obs = rng.integers(256, size=(2, rows, *FRAMES), dtype=np.uint8)
    return flowrl.Batch(obs=obs, reward=rng.random((1, rows), np.float32), action=rng.integers(ACTIONS, size=(1, rows)))


def bare_updates(batch: flowrl.Batch, dtype: Any) -> Callable[[int], None]:
    """Returns a function that makes so many updates."""
    rng = np.random.default_rng(0)
    shapes = [(8, 8, 4, 32), (4, 4, 32, 64), (3, 3, 64, 64), (3136, 512), (512, ACTIONS)]
    params = [(jnp.float32(rng.normal(0, np.prod(s[:-1]) ** -0.5, s)), jnp.zeros(s[-1])) for s in shapes]

    def q_values(params: Any, x: Any) -> Any:
        x = (x / 255).astype(dtype)
        for (kernel, bias), stride in zip(params, (4, 2, 1), strict=False):
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, kernel.astype(dtype), (stride, stride), "VALID", None, None, layout)
            x = jax.nn.relu(x + bias.astype(dtype))
        x = jax.nn.relu(x.reshape(len(x), -1) @ params[3][0].astype(dtype) + params[3][1])
        return x @ params[4][0] + params[4][1]

    def loss(params: Any, target: Any, obs: Any, action: Any, reward: Any) -> Any:
        chosen = (q_values(params, obs[0]) * jax.nn.one_hot(action, ACTIONS)).sum(-1)
        return optax.huber_loss(reward + 0.99 * q_values(target, obs[1]).max(-1) - chosen).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, *fixed: Any) -> Any:
        changes, optimizer = OPTIMIZER.update(jax.grad(loss)(state[0], *fixed), state[1])
        return optax.apply_updates(state[0], changes), optimizer

    fixed = jax.tree.map(jnp.array, (params, batch.obs, batch.action[0], batch.reward[0]))
    state = [params, OPTIMIZER.init(params)]

    def run(count: int) -> None:
        for _ in range(count):
            state[:] = update(tuple(state), *fixed)
        jax.block_until_ready(state)

    return run


def make_plan(batch: flowrl.Batch, bfloat16: bool) -> flowrl.Stream[Any]:
    spaces = flowrl.Spaces(gym.spaces.Box(0, 255, FRAMES, np.uint8), gym.spaces.Discrete(ACTIONS))
    policy = flowrl.Policy(spaces, functools.partial(flowrl.QNetwork, hidden_sizes=(), dueling=False))
    learner = flowrl.Learner(policy, flowrl.DQNLoss(double=False), OPTIMIZER, num_devices=1, bfloat16=bfloat16)
    return (
        flowrl.Stream(itertools.repeat(batch))
        | flowrl.TransferToDevice(num_devices=1)
        | flowrl.Prefetch(1)
        | flowrl.TrainOneStep(learner)
        | flowrl.UpdateTargetNetwork(learner, every_updates=1000)
        | flowrl.Tap(lambda _: learner.weights())
    )


def seconds_for(updates: Callable[[int], Any], count: int) -> float:
    began = time.perf_counter()
    updates(count)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=512, help="in each update")
    parser.add_argument("--seconds", type=float, default=10.0, help="roughly, for each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bfloat16", action="store_true")
    options = parser.parse_args()
    batch = make_batch(options.rows)
    with flowrl.start(make_plan(batch, options.bfloat16)) as run:
        contestants = {
            "flowrl": lambda count: list(itertools.islice(run, count)),
            "bare update": bare_updates(batch, jnp.bfloat16 if options.bfloat16 else jnp.float32),
        }
        for updates in contestants.values():
            updates(2)
        count = max(2, round(options.seconds / seconds_for(contestants["bare update"], 1)))
        rounds = [[seconds_for(updates, count) for updates in contestants.values()] for _ in range(options.rounds)]
    speeds = [statistics.median(count * options.rows / took for took in each) for each in zip(*rounds, strict=True)]
    print(f"{jax.devices()[0].device_kind}, {options.rows} rows an update")
    for name, speed in zip(contestants, speeds, strict=True):
        print(f"{name:12} {speed:10,.0f} rows a second")
    print(f"ratio        {speeds[0] / speeds[1]:10.2f}")


if __name__ == "__main__":
    main()
