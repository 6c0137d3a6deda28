"""The source of fragments of experience."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from flowrl.batch import Batch
from flowrl.dataflow.plan.step import Site
from flowrl.ops.fragments import FragmentSource
from flowrl.ops.results import EPISODES
from flowrl.rollout.group import WorkerGroup

if TYPE_CHECKING:
    from flowrl.rollout.worker import Worker


class ParallelRollouts(FragmentSource):
    """Makes each worker step its envs, and yields one fragment of experience for each request.

    A fragment is a `Batch` of the shape [fragment_length, envs_per_worker]. Episodes run on from one fragment to the
    next. With many agents, a request yields as many fragments as it has completed, each of one policy.

    Step counts, finished episodes and the statistics for the normalizers travel to the driver beside the fragment, so
    they are counted even if a later stage on the worker yields nothing.

    >>> from flowrl import ActorCritic, Policy, RolloutWorkers, SyncGather, Take
    >>> workers = RolloutWorkers("CartPole-v1", Policy("CartPole-v1", ActorCritic), envs_per_worker=4)
    >>> [batch.obs.shape for batch in ParallelRollouts(workers, fragment_length=8) | SyncGather() | Take(1)]
    [(9, 4, 4)]

    Args:
        workers: The `RolloutWorkers` that the source runs on.
        fragment_length: T, the number of rows in each column of a fragment, including filler.

    Raises:
        ConfigError: `workers` are not rollout workers, or `fragment_length` is not a whole number of at least 1.
    """

    advice = "raise num_workers if there are idle cores, or make the env or the network cheaper"

    def __init__(self, workers: WorkerGroup, *, fragment_length: int) -> None:
        super().__init__(workers, fragment_length)

    def check(self, site: Site) -> None:
        if self.actors.has_envs:
            from flowrl.ops.checks.sizes import check_sizes  # It loads JAX, which a plan on fakes does without.

            check_sizes(site)

    def produce(self, actor: Worker) -> Iterator[Batch]:
        fragments, context = actor.sample(self.fragment_length), self.context
        context.count("env_steps", fragments.env_steps)
        context.notify(self.actors, fragments.env_steps)
        if masked := {batch.policy for batch in fragments.batches if "action_mask" in batch}:
            context.notify(self.actors, masked)
        for name, amount in fragments.counts.items():
            context.count(name, amount)
        if fragments.episodes:
            context.count("episodes", len(fragments.episodes))
            context.record(EPISODES, fragments.episodes)
        for message in fragments.messages:
            context.notify(self.policy, message)
        for name, value in fragments.metrics.items():
            context.log(name, value)
        yield from fragments.batches
