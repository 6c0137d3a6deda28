"""Measures the time and memory that it takes to load and check a dataset, at two sizes.

    python benchmarks/offline/opening.py [--rounds 3]

It needs Linux and the `offline` extra. Episodes have 1,000 steps of HalfCheetah's shapes in float32, so loading
saves nothing by narrowing them. Memory is the growth of the peak resident size of a fresh process. It rewrites its
table in docs/performance.md.
"""

from __future__ import annotations

import argparse
import json
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from gymnasium import spaces

import flowrl

ROOT = pathlib.Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks.harness.tables import rewrite  # noqa: E402

SIZES, EPISODE_STEPS, OBSERVED, ACTED = (100_000, 1_000_000), 1000, 17, 6


def write(path: pathlib.Path, steps: int) -> int:
    """Writes random episodes, and returns the bytes of their arrays."""
    rng = np.random.default_rng(0)
    shapes = {"obs": (steps, OBSERVED), "action": (steps, ACTED), "reward": (steps,)}
    arrays = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    arrays["terminated"] = np.arange(1, steps + 1) % EPISODE_STEPS == 0
    flowrl.write_dataset(path, **arrays, action_space=spaces.Box(0, 1, (ACTED,)))
    return sum(array.nbytes for array in arrays.values())


def measure(path: str) -> dict[str, float]:
    """Opens the dataset up to its first sample, once the libraries have been imported and the network checked."""
    dataset = flowrl.Dataset(path)
    policy = flowrl.Policy(dataset.spaces, flowrl.ActorCritic, normalize_obs=True)
    policy.check_acting()
    source = flowrl.ReadDataset(dataset, policy, batch_size=256)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, began = _peak_bytes(), time.process_time()
    next(iter(source))
    return {"seconds": time.process_time() - began, "bytes": _peak_bytes() - before}


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure)))
        return
    with tempfile.TemporaryDirectory() as folder:
        own_bytes = {steps: write(pathlib.Path(folder, str(steps)), steps) for steps in SIZES}
        runs: dict[int, list[dict[str, float]]] = {steps: [] for steps in SIZES}
        for steps in SIZES * arguments.rounds:
            command = [sys.executable, __file__, "--measure", f"{folder}/{steps}"]
            runs[steps].append(json.loads(subprocess.check_output(command)))
    rows = ["| Steps | Its arrays | CPU time | Peak memory | To its arrays |", "|---|---|---|---|---|"]
    for steps, own in own_bytes.items():
        seconds, peak = (statistics.median(run[key] for run in runs[steps]) for key in ("seconds", "bytes"))
        rows.append(
            f"| {steps:,} | {own / 1e6:.1f} MB | {seconds:.2f} s | {peak / 1e6:.1f} MB | {peak / own:.2f} times |"
        )
    print(table := "\n".join(rows))
    page = ROOT / "docs" / "performance.md"
    page.write_text(rewrite(page.read_text("utf-8"), {"opening": table}), "utf-8")


if __name__ == "__main__":
    main()
