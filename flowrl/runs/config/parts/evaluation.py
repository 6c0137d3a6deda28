"""The settings of a plan's evaluation."""

from __future__ import annotations

from flowrl.dataflow.operator import Chain, Operator
from flowrl.limits import MAX_ACTORS
from flowrl.ops.evaluation import Evaluate
from flowrl.ops.results import TrainResult
from flowrl.policies.roster import Match
from flowrl.runs.config.base import Config, option
from flowrl.runs.config.parts.network import NetworkSettings
from flowrl.runs.config.parts.optimizer import AnyLearner
from flowrl.runs.config.parts.workers import ActorSettings, RoundSettings


class EvaluationSettings(NetworkSettings, ActorSettings):
    """Greedy episodes on workers of their own. It needs no training workers."""

    eval_every_updates: int = option(
        0,
        "Evaluate the policy without exploration at intervals of this many updates. With 0, there is no evaluation.",
        at_least=0,
    )
    eval_episodes: int = option(10, "The number of episodes to play in each evaluation.", at_least=1)
    eval_workers: int = option(
        0,
        "The number of extra workers that evaluate while training goes on. With 0, training pauses while the main "
        "process evaluates.",
        at_least=0,
        at_most=MAX_ACTORS,
    )

    def check(self) -> None:
        super().check()
        if not self.eval_every_updates:
            self.refuse_idle("eval_episodes", "eval_workers", because="eval_every_updates is 0")
            if not isinstance(self, RoundSettings):
                Config.built_in(self).refuse_idle("act_on_gpu", because="eval_every_updates is 0, so nothing acts")

    def make_evaluation(self, learner: AnyLearner, *, match: Match | None = None) -> Operator[TrainResult, TrainResult]:
        """Returns an `Evaluate` stage with workers of its own, or an empty chain if `eval_every_updates` is 0.

        Args:
            learner: The learner, or the `PolicyStore`, whose policies are evaluated.
            match: In an env with many agents, assigns policies to agents for the evaluation's episodes. By default the
                store's own match is used.
        """
        if not self.eval_every_updates:
            return Chain()
        envs = min(32, -(-self.eval_episodes // max(1, self.eval_workers)))
        workers = self._workers(
            learner.policy,
            name="eval_workers",
            num_workers=self.eval_workers,
            envs_per_worker=envs,
            match=match,
            clip_rewards=self.clip_rewards,
            cpus=self.worker_cpus or 0.0,  # It is idle most of the time, so it reserves no core unless asked to.
            most_envs=envs,
            act_on_gpu=self._evaluates_on_gpu(),
        )
        parallel = self.eval_workers > 0
        return Evaluate(
            learner, workers, every_updates=self.eval_every_updates, episodes=self.eval_episodes, parallel=parallel
        )

    def _evaluates_on_gpu(self) -> bool:
        """With `act_on_gpu`, evaluation uses a GPU wherever that setting has asked for one."""
        if not isinstance(self, RoundSettings) or self.executor == "inline":  # Only evaluation acts, or all do here.
            return Config.built_in(self).act_on_gpu
        return Config.built_in(self).act_on_gpu and (
            self.worker_gpus > 0 if self.eval_workers else not self.num_workers
        )
