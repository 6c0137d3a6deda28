"""Makes the examples of what version 2 of a checkpoint added, which `test_formats_v2.py` opens.

    python -m tests.runs.make_saved_v2 tests/runs/saved/v2

Never remake them once that version is released: those files stand for what users have.
"""

import pathlib
import shlex
import sys
import tempfile

import numpy as np

import flowrl
import flowrl_plans
from flowrl.cli.main import main
from flowrl.testing import FakeWorkers
from tests.datasets.logs import logs_of
from tests.runs.make_saved import REPLAY, keep

_SMALL = f"--hidden-sizes [4] --envs-per-worker 2 --fragment-length 4 --eval-every-updates 0 --no-progress {REPLAY}"
RUNS = {
    "hindsight": "dqn --env flowrl/BitFlip-v1 --env-kwargs '{bits: 3}' --hindsight --info-fields is_success "
    "--n-step 1 --wrappers gymnasium.wrappers:RecordEpisodeStatistics --quantiles 2 --noisy",
    "statistics": "crossq",
}


def operators_plan():
    """A plan without JAX that has open episodes, and holds gradients with statistics."""
    arrays = {"main": {"w": np.ones(2, np.float32)}}
    gradients = flowrl.Gradients("policy", arrays, {"main": {"loss": 0.5}}, 3, 1, statistics=arrays)
    branches = flowrl.Fork(
        episodes=flowrl.WholeEpisodes(100),
        averaged=flowrl.Map(lambda batch: gradients) | flowrl.AverageGradients(100),
        held=flowrl.Map(lambda batch: gradients) | flowrl.Chunk(100),
    )
    return flowrl.ParallelRollouts(FakeWorkers(), fragment_length=3) | flowrl.SyncGather() | branches


def offline_plan():
    config = flowrl_plans.BCConfig(dataset=logs_of("CartPole-v1"), hidden_sizes=(4,), updates_per_sample=2)
    return flowrl_plans.bc(config)


def mixed_plan():
    sizes = {"hidden_sizes": (4,), "envs_per_worker": 2, "capacity": 64, "warmup_rows": 8, "batch_size": 8}
    return flowrl_plans.dqn(flowrl_plans.DQNConfig(dataset=logs_of("CartPole-v1"), eval_every_updates=0, **sizes))


PLANS = {"operators": operators_plan, "offline": offline_plan, "mixed": mixed_plan}


def make(folder):
    for name, flags in RUNS.items():
        with tempfile.TemporaryDirectory() as scratch:
            flags = f"{flags} {_SMALL} --warmup-rows 32 --stop-updates 10"
            assert main(["train", *shlex.split(flags), "--run-dir", scratch]) == 0
            keep(pathlib.Path(scratch), folder / name)
    for name, make_plan in PLANS.items():
        plan = make_plan()
        # So that no checkpoint records the config, with the temporary path of its dataset.
        for resource in plan.resources.values():
            resource.source_config = None
        with tempfile.TemporaryDirectory() as scratch:
            with flowrl.start(plan, run_dir=scratch, checkpoint_replay=True) as run:
                next(run)
                if name == "operators":
                    plan.resources["workers"].set_worker_env_params(0, goal=3)
                run.save()
            keep(pathlib.Path(scratch), folder / name)


if __name__ == "__main__":
    make(pathlib.Path(sys.argv[1]))
