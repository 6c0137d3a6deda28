"""Times the gradient of the Nature CNN on one CPU thread, with flowrl's convolutions and with XLA's own.

python benchmarks/convolutions.py [--rows 256] [--rounds 9]
"""

from __future__ import annotations

import argparse
import os
import statistics
import time

import gymnasium as gym
import jax
import numpy as np

import flowrl
from flowrl.policies.weights import Params

FRAMES = (4, 84, 84)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9, help="turns of each side")
    options = parser.parse_args()
    os.environ["PJRT_NPROC"] = "1"
    spaces = flowrl.Spaces(gym.spaces.Box(0, 255, FRAMES, np.uint8), gym.spaces.Discrete(6))
    model = flowrl.Policy(spaces, flowrl.QNetwork).model
    frames = np.random.default_rng(0).integers(256, size=(2, options.rows, *FRAMES), dtype=np.uint8)

    def loss(params: Params, frames: jax.Array) -> jax.Array:
        batch = flowrl.Batch.unchecked({**fields, "obs": model.observe(frames, {})})
        return jax.numpy.square(flowrl.unroll(model.module(params), batch).q).mean()

    fields = jax.device_put(dict(flowrl.Batch(obs=frames, reward=np.zeros((1, options.rows))).fields))
    arguments = jax.device_put((model.initial_params(0), frames), jax.devices("cpu")[0])
    sides = {"flowrl": jax.jit(model.with_fast_convolutions(jax.grad(loss))), "XLA": jax.jit(jax.grad(loss))}
    took_ms: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + options.rounds):
        for name, gradient in sides.items():
            began = time.process_time()
            jax.block_until_ready(gradient(*arguments))
            took_ms[name].append(1e3 * (time.process_time() - began))
    ours, theirs = (statistics.median(times[1:]) for times in took_ms.values())
    print(f"CPU time for {options.rows} rows: flowrl {ours:.0f} ms, XLA {theirs:.0f} ms, ratio {theirs / ours:.2f}")


if __name__ == "__main__":
    main()
