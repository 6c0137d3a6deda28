"""The stage that measures a policy on workers of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from flowrl.dataflow.actors.group import Invocation, ReplacedError
from flowrl.dataflow.context import Context
from flowrl.dataflow.operator import Operator
from flowrl.dataflow.plan.step import Site
from flowrl.dataflow.sources import ParallelSource
from flowrl.errors import ConfigError, check_count
from flowrl.learning.single_trainer import as_trainer, check_trainer
from flowrl.learning.trainer import Trainer
from flowrl.ops.results import Evaluation, TrainResult, evaluations_of, expect
from flowrl.rollout.episodes import Episode
from flowrl.rollout.group import WorkerGroup
from flowrl.trees import State


class Evaluate(Operator[TrainResult, TrainResult]):
    """Periodically plays a fixed number of episodes with the learner's weights, on separate workers.

    The operator takes results and yields each one. When an evaluation has finished, the operator sets it as the
    `evaluation` of the next result, and sends it to the reports. Each env plays a fixed share of the episodes, so short
    episodes are not favoured. Evaluation steps do not count as `env_steps`, and do not change the normalizers. The
    operator's state is the update count at which the last evaluation began.

    If a plan has several of these stages, each reports under its own name, as in `held_out/eval_return_mean`. The first
    one in the plan also reports `eval_return_mean`, which decides `stop_return` and the best checkpoint.

    >>> from flowrl import TrainOneStep
    >>> from flowrl.testing import FakeLearner, FakeWorkers, fake_batches
    >>> learner = FakeLearner()
    >>> evaluate = Evaluate(learner, FakeWorkers(learner.policy, name="eval_workers"), every_updates=2, episodes=4)
    >>> results = (TrainOneStep(learner) | evaluate)(fake_batches(4))
    >>> [result.updates for result in results if result.evaluation is not None]
    [2, 4]

    Args:
        learner: The learner whose weights are evaluated.
        workers: Workers that have the learner's policy, and that no other stage samples from.
        every_updates: The number of updates from the start of one evaluation to the start of the next.
        episodes: The exact number of episodes in each evaluation.
        greedy: Whether to take the best action, instead of sampling from the network's distribution.
        parallel: Whether training goes on during an evaluation. An evaluation that comes due then starts only after the
            previous one has finished.
        max_episode_steps: An episode that lasts longer than this is cut off, with a warning.

    Raises:
        ConfigError: The workers have another policy, a count is below 1, or `greedy` is false for a policy whose
            exploration level follows the training workers.
    """

    driver_only = True
    reads_only = True
    advice = "evaluate less often or on fewer episodes, or in parallel on workers of its own"

    def __init__(
        self,
        learner: Trainer,
        workers: WorkerGroup,
        *,
        every_updates: int,
        episodes: int = 10,
        greedy: bool = True,
        parallel: bool = False,
        max_episode_steps: int = 100_000,
    ) -> None:
        check_trainer(self, learner)
        self.learner = learner
        if not isinstance(workers, WorkerGroup) or workers.policy is not learner.policy:
            raise ConfigError("Evaluate(learner, workers) takes RolloutWorkers that have the learner's own Policy")
        if not greedy and (level := workers.level_name) is not None:
            raise ConfigError(
                f"Evaluate(greedy=False): the policy's {level} follows the training workers, so workers "
                "that only evaluate would not explore as those do; leave greedy on"
            )
        self.workers = workers
        self.every_updates = check_count("Evaluate", "every_updates", every_updates)
        self.episodes = check_count("Evaluate", "episodes", episodes)
        self.greedy = greedy
        self.parallel = parallel
        self.max_episode_steps = check_count("Evaluate", "max_episode_steps", max_episode_steps)

    def check(self, site: Site) -> None:
        for other in site.plan:
            if isinstance(other.step, ParallelSource) and other.step.actors is self.workers:
                raise site.error(
                    f"it would reset the envs that {other.name} is stepping; "
                    "give it workers of its own: RolloutWorkers(..., name='eval_workers')"
                )

    def setup(self, context: Context) -> None:
        self._began_at = self.learner.updates
        self._open: dict[int, Invocation] = {}

    def process(self, item: TrainResult) -> Iterator[TrainResult]:
        expect(item, TrainResult, "put it after TrainOneStep")
        finished = self._finish() if self._open and all(call.done() for call in self._open.values()) else None
        if not self._open and self.learner.updates - self._began_at >= self.every_updates:
            self._began_at = self.learner.updates
            as_trainer(self.learner).send_weights(self.workers)
            self._open = {worker: self._ask(worker) for worker in range(min(self.episodes, self.workers.count))}
            if not self.parallel:
                finished = self._finish()
        yield item if finished is None else dataclasses.replace(item, evaluation=finished)

    def flush(self) -> tuple[()]:
        if self._open:
            self._finish()
        return ()

    def get_state(self) -> State:
        return {"began_at": self._began_at}

    def set_state(self, state: State) -> None:
        self._began_at = min(state["began_at"], self.learner.updates)

    def _ask(self, worker: int) -> Invocation:
        count, envs = self.workers.count, self.workers.envs_per_worker
        each, extra = divmod(self.episodes, count * envs)
        quotas = [each + (env * count + worker < extra) for env in range(envs)]
        return self.workers.call(worker, "evaluate", quotas, self.greedy, self.max_episode_steps)

    def _finish(self) -> Evaluation:
        episodes: list[Episode] = []
        for worker in list(self._open):
            while worker in self._open:
                try:
                    episodes += self._open.pop(worker).result()
                except ReplacedError:
                    self._open[worker] = self._ask(worker)
        evaluation = Evaluation(tuple(episodes), self._began_at)
        self.context.record(evaluations_of(self.context.stage), [evaluation])
        return evaluation
