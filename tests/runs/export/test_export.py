import dataclasses
import json
import subprocess
import sys
import types
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flowrl
import flowrl_plans
from flowrl.cli.main import main
from flowrl.envs.suites.two_cartpoles import TwoCartPoles
from flowrl.policies.networks.action_head import ActionHead
from flowrl.runs.export.exported import policy_entry
from flowrl.runs.export.policy_file import PolicyFile
from flowrl.runs.saving.checkpoint import LeftOut
from flowrl.trees import map_leaves
from tests.envs.fakes import Masked, Nested
from tests.rollout.harness import Indifferent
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


def test_a_program_that_jax_cannot_read_is_compiled_anew_from_the_users_own_network(nested_run, monkeypatch):
    obs = Nested.observation(7)
    expected = flowrl.load_policy(nested_run).act(obs)
    monkeypatch.setattr(jax.export, "deserialize", toys.too_old)
    with pytest.raises(flowrl.ConfigError, match=r"exported with JAX .* its network, Telling, .* network="):
        flowrl.load_policy(nested_run)
    with pytest.raises(flowrl.ConfigError, match=r"cannot run on that network: .* is only in the new network"):
        flowrl.load_policy(nested_run, network=flowrl.ActorCritic)
    np.testing.assert_equal(flowrl.load_policy(nested_run, network=Telling).act(obs), expected)


def test_a_program_that_fails_only_when_it_is_first_run_is_compiled_anew_too(dial, monkeypatch, caplog):
    def readable_only(data, read=jax.export.deserialize):
        return types.SimpleNamespace(**vars(read(data)), call=toys.too_old)

    monkeypatch.setattr(jax.export, "deserialize", readable_only)
    np.testing.assert_allclose(flowrl.load_policy(dial[2]).act(OBS), expected_actions(dial[0]), rtol=1e-5)
    assert "compiled anew from its weights" in caplog.text


def test_a_policy_that_needs_a_mask_refuses_to_act_without_one(nested_run, tmp_path):
    stored = PolicyFile.read(next(nested_run.glob("checkpoints/*/policies/*")))
    (tmp_path / "masked").write_bytes(dataclasses.replace(stored, needs_mask=True).to_bytes())
    policy = flowrl.load_policy(tmp_path / "masked")
    with pytest.raises(ValueError, match="trained with action masks"):
        policy.act(Nested.observation(0))
    assert policy.action_space.contains(policy.act(Nested.observation(0), mask=np.ones(12)))


def save_untrained(env, network, run_dir, updates=0):
    policy = flowrl.Policy(env, network)
    workers = flowrl.RolloutWorkers(env, policy)
    learner = flowrl.Learner(policy, lambda model, batch, context: (0 * batch.reward, {}, {}), optax.sgd(0))
    rollouts = flowrl.ParallelRollouts(workers, fragment_length=2) | flowrl.SyncGather()
    plan = rollouts | flowrl.TrainOneStep(learner) | flowrl.BroadcastWeights(learner, workers)
    train(plan, run_dir=run_dir, stop_updates=updates)
    return flowrl.load_policy(run_dir, seed=0)


class Telling(nnx.Module):
    """Shows in its actions what it saw. The push is 400 + the previous reward + the first of the pair, the turn
    is the one after the previous turn, and the other choices are the first allowed."""

    def __init__(self, observation_space, action_space, rngs):
        self.head = ActionHead(action_space)
        self.unused = nnx.Param(jnp.zeros(()))

    def __call__(self, inputs):
        obs = inputs.obs
        turn = jnp.roll(obs["previous_action"][:, -3:], 1, axis=-1)
        push = (obs["previous_reward"] + obs["pair"][0][:, :1]) / 100
        return flowrl.Outputs(self.head(jnp.concatenate([jnp.zeros((len(turn), 9)), turn, push], axis=-1)))


@pytest.fixture(scope="module")
def nested_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nested")
    save_untrained(flowrl.EnvFactory(Nested, observe_previous=True), Telling, folder)
    return folder


def test_nested_spaces_are_saved_and_the_order_of_keys_does_not_matter(nested_run):
    policy, env = flowrl.load_policy(nested_run), Nested(backwards=True)
    assert (policy.observation_space, policy.action_space) == (env.observation_space, env.action_space)
    obs = Nested.observation(7)
    for given in (obs, dict(reversed(obs.items()))):
        policy.reset()
        action = policy.act(given)
        assert env.action_space.contains(action)
        np.testing.assert_equal(action, {"lamps": [0, 0], "push": ([407], [5, -2]), "turn": -1})
    with pytest.raises(ValueError, match="obs lacks the key 'grid'"):
        policy.act({key: part for key, part in obs.items() if key != "grid"})


def test_it_remembers_its_last_action_and_takes_the_reward_for_each_row(nested_run):
    policy = flowrl.load_policy(nested_run)
    batch = map_leaves(lambda *rows: np.stack(rows), Nested.observation(1), Nested.observation(2))

    def act(**given):
        action = policy.act(batch, **given)
        return action["turn"].tolist(), action["push"][0][:, 0].round().tolist()

    assert act() == ([-1, -1], [401, 402])
    assert act(reward=[10, 20]) == ([0, 0], [411, 422])
    policy.reset(rows=[0])
    assert act(reward=30) == ([-1, 1], [401, 432])
    with pytest.raises(ValueError, match="pass reward="):
        act()


def test_a_mask_for_composite_actions_is_flat_or_nested(nested_run):
    policy = flowrl.load_policy(nested_run)
    nested = {"turn": [0, 0, 1], "lamps": [0, 1, 1, 1], "push": (None, ([0, 1], [0, 1, 1]))}
    for mask in (nested, [0, 1, 1, 1, 0, 1, 0, 1, 1, 0, 0, 1]):
        action = policy.act(Nested.observation(0), mask=mask, reward=0)
        np.testing.assert_equal(action, {"lamps": [1, 0], "push": ([400], [6, -1]), "turn": 1})
    for mask, message in (([1, 1], "12 entries"), ({**nested, "turn": [0, 0, 0]}, "allow at least one")):
        with pytest.raises(ValueError, match=message):
            policy.act(Nested.observation(0), mask=mask, reward=0)


def test_eval_plays_nested_spaces_with_the_previous_action(nested_run, capsys):
    assert main(["eval", str(nested_run), "--json", "--env-kwargs", "{backwards: true}"]) == 0
    assert json.loads(capsys.readouterr().out)["episode_return_mean"] == 60


@pytest.mark.parametrize("source", ["info", "observation"])
def test_eval_obeys_the_envs_masks(source, tmp_path, capsys):
    env = flowrl.EnvFactory(Masked, kwargs={"source": source, "final": "empty"})  # It asserts that they are obeyed.
    assert save_untrained(env, Indifferent, tmp_path, updates=1).needs_mask == (source == "info")
    assert main(["eval", str(tmp_path), "--json", "--sample"]) == 0
    assert json.loads(capsys.readouterr().out)["episode_return_mean"] == 4


class MaskedCarts(TwoCartPoles):
    def _infos(self):
        return {agent: {"action_mask": np.ones(2, np.int8)} for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], self._infos()

    def step(self, actions):
        return *super().step(actions)[:4], self._infos()


def test_a_snapshot_of_a_masked_policy_needs_a_mask_even_right_after_a_resume(tmp_path):
    plan = toys.ppo(env=MaskedCarts)
    train(plan, run_dir=tmp_path, stop_updates=1)
    with flowrl.start(plan, run_dir=tmp_path, resume=True) as run:
        name = run.resources["policies"].snapshot("policy")
        run.save()
    assert flowrl.load_policy(tmp_path, policy=name).needs_mask


def test_a_discrete_observation_outside_its_space_is_refused(tmp_path):
    policy = save_untrained("FrozenLake-v1", flowrl.ActorCritic, tmp_path)
    assert policy.act(15) in policy.action_space
    with pytest.raises(ValueError, match=r"obs is 16, which is outside Discrete\(16\)"):
        policy.act(16)


@pytest.mark.parametrize(("weights", "words"), [(False, "--init-from"), (True, "without the weights of learner")])
def test_exporting_anew_is_advised_only_for_a_checkpoint_that_has_its_weights(weights, words):
    left_out = [LeftOut("policies", "policies"), LeftOut("resources", "learner", weights)]
    checkpoint = types.SimpleNamespace(path="run", summary={"policies": {}}, left_out=left_out)
    with pytest.raises(flowrl.ConfigError, match=words) as caught:
        policy_entry(checkpoint, None)
    assert ("--init-from" in str(caught.value)) != weights
