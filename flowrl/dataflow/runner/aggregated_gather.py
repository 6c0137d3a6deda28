"""The running form of an `AsyncGather` that has an `Aggregate` before it."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from flowrl.dataflow.actors.aggregator import Aggregator
from flowrl.dataflow.actors.executor import Call
from flowrl.dataflow.actors.member import Member, Sent
from flowrl.dataflow.actors.messages import Incarnation, Outcome, Reply, Round
from flowrl.dataflow.context import Item
from flowrl.dataflow.plan.bases import BaseParallelSource
from flowrl.dataflow.plan.gathers import Gather
from flowrl.dataflow.runner.actor_stages import ActorStages
from flowrl.dataflow.runner.gathers import RunningAsyncGather
from flowrl.dataflow.runner.sources import Attachment
from flowrl.dataflow.timing import StageStats

_STARTED = -1
"""The event that says that a replacement worker has started."""


class AggregatorSource(BaseParallelSource[Item]):
    """The first stage on an aggregator, which takes the place of `Aggregate` there."""

    def produce(self, actor: Aggregator) -> Iterator[Item]:
        yield from actor.ask()
        self.finished = not actor.round.requests


class RunningAggregatedGather(RunningAsyncGather):
    """Its shards are the aggregators. It still decides what each worker is sent, and replaces the lost ones."""

    def __init__(self, gather: Gather, workers: ActorStages, aggregators: ActorStages, attachment: Attachment) -> None:
        super().__init__(gather, aggregators, attachment)
        self.all_stages.append(workers)
        self._worker_stages = workers
        self._workers = workers.actors
        count = self.actors.count
        self._unended = [list(range(shard, self._workers.count, count)) for shard in range(count)]
        # What a lost aggregator passed on is unknown, so each incarnation of one has a record of its own.
        self._routes: dict[int, tuple[Member, dict[Incarnation, Sent]]] = {}
        self._awaited: set[Incarnation] = set()

    def deliver(self, event: int) -> None:
        if event == _STARTED:
            self._delivered_shard = event  # It is no live shard, so its slot is dropped.
        else:
            super().deliver(event)

    def check_timeouts(self) -> None:
        super().check_timeouts()
        for worker in list(self._workers.members):
            if worker.overdue(0.0, None):
                self._workers.replace(worker.index, worker.restart, f"{self.node.name}: {worker.label} did not start")

    def waiting_for(self) -> str:
        starting = [worker.label for worker in self._workers.members if not worker.built.done()]
        return super().waiting_for() + (f", and for {', '.join(starting[:4])} to start" if starting else "")

    def stage_stats(self) -> dict[str, StageStats]:
        stage_stats = super().stage_stats()
        aggregate = next(iter(stage_stats.values()))
        aggregate.items_in = aggregate.items_out  # As a source, it has counted requests.
        return stage_stats

    def _timeout_s(self) -> float | None:
        """Twice the workers', so that an aggregator is not taken for hung while it waits for one that is."""
        return None if (limit_s := self._worker_timeout_s()) is None else 2 * limit_s

    def _worker_timeout_s(self) -> float | None:
        return self._own_timeout_s or self._workers.timeout_s

    def _may_ask(self, shard: int) -> bool:
        members, unended = self._workers.members, self._unended[shard]
        if unended and all(members[index].ref.starting() for index in unended):
            self._await_start(members[unended[0]])
            return False
        return super()._may_ask(shard)

    def _await_start(self, worker: Member) -> None:
        """Counts a start as a request in flight, so that the run waits for it."""
        if (incarnation := (worker.index, worker.restart)) not in self._awaited:
            self._awaited.add(incarnation)
            self.in_flight += 1
            worker.built.on_done(functools.partial(self.post, _STARTED))

    def _send(self, member: Member) -> Call:
        if member.index not in self._routes or self._routes[member.index][0] is not member:
            self._routes[member.index] = member, {}
        route, round_ = self._routes[member.index][1], Round({}, {}, self._worker_timeout_s())
        with self._workers.members_lock:
            workers = [self._workers.members[index] for index in self._unended[member.index]]
            # A round would wait for one that is starting. Only a direct call's loss can have left no other.
            for worker in [worker for worker in workers if not worker.ref.starting()] or workers:
                if (incarnation := (worker.index, worker.restart)) not in route:
                    route[incarnation], round_.introduced[incarnation] = Sent(), worker.ref
                round_.requests[incarnation] = self._worker_stages.request(worker.index, route[incarnation])
        return member.ref.call("serve_round", round_, self.stages.request(member.index, member.sent))

    def _collect(self, shard: int) -> Reply | None:
        reply = super()._collect(shard)
        if reply is not None and reply.worker_outcomes:
            for incarnation, outcome in reply.worker_outcomes.items():
                self._take(shard, incarnation, outcome)
        return reply

    def _take(self, shard: int, incarnation: Incarnation, outcome: Outcome) -> None:
        index, restart = incarnation
        worker = self._workers.members[index]
        if isinstance(outcome, TimeoutError):
            late = f"{self.node.name}: {worker.label} sent no reply for {self._worker_timeout_s():g} s"
            self._workers.replace(index, restart, late)
        elif (reply := self._accept(self._worker_stages, worker, restart, outcome)) is not None:
            self._enter(reply)
            if reply.ended and index in self._unended[shard]:
                self._unended[shard] = [other for other in self._unended[shard] if other != index]
