import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import flowrl
import flowrl_plans
from flowrl.cli.main import main
from tests.runs import toys
from tests.runs.toys import train


@pytest.fixture(scope="module")
def dial(tmp_path_factory):
    """A trained plan with normalized observations and scaled actions, its folder, and its exported file."""
    folder = tmp_path_factory.mktemp("dial")
    plan = toys.ppo(env=toys.Dial, env_kwargs={"length": 3}, learning_rate=0.03)
    train(plan, run_dir=folder / "run", stop_updates=10)
    assert main(["export", str(folder / "run"), str(folder / "policy.flowrl")]) == 0
    return plan, folder / "run", folder / "policy.flowrl"


OBS = np.array([[91.0, 108.0], [100.0, 100.0], [107.0, 95.0]])


def expected_actions(plan):
    moments = plan.resources["policy"].moments["obs"]
    normalized = ((OBS - moments.mean) / np.sqrt(moments.variance)).astype(np.float32)
    mean = plan.resources["learner"].module()(flowrl.Inputs(normalized)).distribution.mean
    return (400 + 100 * np.clip(mean, -1, 1)).reshape(3, 1, 2)


def test_an_exported_policy_normalizes_observations_and_scales_actions(dial):
    plan, run_dir, file = dial
    policy = flowrl.load_policy(file)
    for _ in range(2):  # Acting must not move the normalizer.
        np.testing.assert_allclose(policy.act(OBS), expected_actions(plan), rtol=1e-5)
    assert np.ptp(policy.act(OBS), axis=0).min() > 1
    assert toys.Dial.action_space.contains(policy.act(OBS[0]))
    np.testing.assert_array_equal(flowrl.load_policy(run_dir).act(OBS), policy.act(OBS))


def test_samples_differ_by_row_stay_in_bounds_and_repeat_with_a_seed(dial):
    first, second = (flowrl.load_policy(dial[2], seed=1).act(OBS[[0] * 50], sample=True) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert len(np.unique(first)) > 20
    assert 300 <= first.min() <= first.max() <= 500


def test_it_runs_without_ray_flax_the_env_or_the_networks_source(dial, tmp_path):
    script = (
        "import json, sys, flowrl\n"
        f"actions = flowrl.load_policy(sys.argv[1]).act({OBS.tolist()})\n"
        "print(json.dumps([actions.tolist(), [m for m in ('ray', 'flax', 'optax', 'tests') if m in sys.modules]]))"
    )
    actions, imported = json.loads(subprocess.check_output([sys.executable, "-c", script, dial[2]], cwd=tmp_path))
    assert imported == []
    np.testing.assert_allclose(actions, expected_actions(dial[0]), rtol=1e-5)


def test_eval_makes_the_runs_env_again_with_its_arguments(dial, capsys):
    def evaluate(*flags):
        assert main(["eval", str(dial[1]), "--episodes", "7", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    greedy = evaluate()
    assert (greedy["episodes"], greedy["episode_length_mean"]) == (7, 3)
    assert evaluate("--best") == greedy
    assert evaluate("--sample")["episode_return_mean"] != greedy["episode_return_mean"]
    assert evaluate("--env-kwargs", "{length: 6}")["episode_length_mean"] == 6


def test_eval_and_export_refuse_bad_input(dial, tmp_path, capsys):
    _, run_dir, file = dial
    before = file.read_bytes()
    for arguments, message in (
        (["export", run_dir, file], "exists"),
        (["export", tmp_path, tmp_path / "out"], "has no checkpoint"),
        (["eval", tmp_path / "missing"], "no run folder"),
        (["eval", run_dir, "--episodes", "0"], "at least 1"),
        (["eval", run_dir, "--env", "CartPole-v1"], "does not fit"),
        (["eval", run_dir, "--policy", "polcy"], "did you mean 'policy'"),
    ):
        assert main(list(map(str, arguments))) == 2
        assert message in capsys.readouterr().err
    assert file.read_bytes() == before


def test_bad_files_and_observations_get_clear_errors(dial, tmp_path):
    (tmp_path / "cut").write_bytes(dial[2].read_bytes()[:500])
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("policy.json", '{"format_version": 99}')
    for name, message in (("cut", "damaged"), ("newer", "upgrade flowrl"), ("missing", "No such file")):
        with pytest.raises(flowrl.ConfigError, match=message):
            flowrl.load_policy(tmp_path / name)
    policy = flowrl.load_policy(dial[2])
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        policy.act([1, 2, 3])
    with pytest.raises(ValueError, match="NaN"):
        policy.act([1, np.nan])


def test_discrete_observations_are_encoded_and_masks_hold_when_exploring(tmp_path):
    plan = toys.dqn(env="FrozenLake-v1", epsilon_end=1)
    train(plan, run_dir=tmp_path, stop_updates=2)
    policy, states = flowrl.load_policy(tmp_path, seed=0), np.arange(16)
    q = np.asarray(plan.resources["learner"].module()(flowrl.Inputs(np.eye(16, dtype=np.float32))).q)
    np.testing.assert_array_equal(policy.act(states), q.argmax(axis=1))
    np.testing.assert_array_equal(policy.act(states, mask=q < q.max(axis=1, keepdims=True)), q.argsort(axis=1)[:, -2])
    assert set(policy.act(np.zeros(200, int), sample=True, mask=[0, 1, 0, 1])) == {1, 3}


def test_a_recurrent_policy_keeps_its_state_for_each_row_until_reset(tmp_path):
    config = flowrl_plans.PPOConfig(envs_per_worker=2, fragment_length=4, epochs=1, minibatches=1)
    train(flowrl_plans.ppo(config, network=toys.Counting), run_dir=tmp_path, stop_updates=0)
    policy, obs = flowrl.load_policy(tmp_path), np.zeros((2, 4))
    assert [policy.act(obs[0]) for _ in range(3)] == [1, 0, 1]
    policy.reset()
    assert policy.act(obs).tolist() == [1, 1]
    policy.reset(rows=[1])
    assert [policy.act(obs).tolist() for _ in range(2)] == [[0, 1], [1, 0]]
