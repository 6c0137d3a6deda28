"""A resumed plan really continues."""

import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest

import flowrl
from flowrl.runs.saving.checkpoints import find_checkpoint
from tests.runs import toys
from tests.runs.toys import train

ROOT = pathlib.Path(__file__).parents[3]


def fixed_batch():
    rng = np.random.default_rng(0)
    return flowrl.Batch(
        obs=rng.normal(size=(9, 4, 4)).astype(np.float32),
        reward=rng.normal(size=(8, 4)).astype(np.float32),
        action=rng.integers(2, size=(8, 4), dtype=np.int32),
        log_prob=np.full((8, 4), -0.7, np.float32),
    )


def state_after_fixed_updates(learner):
    for _ in range(3):  # Six updates, so the target moves among them.
        learner.train(fixed_batch())
    return jax.tree.leaves(learner.get_state())


def resume_and_update(run_dir, out):
    plan = toys.appo(num_workers=3)
    train(plan, run_dir=run_dir, resume=True, stop_updates=0)
    np.savez(out, *state_after_fixed_updates(plan.resources["learner"]))


@pytest.fixture(scope="module")
def saved_appo(tmp_path_factory):
    """A run that was saved between two target updates, and its state after some more updates."""
    run_dir, plan = tmp_path_factory.mktemp("appo"), toys.appo()
    train(plan, run_dir=run_dir, stop_updates=10)
    learner = plan.resources["learner"]
    saved = learner.get_state()
    assert saved["variables"]["kl_weight"] != pytest.approx(0.2)
    assert any((saved["target"][path] != value).any() for path, value in saved["params"].items())
    return run_dir, saved, state_after_fixed_updates(learner)


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_next_updates_are_the_same_in_a_new_process_with_other_workers(saved_appo, tmp_path, devices):
    run_dir, _, expected = saved_appo
    script = "import sys; from tests.runs.saving.test_resume import resume_and_update; resume_and_update(*sys.argv[1:])"
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices)}
    subprocess.run(
        [sys.executable, "-c", script, run_dir, tmp_path / "state.npz"], cwd=ROOT, env=environment, check=True
    )
    for got, wanted in zip(np.load(tmp_path / "state.npz").values(), expected, strict=True):
        if devices == 1:
            assert got.tobytes() == np.asarray(wanted).tobytes()
        else:
            np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_sizes": (9,)}, r"actor/layers/0/bias.*\(8,\).*\(9,\)"),
        ({"hidden_sizes": (8, 8)}, "actor/layers/2"),
        ({"normalize_obs": False}, "normalize"),
        ({"env": "Acrobot-v1"}, "shape"),
    ],
)
def test_changed_shapes_are_refused_before_anything_starts(saved_appo, change, message):
    plan = toys.appo(**change)
    with pytest.raises(flowrl.ConfigError, match=f"the checkpoint does not fit.*{message}"):
        train(plan, run_dir=saved_appo[0], resume=True, stop_updates=99)
    assert plan.resources["workers"].members == []


def test_init_from_takes_weights_and_normalizers_and_nothing_else(saved_appo):
    run_dir, saved, _ = saved_appo
    plan = toys.ppo(seed=5)
    outcome = train(plan, init_from=run_dir, stop_updates=0)
    state = plan.resources["learner"].get_state()
    jax.tree.map(np.testing.assert_array_equal, (state["params"], state["scales"]), (saved["params"], saved["scales"]))
    assert plan.resources["policy"].moments["obs"].samples > 100
    assert state["updates"] == outcome.report["env_steps"] == 0
    assert not any(leaf.any() for leaf in state["optimizers"]["main"])


class Levels(flowrl.ParallelSource):
    def produce(self, actor):
        yield actor.exploration_levels().tolist()


def test_epsilon_and_stop_conditions_span_a_resume_and_a_new_learning_rate_holds(tmp_path, caplog):
    def plan(**changes):
        sizes = {"envs_per_worker": 5, "fragment_length": 5, "num_workers": 2, "warmup_rows": 50}
        epsilon = {"epsilon_end": 0, "epsilon_env_steps": 1000}
        return toys.dqn(env="MountainCar-v0", env_kwargs={"max_episode_steps": 9999}, **sizes, **epsilon, **changes)

    first = plan()
    assert train(first, run_dir=tmp_path, stop_env_steps=500).report["env_steps"] == 500
    saved = first.resources["learner"].weights()

    probed, levels = plan(), []
    probe = Levels(probed.resources["workers"]) | flowrl.SyncGather() | flowrl.Take(2) | flowrl.Tap(levels.append)
    restoring = find_checkpoint(tmp_path).load()["resources"]["workers"]["state"]
    with probed.resources["workers"] as workers:
        workers.set_state(restoring)
        list(probe)
    assert levels == [[0.5] * 5] * 2

    steps = []
    second = plan(learning_rate=0).insert_after(
        "ParallelRollouts", flowrl.Tap(lambda batch: steps.append(batch.env_steps))
    )
    report = train(second, run_dir=tmp_path, resume=True, stop_env_steps=1000).report
    assert (sum(steps), report["env_steps"]) == (500, 1000)
    assert report["epsilon"] <= 0.5
    learner = second.resources["learner"]
    assert learner.updates > saved.version
    jax.tree.map(np.testing.assert_array_equal, learner.weights().params, saved.params)
    assert "replay was not saved, so it warms up again" in caplog.text


def transitions(dumps):
    """Every stored transition with its priority, in an order that does not depend on where it lies."""
    found = []
    for rows in (dump["rows"] for dump in dumps):
        slots = np.flatnonzero(rows["valid"])
        obs, fields = rows["frames"]["obs"], rows["fields"]
        columns = [
            obs[slots],
            obs[slots + rows["ahead"][slots]],
            rows["priority"][slots],
            *(fields[k][slots] for k in sorted(fields)),
        ]
        found.append(np.column_stack(columns))
    joined = np.concatenate(found)
    return joined[np.lexsort(joined[:, :8].T)]


def test_saved_replay_comes_back_on_any_number_of_shards_and_needs_no_warm_up(tmp_path):
    train(toys.apex(capacity=600), run_dir=tmp_path, stop_env_steps=1500, checkpoint_replay=True)
    saved = find_checkpoint(tmp_path).load()["resources"]["replay"]["state"]
    expected = transitions(saved["shards"])
    assert len(saved["shards"]) == 2
    assert 300 < len(expected) <= 600
    assert len(np.unique(expected[:, 8])) > 100

    for shards, capacity in ((2, 600), (1, 600), (3, 900)):
        with toys.apex(num_shards=shards, capacity=capacity).resources["replay"] as replay:
            replay.set_state(saved)
            np.testing.assert_allclose(transitions(replay.get_state()["shards"]), expected, rtol=1e-9)
            assert sum(replay.stored_rows) == len(expected)
            sample = replay.call(0, "sample", 64).result()
            known = {row.astype(np.float32).tobytes() for row in expected[:, :8]}
            assert all(pair.tobytes() in known for pair in sample.obs.transpose(1, 0, 2))

    before = find_checkpoint(tmp_path).summary
    resumed = toys.apex(num_shards=3, capacity=900, warmup_rows=400)
    report = train(resumed, run_dir=tmp_path, resume=True, stop_updates=before["updates"] + 2).report
    assert report["env_steps"] - before["env_steps"] < 400


def test_without_saved_replay_a_resume_warms_up_again(tmp_path):
    before = train(toys.dqn(warmup_rows=300), run_dir=tmp_path, stop_updates=4).report
    after = train(toys.dqn(warmup_rows=300), run_dir=tmp_path, resume=True, stop_updates=6).report
    assert after["env_steps"] - before["env_steps"] >= 300


def test_saving_often_does_not_change_a_synchronous_run(tmp_path):
    weights = []
    for options in ({}, {"run_dir": tmp_path, "checkpoint_every_s": 1e-9}):
        plan = toys.ppo(num_workers=2)
        train(plan, stop_updates=4, **options)
        weights.append(plan.resources["learner"].weights().params)
    jax.tree.map(np.testing.assert_array_equal, *weights)
    assert int(max(path.name for path in (tmp_path / "checkpoints").iterdir())) >= 4


@pytest.mark.slow
def test_a_checkpoint_drains_the_requests_in_flight_on_ray(ray, tmp_path):
    plan = toys.appo(executor="ray").insert_before("TrainOneStep", flowrl.Prefetch(2))
    train(plan, run_dir=tmp_path, stop_updates=40, checkpoint_every_s=0.05, keep_checkpoints=100)
    saved = [find_checkpoint(path).load()["counters"] for path in sorted((tmp_path / "checkpoints").iterdir())]
    assert len(saved) > 1
    assert all(counters.get("env_steps") == counters.get("trained_rows") for counters in saved)


@pytest.mark.slow
def test_a_driver_that_is_killed_resumes():
    flags = ["ppo", "--hidden-sizes", "8", "--epochs", "1", "--minibatches", "1"]
    command = [sys.executable, "benchmarks/kill_resume.py", "--kills", "2", "--every-s", "0.3", "--save-s", "60"]
    done = subprocess.run([*command, "--", *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 kills" in done.stdout
