"""Whole policies as ONNX, against `load_policy`."""

import functools
import json
import sys

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from flax import nnx
from gymnasium import spaces

import flowrl
from benchmarks.offline import logs
from flowrl.cli.evaluation.env import episode_seed
from flowrl.cli.main import main
from flowrl.envs.previous import Previous
from flowrl.envs.spaces import bounds, leaf_arrays, leaf_spaces, mask_size
from flowrl.policies.weights import WeightArrays
from flowrl.runs.export.exported import ExportedPolicy
from flowrl.runs.export.onnx import checked, elementwise
from flowrl.runs.export.onnx.checked import to_onnx
from flowrl.runs.export.policy_file import PolicyFile
from flowrl.runs.export.program import compile_program
from flowrl.runs.export.recipe import describe
from tests.docs.test_pages import ROOT, blocks
from tests.envs.fakes import Masked, Nested
from tests.runs import toys

V1 = ROOT / "tests/runs/saved/v1"
FAR, FOUR, DIAL = spaces.Box(990, 1010, (3,)), spaces.Discrete(4, start=-1), spaces.Box(300, 500, (1, 2))
EVERY_KIND = spaces.Dict(
    far=spaces.Box(990, 1010, (), np.float64),
    choice=spaces.Discrete(3, start=2**40),
    pair=spaces.Tuple([spaces.MultiDiscrete([[2, 3]], start=[[5, -2]]), spaces.MultiBinary(2)]),
    count=spaces.Box(-5, 5, (2,), np.int16),
)


def policy_file(obs_space, action_space, network, *, exploration=None, masked=False, previous=False):
    """A policy whose weights, statistics and normalizers all matter, as they would after training."""
    seen = Previous(obs_space, action_space).observation_space if previous else obs_space
    policy, rng = (
        flowrl.Policy(flowrl.Spaces(seen, action_space), network, exploration=exploration),
        np.random.default_rng(0),
    )

    def drawn(path, shape):
        values = rng.normal(size=shape.shape) / np.sqrt(np.prod(shape.shape[:-1]) if shape.ndim > 1 else 20)
        return (values + any(map(path.endswith, ("var", "scale")))).astype(shape.dtype)

    params, scales = {path: drawn(path, shape) for path, shape in policy.model.shapes.items()}, {}
    for path, leaf in leaf_spaces(seen, "obs"):
        if isinstance(leaf, spaces.Box) and leaf.low.min() > 900:
            scales |= {f"{path}_mean": np.full(leaf.shape, 1000, "f4"), f"{path}_scale": np.full(leaf.shape, 0.2, "f4")}
    program = compile_program(policy, WeightArrays(params, scales), global_state=False)
    return PolicyFile(
        name="policy",
        updates=0,
        observation_space=obs_space,
        action_space=action_space,
        network_observation_space=seen,
        observe_previous=previous,
        global_state=False,
        takes_mask=program.takes_mask,
        needs_mask=masked,
        recipe=describe(policy),
        params=params,
        scales=scales,
        level=policy.exploration.levels(env_steps=0, worker=0, num_workers=1, num_envs=1),
        initial_state=[leaf[0] for leaf in jax.tree.leaves(policy.model.initial_state(params, 1))],
        program=bytes(program.exported.serialize()),
    )


def assert_acts_alike(policy, model, tolerance=1e-5):
    """For 100 rows and for 1, over four steps, before the third of which the even rows begin an episode anew."""
    session, space, rng = onnxruntime.InferenceSession(model), policy.observation_space, np.random.default_rng(1)
    shapes, seen = {one.name: one.shape for one in session.get_inputs()}, set()
    for rows in (100, 1):
        policy.reset()
        batched, feed = gym.vector.utils.batch_space(space, rows), {}
        batched.seed(0)
        if "state" in shapes:
            feed["state"] = np.zeros((rows, shapes["state"][1]), np.float32)
        for step in range(4):
            obs = batched.sample()
            feed |= zip((path for path, _ in leaf_spaces(space, "obs")), leaf_arrays(space, obs), strict=True)
            if "mask" in shapes:
                feed["mask"] = (rng.random((rows, mask_size(policy.action_space))) < 0.5) | (np.arange(4) == step)
            if "reward" in shapes:
                feed["reward"] = rng.normal(size=rows).astype(np.float32)
            if step == 2 and "state" in shapes:
                policy.reset(slice(None, None, 2))
                feed["state"][::2] = 0
            wanted = leaf_arrays(policy.action_space, policy.act(obs, mask=feed.get("mask"), reward=feed.get("reward")))
            for (path, leaf), one in zip(leaf_spaces(policy.action_space, "action"), wanted, strict=True):
                (got,), (low, high) = session.run([path], feed), bounds(leaf)
                width = np.nan_to_num(np.max(high - low), posinf=1)
                np.testing.assert_allclose(got, one, rtol=0, atol=tolerance * width, strict=True)
                seen.update(got.ravel().tolist())
            if "state" in shapes:
                (feed["state"],) = session.run(["next_state"], feed)
    return seen


class Layers(nnx.Module):
    """A user's network of all the ordinary layers, with quantiles for each action, and a state of three dtypes."""

    def __init__(self, observation_space, action_space, rngs):
        self.conv, self.up = nnx.Conv(3, 4, (3, 3), 2, rngs=rngs), nnx.ConvTranspose(4, 8, (2, 2), 2, rngs=rngs)
        self.batch_norm, self.group_norm = nnx.BatchNorm(4, rngs=rngs), nnx.GroupNorm(8, 2, rngs=rngs)
        self.embed, self.dropout = nnx.Embed(10, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, keep_rngs=False, rngs=rngs)
        self.layer_norm, self.rms_norm = nnx.LayerNorm(8, rngs=rngs), nnx.RMSNorm(8, rngs=rngs)
        self.gru, self.lstm = nnx.GRUCell(8, 8, rngs=rngs), nnx.OptimizedLSTMCell(8, 8, rngs=rngs)
        self.head = flowrl.NoisyLinear(8, 4 * 5, rngs=rngs)

    def initial_state(self):
        return {"lstm": (jnp.ones(8), jnp.zeros(8)), "count": jnp.array(-(2**30) - 1), "odd": jnp.array(True)}

    def __call__(self, inputs):
        image = nnx.max_pool(nnx.relu(self.batch_norm(self.conv(inputs.obs["image"]))), (2, 2), (2, 2))
        image = nnx.avg_pool(self.group_norm(self.up(image)), (4, 4), (4, 4), "SAME")
        tokens = jnp.concatenate([image.reshape(len(image), -1, 8), self.embed(inputs.obs["words"].astype(int))], 1)
        tokens = self.layer_norm(tokens + self.attention(tokens, mask=nnx.make_causal_mask(tokens[..., 0])))
        read, _ = jax.lax.scan(self.gru, jnp.zeros_like(tokens[:, 0]), nnx.gelu(tokens).swapaxes(0, 1))
        lstm, features = self.lstm(inputs.state["lstm"], self.dropout(read))
        count, odd = inputs.state["count"], inputs.state["odd"]
        q = self.head(self.rms_norm(features)).reshape(-1, 4, 5).mean(-1) + 0.1 * jax.nn.one_hot(count % 3 + odd, 4)
        distribution = flowrl.Gaussian(q, jnp.zeros_like(q))
        return flowrl.Outputs(distribution, state={"lstm": lstm, "count": count + 1, "odd": ~odd})


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def small(network, **options):
    return functools.partial(network, hidden_sizes=(16,), **options)


ACTOR, GREEDY = flowrl.ActorCritic, {"exploration": flowrl.EpsilonGreedy()}
IMAGE = spaces.Box(0, 255, (2, 36, 36), np.uint8)
WORDS = spaces.Dict(image=spaces.Box(0, 255, (16, 16, 3), np.uint8), words=spaces.Box(0, 9, (3,), np.int64))
UNUSUAL = spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,), np.float64), spaces.Box(-3, 9, (), np.int8)])


@pytest.mark.parametrize(
    ("obs", "actions", "network", "options"),
    [
        pytest.param(FAR, DIAL, small(flowrl.QActorCritic), {}, id="squashed"),
        pytest.param(FAR, FOUR, small(ACTOR, memory="lstm", memory_size=8), {"masked": True}, id="lstm, masked"),
        slow(FAR, DIAL, small(ACTOR), {}, id="mlp"),
        slow(FAR, DIAL, small(flowrl.QActorCritic, batch_renorm=True, quantiles=3), {}, id="renormalized"),
        slow(FAR, FOUR, small(flowrl.QNetwork, layer_norm=True), {**GREEDY, "masked": True}, id="masked values"),
        slow(FAR, FOUR, small(flowrl.QNetwork, quantiles=8, noisy=True), GREEDY, id="noisy quantiles"),
        slow(IMAGE, DIAL, small(ACTOR, cnn="nature"), {}, id="nature"),
        slow(IMAGE, DIAL, small(ACTOR, cnn="impala", memory="gru", memory_size=8), {}, id="impala, gru"),
        slow(EVERY_KIND, Nested.action_space, small(ACTOR), {"previous": True}, id="nested, previous"),
        slow(spaces.Discrete(5), UNUSUAL, small(ACTOR), {"previous": True}, id="unusual boxes"),
        slow(WORDS, spaces.Box(-3, 3, (4,)), Layers, {}, id="a user's layers"),
    ],
)
def test_onnxruntime_gives_the_policys_greedy_actions(obs, actions, network, options):
    file = policy_file(obs, actions, network, **options)
    assert len(assert_acts_alike(ExportedPolicy(file), to_onnx(file).content)) > 2


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("policy.flowrl", []),
        *(slow(name, []) for name in ("on-policy", "prioritized", "sequences", "continuous")),
        slow("league", ["--policy", "main@8"]),
    ],
)
def test_policies_that_the_first_release_stored_export_too(source, flags, tmp_path, capsys):
    assert main(["export", str(V1 / source), str(tmp_path / "out.onnx"), *flags]) == 0
    assert "output action: " in capsys.readouterr().out
    if not flags:  # Random boards would have masks that allow nothing. The command's own check has compared them.
        assert_acts_alike(flowrl.load_policy(V1 / source), str(tmp_path / "out.onnx"))


@pytest.mark.slow
def test_a_program_that_jax_no_longer_reads_is_compiled_anew_and_converted(monkeypatch):
    policy = flowrl.load_policy(V1 / "policy.flowrl")
    monkeypatch.setattr(jax.export, "deserialize", toys.too_old)
    assert assert_acts_alike(policy, to_onnx(PolicyFile.read(V1 / "policy.flowrl")).content) == {0, 1}


def manuals_play():
    script = {"__name__": "play"}
    (block,) = (block for block in blocks(ROOT / "docs/deploy.md") if block.title == "play.py")
    exec(block.compiled(), script)
    return script["play"]


class Adding(nnx.Module):
    """Adds its input to its state, and acts with the sum."""

    def __init__(self, observation_space, action_space, rngs):
        self.value = nnx.Param(jnp.zeros(()))

    def initial_state(self):
        return jnp.zeros(1)

    def __call__(self, inputs):
        total = inputs.state + inputs.obs
        return flowrl.Outputs(flowrl.Gaussian(total, jnp.zeros_like(total)), self.value * total[:, 0], state=total)


class OneTwoThree(gym.Env):
    observation_space = action_space = spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.actions.append(float(action[0]))
        return np.float32([len(self.actions) + 1]), 0.0, len(self.actions) == 3, False, {}


def test_the_manuals_loop_carries_the_state_and_exporting_leaves_the_live_policy_alone(tmp_path):
    policy = ExportedPolicy(file := policy_file(OneTwoThree.observation_space, OneTwoThree.action_space, Adding))
    assert [policy.act([1.0])[0], policy.act([2.0])[0]] == [1, 3]
    (tmp_path / "policy.flowrl").write_bytes(stored := file.to_bytes())
    assert main(["export", str(tmp_path / "policy.flowrl"), str(tmp_path / "policy.onnx")]) == 0
    assert (policy.act([3.0])[0], (tmp_path / "policy.flowrl").read_bytes()) == (6, stored)
    for _ in range(2):
        manuals_play()(tmp_path / "policy.onnx", env := OneTwoThree())
        assert env.actions == [1, 3, 6]


@pytest.mark.slow
@pytest.mark.parametrize(("logged", "given"), [(np.float32, np.float64), (np.float64, np.float32)])
def test_the_manuals_loop_serves_a_model_from_logs_of_another_precision_than_the_envs(logged, given, tmp_path):
    file = policy_file(spaces.Box(-np.inf, np.inf, (1,), logged), OneTwoThree.action_space, Adding)
    (tmp_path / "policy.onnx").write_bytes(to_onnx(file).content)
    env = gym.wrappers.DtypeObservation(OneTwoThree(), given)
    manuals_play()(tmp_path / "policy.onnx", env)
    assert env.unwrapped.actions == [1, 3, 6]


@pytest.mark.slow
def test_the_manuals_loop_passes_masks_and_rewards_to_a_trained_policy(tmp_path):
    def make():
        return gym.wrappers.TransformObservation(Masked(), lambda obs: obs["step"], spaces.Box(0, 99, ()))

    toys.train(toys.ppo(env=make, observe_previous=True, normalize_obs=True), run_dir=tmp_path / "run", stop_updates=1)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "policy.onnx")]) == 0
    taken = []
    env = gym.wrappers.TransformAction(make(), lambda action: taken.append(action) or action, None)
    manuals_play()(tmp_path / "policy.onnx", env)
    assert taken == [0, 1, 2, 0]


@pytest.mark.slow
def test_a_clone_of_plain_minaris_dataset_plays_in_onnx_as_well_as_eval_says(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset, run_dir = logs.write("mountaincar-expert"), str(tmp_path / "run")
    assert main(["train", "bc", "--dataset", dataset, "--stop-updates", "500", "--run-dir", run_dir]) == 0
    assert main(["export", run_dir, str(tmp_path / "policy.onnx")]) == 0
    assert main(["eval", run_dir, "--env", "MountainCarContinuous-v0", "--json"]) == 0
    evaluated = json.loads(capsys.readouterr().out.splitlines()[-1])["episode_return_mean"]
    play = functools.partial(manuals_play(), tmp_path / "policy.onnx", gym.make("MountainCarContinuous-v0"))
    assert np.mean([play(episode_seed(0, number)) for number in range(10)]) == pytest.approx(evaluated, abs=0.01)
    assert evaluated > 85


class Coarse(nnx.Module):
    def __init__(self, observation_space, action_space, rngs):
        self.layers = nnx.List(nnx.Linear(*sizes, dtype=jnp.bfloat16, rngs=rngs) for sizes in ((3, 64), (64, 2)))

    def __call__(self, inputs):
        mean = self.layers[1](nnx.gelu(self.layers[0](inputs.obs))).astype(jnp.float32)
        return flowrl.Outputs(flowrl.Gaussian(mean, jnp.zeros_like(mean)))


@pytest.mark.slow
def test_a_network_in_16_bits_is_as_close_as_their_rounding_allows():
    file = policy_file(FAR, DIAL, Coarse)
    assert_acts_alike(ExportedPolicy(file), to_onnx(file).content, tolerance=2e-2)


class Spectral(Adding):
    def __call__(self, inputs):
        return super().__call__(inputs._replace(obs=abs(jnp.fft.fft(inputs.obs))))


def test_nothing_is_written_of_a_policy_that_cannot_be_converted_or_whose_model_differs(tmp_path, capsys, monkeypatch):
    def export(network):
        file = policy_file(OneTwoThree.observation_space, OneTwoThree.action_space, network)
        (tmp_path / "policy.flowrl").write_bytes(file.to_bytes())
        return main(["export", str(tmp_path / "policy.flowrl"), str(tmp_path / "out.onnx")]), capsys.readouterr().err

    status, message = export(Spectral)
    assert (status, "'fft'" in message) == (2, True)
    monkeypatch.setitem(elementwise._ALIKE, "add", "Sub")
    status, message = export(Adding)
    assert (status, "the model's actions are off by" in message) == (1, True)
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.slow
def test_only_a_policy_that_magnifies_rounding_may_be_off_by_more_than_a_ten_thousandth(monkeypatch):
    def convert(gain, error):
        class Steep(nnx.Module):
            def __init__(self, observation_space, action_space, rngs):
                self.unused = nnx.Param(jnp.zeros(()))

            def __call__(self, inputs):
                mean = gain * (inputs.obs - 800)  # A float32 near 800 has steps of 6e-5.
                return flowrl.Outputs(flowrl.Gaussian(mean, jnp.zeros_like(mean)))

        monkeypatch.setattr(checked, "_replay", lambda *given: ([one + 2 * error] for (one,) in replay(*given)))
        return to_onnx(policy_file(spaces.Box(799.99, 800.01), spaces.Box(-1, 1), Steep)).error

    replay = checked._replay
    assert convert(2, 3e-4) == pytest.approx(3e-4, rel=0.01)
    for gain, error in ((0.01, 3e-4), (50, 2e-3)):
        with pytest.raises(flowrl.FlowrlError, match="off by"):
            convert(gain, error)


def test_bad_requests_are_refused(tmp_path, capsys, monkeypatch):
    def refusal(source, *flags):
        assert main(["export", str(source), str(tmp_path / "out.onnx"), *flags]) == 2
        return capsys.readouterr().err

    assert "choose one of main" in refusal(V1 / "league")
    assert "is one file" in refusal(V1 / "policy.flowrl", "--best")
    assert "is not an exported policy" in refusal(V1 / "settings.json")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "needs flowrl's extra 'onnx'" in refusal(V1 / "on-policy")
    assert list(tmp_path.iterdir()) == []
