"""What must run in a process with its own `JAX_PLATFORMS`: `python -m tests.gpu.scenarios FUNCTION FOLDER`."""

import pathlib
import sys

import numpy as np

import flowrl
from flowrl.learning import devices
from tests.plans.toys import Linear, make_plan

OBS = np.float32([0.1, -0.2, 0.05, 0.3])


def small_plan():
    return make_plan("ppo", env="CartPole-v1", network=Linear)


def train_and_save(folder):
    plan = small_plan()
    flowrl.train(plan, stop_updates=2, run_dir=folder / "run", progress=False)
    learner = plan.resources["learner"]
    assert devices.is_accelerator(learner.state.key.device)
    np.savez(folder / "weights.npz", **learner.weights().params)
    np.save(folder / "action.npy", flowrl.load_policy(folder / "run").act(OBS))


def open_and_resume(folder):
    assert flowrl.load_policy(folder / "run").act(OBS) == np.load(folder / "action.npy")
    plan = small_plan()
    with flowrl.start(plan, run_dir=folder / "run", resume=True) as run:
        learner = plan.resources["learner"]
        assert (learner.updates, learner.state.key.device.platform) == (2, "cpu")
        for path, saved in np.load(folder / "weights.npz").items():
            np.testing.assert_array_equal(learner.weights().params[path], saved)
        next(iter(run))
        assert learner.updates > 2
        assert not devices.is_accelerator(learner.state.key.device)


if __name__ == "__main__":
    sys.modules["ray"] = None
    globals()[sys.argv[1]](pathlib.Path(sys.argv[2]))
