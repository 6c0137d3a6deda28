"""Checks, before anything starts, that a buffer's hindsight suits the stages that fill it."""

from __future__ import annotations

import contextlib

from flowrl.errors import ConfigError
from flowrl.ops.off_policy.nstep import NStepReturns
from flowrl.replay.buffer import ReplayBuffer
from flowrl.replay.hindsight.goal_env import DESIRED, GoalEnv, check_goal_env
from flowrl.rollout.group import WorkerGroup
from flowrl.rollout.workers import RolloutWorkers


def check_hindsight(replay: ReplayBuffer, workers: WorkerGroup | None, returns: NStepReturns | None) -> None:
    """Raises `ConfigError` unless rows with new goals will be like those that the workers would have made."""
    hindsight = replay.shard_spec.hindsight
    assert hindsight is not None
    if returns is not None and returns.gamma != hindsight.gamma:
        raise ConfigError(
            f"Hindsight has gamma={hindsight.gamma}, but NStepReturns has {returns.gamma}; make them equal"
        )
    if not isinstance(workers, RolloutWorkers):
        return
    check_goal_env(workers.env)
    if workers.env.spaces != hindsight.env.spaces:
        raise ConfigError(
            f"Hindsight's env has {hindsight.env.spaces}, but that of {workers.name} has {workers.env.spaces}; "
            "give both the same EnvFactory"
        )
    if workers.clip_rewards != hindsight.clip_rewards:
        raise ConfigError(
            f"Hindsight has clip_rewards={hindsight.clip_rewards}, but {workers.name} have "
            f"{workers.clip_rewards}; make them equal"
        )
    if workers.recurrent:
        raise ConfigError("hindsight cannot go with a recurrent network, whose stored memory has seen the old goal")
    if (envs := workers.count * workers.columns) < replay.count:
        raise ConfigError(
            f"with hindsight each env's rows go to one shard, so {envs} envs cannot fill {replay.count} shards; "
            "lower num_shards, or raise envs_per_worker"
        )
    with contextlib.closing(GoalEnv(hindsight.env)) as env:
        notices = hindsight.env.notices(0, 0)
        env.try_one_step(workers.env.info_fields.shapes.keys(), notices)
        normalized = any(
            f"obs/{DESIRED}" in kind.model.encoder.normalizable for kind in workers.kinds if kind.normalize_obs
        )
        if normalized and env.has_one_goal():
            notices.warn(
                "one goal",
                "its desired goal never varies, so normalize_obs pushes every new goal of hindsight to its limits",
                "Turn normalize_obs off, or vary the goal.",
            )
