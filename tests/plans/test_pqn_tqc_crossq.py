"""The three plans as wholes: what they learn, refuse and save, on one device and on four."""

import json
import os
import pathlib
import pickle
import subprocess
import sys

import gymnasium as gym
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import flowrl
import flowrl_plans
from flowrl.cli.main import main
from flowrl.testing import PROBES, check_probe
from tests.envs.multi_agent_fakes import PaysForOne, with_box_actions
from tests.plans.toys import CONFIGS, VARIANTS, counters, same
from tests.runs.export.onnx.test_policies import assert_acts_alike

SMALL = {"envs_per_worker": 3, "fragment_length": 4, "hidden_sizes": (8,), "eval_every_updates": 0, "num_devices": 1}
REPLAY = {"warmup_rows": 12, "batch_size": 18, "updates_per_sample": 3, "rows_per_env_step": 4.5, "capacity": 600}
OWN = {"pqn": {"epochs": 1, "minibatches": 3}, "tqc": REPLAY, "crossq": REPLAY}


def make(name, optimizer=None, **settings):
    plan = getattr(flowrl_plans, name)
    env = counters(plan=None if name == "pqn" else "sac")[0]
    return plan(CONFIGS[name](**SMALL | OWN[name] | {"env": env} | settings), optimizer=optimizer)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("pqn", {"env": "Pendulum-v1"}, "Discrete"),
        ("tqc", {"env": "CartPole-v1"}, "needs Box actions"),
        ("crossq", {"env": "CartPole-v1"}, "needs Box actions"),
        ("tqc", {"quantiles": 2}, "leaves none of a critic's 2 quantiles"),
        ("crossq", {"target_tau": 0.5}, "crossq has no target network"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(name, settings, message):
    with pytest.raises(flowrl.ConfigError, match=message):
        flowrl.train(make(name, **settings), stop_updates=0, progress=False)


@pytest.mark.parametrize(("side", "norms"), [(16, 4), (36, 4), (4, 0)])
def test_pqn_normalizes_the_layers_of_a_cnn_too(side, norms):
    spaces = flowrl.Spaces(gym.spaces.Box(0, 255, (side, side, 1), np.uint8), gym.spaces.Discrete(2))
    policy = flowrl.Policy(spaces, make("pqn").resources["policy"].network, exploration=flowrl.EpsilonGreedy())
    policy.check_acting()
    assert sum(path.endswith("scale") for path in policy.model.trainable) == norms + 1


@pytest.mark.slow
@pytest.mark.parametrize("probe", PROBES)
def test_pqn_learns_the_known_values(probe):
    settings = {"gamma": 0.5, "envs_per_worker": 8, "fragment_length": 12, "normalize_rewards": False, "q_lambda": 0.0}
    check_probe(make("pqn", env=PROBES[probe], hidden_sizes=(16,), learning_rate=0.01, **settings), gamma=0.5)


class Endless(gym.Env):
    """Pays 1 at each step until a time limit, so every action's value is 1 / (1 - gamma)."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), 1.0, False, self.steps == 3, {}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tqc", "crossq"])
def test_the_value_of_an_endless_reward_is_not_cut_short_by_a_time_limit(name):
    settings = {"gamma": 0.5, "temperature": 1e-6, "temperature_rate": 0.0, "learning_rate": 0.01}
    plan = make(name, env=Endless, **settings, **({"target_tau": 0.1} if name == "tqc" else {}))
    *_, last = plan | flowrl.Take(300)
    assert last.metrics["critic_q"] == pytest.approx(2, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.parametrize("name", VARIANTS)
def test_it_saves_resumes_evaluates_and_exports(name, memory, tmp_path):
    settings = {"env": "CartPole-v1" if name == "pqn" else "Pendulum-v1", "memory": memory}
    settings |= {"batch_size": 16} if name != "pqn" else {}
    run, file, onnx = tmp_path / "run", tmp_path / "policy.flowrl", tmp_path / "policy.onnx"
    flowrl.train(plan := make(name, **settings), run_dir=run, stop_updates=6, progress=False)
    state = plan.resources["learner"].get_state()
    assert (state["target"] is not None) == (name == "tqc")
    flowrl.train(resumed := make(name, **settings), run_dir=run, resume=True, stop_updates=0, progress=False)
    assert same(resumed.resources["learner"].get_state(), state)
    assert main(["train", name, "--resume", "--run-dir", str(run), "--stop-updates", "12", "--no-progress"]) == 0
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["updates"] >= 12
    assert main(["eval", str(run), "--episodes", "1"]) == 0
    assert main(["export", str(run), str(file)]) == 0
    assert main(["export", str(run), str(onnx)]) == 0
    assert_acts_alike(flowrl.load_policy(file), onnx.read_bytes(), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_it_trains_separate_policies(name, tmp_path):
    env = PaysForOne if name == "pqn" else with_box_actions(PaysForOne)
    settings = {"epsilon_env_steps": 100} if name == "pqn" else {"temperature": 0.01}
    plan = make(name, env=env, policies="separate", learning_rate=0.01, **settings)
    flowrl.train(plan, stop_updates=900, run_dir=tmp_path, progress=False)
    for agent in ("agent_0", "agent_1"):
        assert flowrl.load_policy(tmp_path, policy=agent).act(np.float32([0, 1])) > 0.5


def train_on(name, devices):
    """With SGD, because Adam would hide a wrong factor in the gradients."""
    plan = make(name, optax.sgd(0.01), num_devices=devices)
    results = [(result.metrics, result.outputs) for result in plan | flowrl.Take(3)]
    params = plan.resources["learner"].state.params
    assert {len(array.devices()) for array in params.values()} == {devices}
    return results, jax.device_get(params)


@pytest.mark.slow
def test_they_train_the_same_on_four_devices_as_on_one(tmp_path, pytestconfig):
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.plans.test_pqn_tqc_crossq", tmp_path / "results"]
    subprocess.run(command, env=env, cwd=pytestconfig.rootpath, check=True)
    one, four = pickle.loads((tmp_path / "results").read_bytes())
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4, rtol=1e-4), one, four)


if __name__ == "__main__":
    results = [{name: train_on(name, devices) for name in VARIANTS} for devices in (1, 4)]
    pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(results))
