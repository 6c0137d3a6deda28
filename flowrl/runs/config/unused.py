"""Finds the settings that a config inherited, and that a user's own plan has done nothing with."""

from __future__ import annotations

import logging

from flowrl.dataflow.stream import AnyStream
from flowrl.datasets.logged import LoggedData
from flowrl.learning.group.learner_group import LearnerGroup
from flowrl.replay.buffer import ReplayBuffer, has_hindsight
from flowrl.rollout.workers import RolloutWorkers
from flowrl.runs.config.base import Config
from flowrl.runs.config.parts.learners import LearnerSettings
from flowrl.runs.config.replay_config import ReplayConfig

logger = logging.getLogger("flowrl")


def warn_of_unused(config: object, plan: AnyStream) -> None:
    """Names each setting that asks for a part which the plan lacks. The plan may have used it in a way of its own."""
    if not isinstance(config, LearnerSettings):
        return
    own, resources = Config.built_in(config), plan.resources.values()
    envs = [one.env for one in resources if isinstance(one, RolloutWorkers)]
    remedies = {}
    if own.num_learners > 1 and not any(isinstance(one, LearnerGroup) for one in resources):
        remedies["num_learners"] = "make the learner with config.make_learner"
    if own.wrappers and envs and not any(env.wrappers for env in envs):
        remedies["wrappers"] = "pass them to the EnvFactory in your make_env"
    if own.info_fields and envs and not any(env.info_fields for env in envs):
        remedies["info_fields"] = "pass them to the EnvFactory in your make_env"
    if isinstance(own, ReplayConfig):
        if own.dataset is not None and not any(isinstance(one, LoggedData) for one in resources):
            remedies["dataset"] = "put config.make_mixing(learner) before TrainOneStep"
        if own.hindsight and not any(isinstance(one, ReplayBuffer) and has_hindsight(one) for one in resources):
            remedies["hindsight"] = "make the buffer with config.make_replay"
    for name, remedy in remedies.items():
        logger.warning("%s is set, but this plan has no part that uses it; %s", name, remedy)
