"""The running forms of `SyncGather` and `AsyncGather`."""

from __future__ import annotations

import dataclasses
import time
from collections import deque

from flowrl.dataflow.actors.executor import Call, TransferError
from flowrl.dataflow.actors.inline import InlineActor
from flowrl.dataflow.actors.member import Member
from flowrl.dataflow.actors.messages import Outcome, Reply
from flowrl.dataflow.context import Item
from flowrl.dataflow.failure import Failure
from flowrl.dataflow.plan.gathers import Gather
from flowrl.dataflow.runner.actor_stages import ActorStages
from flowrl.dataflow.runner.sources import Attachment, RunningSource
from flowrl.dataflow.timing import StageStats
from flowrl.errors import ActorLostError, StageError


@dataclasses.dataclass(slots=True)
class _Request:
    member: Member
    call: Call
    submitted_at: float


class RunningGather(RunningSource):
    """What both gathers share: requests to a group's actors, and what to do with each reply."""

    def __init__(self, gather: Gather, stages: ActorStages, attachment: Attachment) -> None:
        super().__init__(stages.source, attachment)
        self.stages = stages
        self.all_stages = [stages]
        self.actors = stages.actors
        self._members_lock = self.actors.members_lock
        self._not_ready = stages.source.not_ready
        self._own_timeout_s = gather.timeout_s
        self._open: list[deque[_Request]] = [deque() for _ in range(self.actors.count)]
        self._live = frozenset(range(self.actors.count))  # Replaced, not changed, as other threads read it.

    def can_produce(self) -> bool:
        return not self.ended and any(self._not_ready(shard) is None for shard in self._live)

    def check_timeouts(self) -> None:
        if self.actors.executor.inline:
            return  # Its requests wait for the driver, so their age says nothing about the actor.
        timeout_s = self._timeout_s()
        for requests in self._open:
            oldest = next((request for request in list(requests) if not request.call.done()), None)
            if oldest is not None and oldest.member.overdue(oldest.submitted_at, timeout_s):
                member = oldest.member
                late = f"sent no reply for {timeout_s:g} s" if member.built.done() else "did not start"
                self.actors.replace(member.index, member.restart, f"{self.node.name}: {member.label} {late}")

    def close(self) -> None:
        self._open.clear()

    def waiting_for(self) -> str:
        firsts = [request for requests in self._open for request in list(requests)[:1]]
        if oldest := sorted((first for first in firsts if not first.call.done()), key=lambda first: first.submitted_at):
            now = time.monotonic()
            names = ", ".join(f"{r.member.label} (asked {now - r.submitted_at:.0f} s ago)" for r in oldest[:4])
            return f"a reply from {names}" + (f" and {len(oldest) - 4} more" if len(oldest) > 4 else "")
        reasons = [self._not_ready(shard) for shard in sorted(self._live)]
        if reasons and None not in reasons:
            return str(reasons[0])
        for schedule, branch in self.gates:
            if not any(schedule.allows(self, shard) for shard in self._live):
                return schedule.explain(branch)
        return super().waiting_for()

    def stage_stats(self) -> dict[str, StageStats]:
        """The totals of each stage on the actors, over all of them."""
        return {name: stats for stages in self.all_stages for name, stats in stages.stage_stats().items()}

    def _timeout_s(self) -> float | None:
        return self._own_timeout_s or self.actors.timeout_s

    def _may_ask(self, shard: int) -> bool:
        if self._not_ready(shard) is not None:
            return False
        for schedule, _ in self.gates:  # noqa: SIM110 - A generator would cost more than the calls.
            if not schedule.allows(self, shard):
                return False
        return True

    def _ask(self, shard: int) -> None:
        with self._members_lock:
            member = self.actors.members[shard]
            call = self._send(member)
        self._open[shard].append(_Request(member, call, time.monotonic()))

        def arrived() -> None:
            member.touch()
            self.post(shard)

        call.on_done(arrived)
        if type(member.ref) is InlineActor:
            self._events.inline.append(member.ref)

    def _send(self, member: Member) -> Call:
        return member.ref.call("serve", *self.stages.request(member.index, member.sent))

    def _collect(self, shard: int) -> Reply | None:
        """The shard's oldest reply, or None if its actor was lost, and has been replaced."""
        request = self._open[shard].popleft()
        try:
            outcome = request.call.result()
        except (ActorLostError, TransferError) as error:
            outcome = error
        if (reply := self._accept(self.stages, request.member, request.member.restart, outcome)) is not None:
            self.node.stats.items_in += len(reply.items)
            if reply.ended:
                self._live -= {shard}
        return reply

    def _accept(self, stages: ActorStages, member: Member, restart: int, outcome: Outcome) -> Reply | None:
        """Notes a reply from this incarnation of an actor, or replaces the actor, or raises what went wrong."""
        if isinstance(outcome, Reply):
            if member.restart == restart:
                member.fruitless = 0
            stages.totals[member.index, restart] = outcome.totals
            if self._trace is not None:
                self._trace(member.label, outcome.spans)
            return outcome
        name = self.node.name
        if isinstance(outcome, ActorLostError):
            stages.actors.replace(member.index, restart, f"{name}: {outcome}")
            return None
        if isinstance(outcome, TransferError):
            message = f"{name} failed: {outcome}; all that its actors yield, record or notify must be picklable"
            raise StageError(message, name, member.label, outcome) from outcome
        raise outcome.to_error() if isinstance(outcome, Failure) else outcome

    def _enter(self, reply: Reply) -> list[Item]:
        """Adds a reply's telemetry to the run's, and returns its items."""
        for entry in reply.telemetry:
            self._telemetry.append(entry)
        return reply.items

    def _push(self, items: list[Item]) -> None:
        if self._live:
            self._pipeline.push(self.node, items)
        else:
            self.end(items)


class RunningAsyncGather(RunningGather):
    """Has `max_in_flight` slots for each shard, and refills each as soon as its items have passed."""

    def __init__(self, gather: Gather, stages: ActorStages, attachment: Attachment) -> None:
        super().__init__(gather, stages, attachment)
        self._free = deque(shard for _ in range(gather.max_in_flight) for shard in range(self.actors.count))

    def submit(self) -> bool:
        submitted = False
        for _ in range(len(self._free)):
            if not self._is_open():
                break
            shard = self._free.popleft()
            if shard in self._live and self._may_ask(shard):
                self._ask(shard)
                self._note_submitted((shard,))
                submitted = True
            elif shard in self._live:
                self._free.append(shard)
        return submitted

    def deliver(self, event: int) -> None:
        self._delivered_shard = event
        if (reply := self._collect(event)) is not None:
            self._push(self._enter(reply))

    def passed(self) -> None:
        super().passed()
        self._free.append(self._delivered_shard)


class RunningSyncGather(RunningGather):
    """Runs one round at a time. A lost shard's replacement is asked again, so rounds stay whole."""

    synchronous = True

    def __init__(self, gather: Gather, stages: ActorStages, attachment: Attachment) -> None:
        super().__init__(gather, stages, attachment)
        self._awaited = 0
        self._replies: dict[int, Reply] = {}

    def submit(self) -> bool:
        if self.in_flight or not self._is_open():
            return False
        shards = list(filter(self._may_ask, sorted(self._live)))
        for shard in shards:
            self._ask(shard)
        if shards:
            self._awaited = len(shards)
            self._note_submitted(shards)
        return bool(shards)

    def deliver(self, event: int) -> None:
        if (reply := self._collect(event)) is not None:
            self._replies[event] = reply
        elif self._not_ready(event) is None:
            self._ask(event)
            return
        self._awaited -= 1
        if self._awaited == 0:
            items = []
            for shard in sorted(self._replies):  # Telemetry goes in shard order too, so that sums repeat exactly.
                items += self._enter(self._replies[shard])
            self._replies = {}
            self._push(items)

    def passed(self) -> None:
        if self._awaited == 0:
            super().passed()
