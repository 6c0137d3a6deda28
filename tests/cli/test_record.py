import itertools
import pathlib

import gymnasium as gym
import minari
import numpy as np
import pytest
from flax import nnx
from gymnasium import spaces

import flowrl
import flowrl_plans
from flowrl.cli.main import main
from flowrl.runs.export.exported import ExportedPolicy
from tests.envs.fakes import Masked, Nested
from tests.runs import toys

V1 = pathlib.Path(__file__).parents[1] / "runs/saved/v1"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


class Logging(gym.Env):
    """Keeps all that it gave and got. It reuses its observation's arrays, and spoils the action that it is handed."""

    observation_space = spaces.Dict(
        far=spaces.Box(990, 1010, (1,), np.float64), image=spaces.Box(0, 255, (32, 32, 3), np.uint8)
    )
    action_space = spaces.Box(300, 500, (1,))
    log = None

    def __init__(self):
        self.obs = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        Logging.log = {"far": [], "image": [], "actions": [], "rewards": []}
        return self._observe(), {}

    def step(self, action):
        self.log["actions"].append(action.copy())
        self.log["rewards"].append(1000 + float(action[0]))
        action[:] = 0
        return self._observe(), self.log["rewards"][-1], len(self.log["rewards"]) == 6, False, {}

    def _observe(self):
        self.obs["far"][:] = self.np_random.uniform(990, 1010)
        self.obs["image"][:] = self.np_random.integers(256, size=(32, 32, 3))
        for key, leaf in self.obs.items():
            self.log[key].append(leaf.copy())
        return self.obs


class Blind(nnx.Module):
    def __init__(self, observation_space, action_space, rngs):
        self.mean = nnx.Param(np.zeros(1, np.float32))

    def __call__(self, inputs):
        mean = self.mean + 0 * inputs.obs["far"]
        return flowrl.Outputs(flowrl.Gaussian(mean, 1 + 0 * mean), mean[:, 0])


def test_it_stores_what_the_env_got_and_raw_observations_and_rewards(tmp_path):
    config = flowrl_plans.PPOConfig(env=Logging, clip_rewards=True, envs_per_worker=1, executor="inline")
    toys.train(flowrl_plans.ppo(config, network=Blind), run_dir=tmp_path / "run", stop_updates=0)
    arguments = ["record", str(tmp_path / "run"), "logs/raw-v0", "--env", f"{__name__}:Logging"]
    assert main([*arguments, "--episodes", "2", "--sample"]) == 0
    _, last = minari.load_dataset("logs/raw-v0")
    for key, stored in {**last.observations, "actions": last.actions, "rewards": last.rewards}.items():
        np.testing.assert_array_equal(stored, np.array(Logging.log[key]), strict=True)
    assert {300, 500} & set(last.actions.ravel())  # So wide a Gaussian is often clipped.
    assert (last.terminations.tolist(), last.truncations.any()) == ([False] * 5 + [True], False)


def test_plain_minari_reads_it_and_makes_its_env_and_the_returns_are_those_of_eval(capsys):
    flags = ["--episodes", "3", "--env-kwargs", "{sutton_barto_reward: false, max_episode_steps: 40}"]
    assert main(["record", f"{V1}/on-policy", "cartpole-v0", *flags]) == main(["eval", f"{V1}/on-policy", *flags]) == 0
    dataset = minari.load_dataset("cartpole-v0")
    mean = np.mean([episode.rewards.sum() for episode in dataset])
    assert capsys.readouterr().out.count(f"mean return {mean:.6g}") == 2
    assert (dataset.total_episodes, dataset.recover_environment().spec.max_episode_steps) == (3, 40)
    # Minari refuses to combine it with a dataset of its own collector's unless the two specs are equal.
    assert dataset.env_spec == gym.make("CartPole-v1", sutton_barto_reward=False, max_episode_steps=40).spec


def test_it_never_overwrites_and_refuses_bad_input(root, capsys):
    assert main(["record", f"{V1}/on-policy", "taken-v0", "--episodes", "1", "--max-episode-steps", "3"]) == 0
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    for run, *rest, message in (
        ("on-policy", "taken-v0", "never overwritten"),
        ("on-policy", "new-v0", "--episodes", "0", "at least 1"),
        ("on-policy", "new-v0", "--env", "Pendulum-v1", "does not fit"),
        ("league", "new-v0", "many agents"),
    ):
        assert main(["record", f"{V1}/{run}", *rest]) == 2
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in root.rglob("*") if path.is_file()} == before
    assert minari.load_dataset("taken-v0")[0].truncations.tolist() == [False, False, True]


@pytest.mark.parametrize(("steps", "kept"), [(2, 0), (7, 2)])
def test_an_interrupted_recording_leaves_only_whole_episodes(steps, kept, root, monkeypatch, capsys):
    act, calls = ExportedPolicy.act, itertools.count()

    def interrupted(*arguments, **options):
        if next(calls) == steps:
            raise KeyboardInterrupt
        return act(*arguments, **options)

    monkeypatch.setattr(ExportedPolicy, "act", interrupted)
    assert main(["record", f"{V1}/on-policy", "cut-v0", "--max-episode-steps", "3"]) == 130
    assert [path.name for path in root.iterdir()] == ["cut-v0"] * bool(kept)
    if kept:
        assert [len(episode) for episode in minari.load_dataset("cut-v0")] == [3] * kept
        assert "has the 2 episodes that were finished" in capsys.readouterr().err


def vector_cartpole(num_envs):
    """Writes the next episode's first observation in the step that ends one."""
    return gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * num_envs, autoreset_mode="SameStep")


def test_an_env_that_resets_at_once_still_gives_its_final_observation():
    assert main(["record", f"{V1}/on-policy", "ends-v0", "--env", f"{__name__}:vector_cartpole", "--sample"]) == 0
    assert all(abs(episode.observations[-1, 2]) > 0.2 for episode in minari.load_dataset("ends-v0"))


@pytest.mark.slow
@pytest.mark.parametrize("env", [Masked, Nested])
def test_masks_and_nested_spaces_go_from_a_recording_into_a_clone(env, tmp_path):
    toys.train(toys.ppo(env=env), run_dir=tmp_path / "run", stop_updates=1)
    assert main(["record", str(tmp_path / "run"), "own-v0", "--episodes", "2", "--sample"]) == 0
    episode = minari.load_dataset("own-v0")[0]
    if env is Masked:
        assert episode.infos["action_mask"].argmax(axis=1).tolist() == [0, 1, 2, 0, 1]
    else:
        assert set(episode.actions["turn"]) <= {-1, 0, 1}
    assert main(["train", "bc", "--dataset", "own-v0", "--stop-updates", "1", "--run-dir", str(tmp_path / "bc")]) == 0
    assert flowrl.load_policy(tmp_path / "bc").needs_mask == (env is Masked)


@pytest.mark.slow
def test_a_policy_from_logs_without_bounds_plays_in_the_env_that_it_is_given(tmp_path, capsys):
    columns = {"obs": np.zeros((4, 4)), "action": [0, 1] * 2, "reward": np.ones(4), "terminated": [0, 0, 0, 1]}
    flowrl.write_dataset("logs-v0", **columns, action_space=spaces.Discrete(2))
    assert main(["train", "bc", "--dataset", "logs-v0", "--stop-updates", "1", "--run-dir", str(tmp_path / "bc")]) == 0
    for command in (["eval", str(tmp_path / "bc")], ["record", str(tmp_path / "bc"), "played-v0"]):
        assert main(command) == 2
        assert "learned from a dataset and has no env" in capsys.readouterr().err
        assert main([*command, "--env", "CartPole-v1"]) == 0
