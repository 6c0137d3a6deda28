"""d3rlpy's updates on the episodes in an .npz file, until it is ended. It reports as flowrl's metrics.jsonl does.

    python peer_d3rlpy.py FOLDER EPISODES.npz PLAN THREADS SEED

It runs the loop inside d3rlpy's `fit`, without that loop's logging.
"""

from __future__ import annotations

import itertools
import json
import pathlib
import sys
import time

import d3rlpy
import numpy as np
import torch

BATCH_SIZE, REPORT_EVERY_S = 256, 0.2

# Its defaults are two critics and 256 x 256 networks. flowrl's CQL keeps the penalty's weight fixed.
CONFIGS = {
    "iql": (d3rlpy.algos.IQLConfig, {}),
    "td3-bc": (d3rlpy.algos.TD3PlusBCConfig, {}),
    "cql": (d3rlpy.algos.CQLConfig, {"alpha_learning_rate": 0.0, "n_action_samples": 10}),
}


def main(folder: str, episodes: str, plan: str, threads: str, seed: str) -> None:
    torch.set_num_threads(int(threads))
    torch.distributions.Distribution.set_default_validate_args(False)
    d3rlpy.seed(int(seed))
    dataset, (config, options) = d3rlpy.dataset.MDPDataset(**np.load(episodes)), CONFIGS[plan]
    algorithm = config(batch_size=BATCH_SIZE, **options).create(device="cpu")
    algorithm.build_with_dataset(dataset)
    pathlib.Path(folder).mkdir()
    began, reported_s = time.monotonic(), 0.0
    for updates in itertools.count(1):
        algorithm.update(dataset.sample_transition_batch(BATCH_SIZE))
        if (elapsed_s := time.monotonic() - began) - reported_s >= REPORT_EVERY_S:
            reported_s, counts = elapsed_s, {"env_steps": 0, "trained_rows": updates * BATCH_SIZE, "updates": updates}
            with pathlib.Path(folder, "metrics.jsonl").open("a") as file:
                print(json.dumps({"elapsed_s": elapsed_s, **counts}), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
