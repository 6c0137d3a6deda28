"""Whole runs with hindsight, wrappers and info fields."""

import json
import pathlib
import shutil

import gymnasium as gym
import numpy as np
import pytest

import flowrl
from flowrl import Take
from flowrl.cli.evaluation.env import choose_wrappers
from flowrl.replay.shard import shard_of
from flowrl.runs.saving.checkpoints import find_checkpoint
from flowrl_plans import ApexConfig, apex
from tests.runs.test_formats import stored_plan, stored_values

SAVED = pathlib.Path(__file__).parents[1] / "runs" / "saved" / "v2" / "hindsight"
"""A run of `dqn` on three bits, with saved replay. Never remake it: it stands for what users have."""


def check_rows(batch):
    """Rows of one step on BitFlip, whatever their goals. Returns which of them reach the goal."""
    achieved, desired = batch.obs["achieved_goal"], batch.obs["desired_goal"]
    reached = (achieved[1] == desired[1]).all(axis=-1)
    assert ((achieved[0] != achieved[1]).sum(axis=-1) == 1).all()
    np.testing.assert_equal((desired[0], batch.reward[0], batch.terminated[0]), (desired[1], reached - 1, reached))
    assert batch.has_info["is_success"].all()
    return reached


def test_a_saved_run_keeps_its_episodes_info_fields_and_wrappers(tmp_path):
    run_dir = shutil.copytree(SAVED, tmp_path / "run")
    plan = stored_plan(run_dir)
    with flowrl.start(plan, run_dir=run_dir, resume=True, checkpoint_replay=True) as run:
        run.save()
        batch = plan.resources["replay"].call(0, "sample", 200).result()
    assert check_rows(batch).mean() > batch.is_success.mean() + 0.1
    before, after = (
        {path: value for path, value in stored_values(one).items() if "/rows/" in path} for one in (SAVED, run_dir)
    )
    for path in before:
        if path.endswith("/episode"):  # Episodes are numbered anew.
            assert np.array_equal(*(np.equal.outer(rows[path], rows[path]) for rows in (before, after)))
        else:
            np.testing.assert_allclose(after[path], before[path], err_msg=path)
    (entry,) = find_checkpoint(SAVED).summary["policies"].values()
    assert list(choose_wrappers(entry, None)) == json.loads((SAVED / "config.json").read_text())["wrappers"] != []


def six_steps(env):
    return gym.wrappers.TimeLimit(env, 6)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("ray")
@pytest.mark.parametrize("remote_envs", ["off", "async"])
def test_prioritized_shards_on_ray_give_new_goals_to_the_rows_of_wrapped_envs(remote_envs):
    sizes = {"num_workers": 1, "envs_per_worker": 2, "fragment_length": 8, "warmup_rows": 64, "hidden_sizes": (4,)}
    sizes |= {"batch_size": 16, "updates_per_sample": 1}
    env = {"env": "flowrl/BitFlip-v1", "wrappers": [f"{__name__}:six_steps"], "info_fields": ["is_success"]}
    config = ApexConfig(hindsight=True, n_step=1, eval_every_updates=0, remote_envs=remote_envs, **env, **sizes)
    results = list(apex(config) | Take(20))
    assert {episode.length for result in results for episode in result.episodes} == {6}
    assert {shard_of(int(result.batch.replay_id[0, 0])) for result in results} == {0, 1}
    assert np.mean([check_rows(result.batch).mean() for result in results]) > 0.2
