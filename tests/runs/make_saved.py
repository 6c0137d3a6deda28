"""Makes the examples of stored formats that `test_formats.py` opens.

    python -m tests.runs.make_saved tests/runs/saved/v3

Run it once for each release that changes a format, into a new folder. Never remake the folder of a released
version: those files stand for what users have. The files under `configs` are typed, as users type theirs.
`make_saved_v2.py` made the examples of what version 2 added.
"""

import dataclasses
import functools
import json
import pathlib
import shutil
import sys
import tempfile
import typing

import gymnasium as gym
import numpy as np

import flowrl
import flowrl_plans
from flowrl.cli.main import main
from flowrl.testing import fake_batches

_SMALL = "--hidden-sizes [4] --envs-per-worker 2 --fragment-length 4 --target-every-updates 4 --no-progress"
REPLAY = "--capacity 64 --updates-per-sample 2 --batch-size 8 --rows-per-env-step 1 --checkpoint-replay"
_EARLY = f"{REPLAY} --warmup-rows 32 --normalize-obs --stop-updates 10"
RUNS = {
    "on-policy": "appo --executor inline --epochs 1 --stop-updates 10",
    "prioritized": f"dqn {_EARLY} --eval-every-updates 6 --eval-episodes 2",
    "sequences": f"r2d2 {_EARLY} --executor inline --eval-every-updates 0 --memory-size 2 --burn-in 2 --n-step 2",
    "continuous": f"sac {_EARLY} --eval-every-updates 0",
    "league": "league --env flowrl/TwoCartPoles-v1 --num-workers 0 --eval-every-updates 0 --snapshot-every-updates 8 "
    f"{REPLAY} --normalize-obs --stop-updates 20",
}
KEPT = ("run.json", "config.json", "metrics.jsonl", "profile.json", "checkpoints")


def operators_plan():
    """A plan without JAX that holds images in replay, each kind of item, and the other operators that have a state."""
    episode = flowrl.Episode(1.5, 2, info={"level": 3.0}, seats=(("red", "main", 1.0),))
    gradients = flowrl.Gradients("policy", {"main": {"w": np.ones(2, np.float32)}}, {"main": {"loss": 0.5}}, 3, 1)
    result = flowrl.TrainResult(updates=2, episodes=(episode,), evaluation=flowrl.Evaluation((episode,), 2))
    plain = {"$": (1, "a", None), 3: [float("inf"), 2**100, np.float32(0.1), np.zeros((0, 3), np.int8)]}

    def as_images(batch):
        return batch.replace(obs=np.broadcast_to(batch.obs.astype(np.uint8)[..., None, None], (5, 2, 4, 32, 32)))

    branches = flowrl.Fork(
        images=flowrl.Map(as_images) | flowrl.StoreToReplay(flowrl.ReplayBuffer(32, priority_alpha=0.5)),
        joined=flowrl.NStepReturns(n=2, gamma=0.5) | flowrl.Sequences(burn_in=1),
        mixed=flowrl.MixInReplay(2, replays_per_fragment=0.5) | flowrl.ConcatBatches(rows=800),
        averaged=flowrl.Map(lambda batch: gradients) | flowrl.AverageGradients(100),
        held=flowrl.Map(lambda batch: [result, gradients, plain]) | flowrl.Chunk(100),
        shuffled=flowrl.Take(100) | flowrl.Shuffle(100),
    )
    return flowrl.Concurrently(rows=fake_batches(100) | branches, schedule=flowrl.RoundRobin())


def network_shapes():
    """The path and shape of each array of the built-in networks, whose CNNs are too large to keep."""
    box = functools.partial(gym.spaces.Box, 0, 1)
    observations = gym.spaces.Dict(large=box((4, 36, 36)), small=box((16, 16, 3)), global_state=box((3,)))
    networks = {
        "ActorCritic": (functools.partial(flowrl.ActorCritic, memory="gru"), box((2,))),
        "QNetwork": (functools.partial(flowrl.QNetwork, memory="lstm"), gym.spaces.Discrete(3)),
        "QActorCritic": (flowrl.QActorCritic, box((2,))),
    }
    models = {
        name: flowrl.Policy(flowrl.Spaces(observations, own), make).model for name, (make, own) in networks.items()
    }
    return {name: {path: str(array.shape) for path, array in model.shapes.items()} for name, model in models.items()}


def config_class(plan):
    return typing.get_type_hints(getattr(flowrl_plans, plan.replace("-", "_")))["config"]


def play(policy):
    """A policy's greedy actions over a fixed episode."""
    observations = np.random.default_rng(0).normal(scale=0.2, size=(40, *policy.observation_space.shape))
    return np.ravel([policy.act(obs) for obs in observations]).tolist()


def make(folder):
    actions = {}
    for name, flags in RUNS.items():
        with tempfile.TemporaryDirectory() as scratch:
            assert main(["train", *f"{flags} {_SMALL}".split(), "--run-dir", scratch]) == 0
            keep(pathlib.Path(scratch), folder / name)
        for file in sorted(folder.glob(f"{name}/checkpoints/*/policies/*"))[:2]:
            actions[file.relative_to(folder).as_posix()] = play(flowrl.load_policy(file))
    with tempfile.TemporaryDirectory() as scratch:
        with flowrl.start(operators_plan(), run_dir=scratch, checkpoint_replay=True) as run:
            for _ in range(3):
                next(run)
            run.save()
        keep(pathlib.Path(scratch), folder / "operators")
    (folder / "policy.flowrl").unlink(missing_ok=True)
    assert main(["export", str(folder / "prioritized"), str(folder / "policy.flowrl")]) == 0
    plans = [name for name in flowrl_plans.__all__ if name.islower()]
    settings = {plan: dataclasses.asdict(config_class(plan)()) for plan in plans}
    for name, content in (("actions", actions), ("networks", network_shapes()), ("settings", settings)):
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (folder / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def keep(run_dir, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(
        run_dir, target, ignore=lambda folder, names: set(names) - set(KEPT) if folder == str(run_dir) else ()
    )


if __name__ == "__main__":
    make(pathlib.Path(sys.argv[1]))
