"""Decides which stage limits a run, and says what to change.

Work is done in tracks: the driver's thread, each `Prefetch`'s thread, and each group of actors that have
processes of their own. Tracks overlap, so the busiest one sets the pace, and its costliest stage is the
bottleneck. Only work counts, never waiting, so a branch that a schedule holds back cannot be blamed.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from flowrl.dataflow.plan.aggregate import Aggregate
from flowrl.dataflow.plan.bases import BaseOperator
from flowrl.dataflow.plan.gathers import Gather, SyncGather
from flowrl.dataflow.plan.step import Site
from flowrl.dataflow.timing import StageStats

DRIVER = "driver"

MIN_REPLIES = 100
"""With fewer replies, a gather's waiting may be mostly its actors loading their stages."""

LEAST_EXPLAINED = 0.15
"""The share of the time that all stages together must account for, before one of them is blamed."""

MANY_ACTORS = 16
"""With this many, a slow gather is more likely short of the driver's time than of open requests."""


@dataclasses.dataclass(kw_only=True)
class Measured:
    """One stage's raw numbers.

    Attributes:
        thread: The thread that runs it or, for a stage on actors, gathers its items.
        remote: Whether it runs on actors that have processes of their own.
        lockstep: Whether a `SyncGather` makes its actors and `thread` take turns.
        replies: For a gather, the replies that it has had from remote actors.
    """

    site: Site
    stats: StageStats
    thread: str
    remote: bool = False
    lockstep: bool = False
    waiting_s: float = 0.0
    queue_depth: float = 0.0
    replies: int = 0

    @property
    def track(self) -> tuple[bool, str]:
        return self.remote, self.site.actors.name if self.remote and self.site.actors else self.thread

    @property
    def width(self) -> int:
        """How many processes share its work."""
        return self.site.actors.count if self.remote and self.site.actors else 1

    @property
    def load_s(self) -> float:
        """The time that it took of its track, without first items."""
        return max(0.0, self.stats.steady_s) / self.width


def steady_elapsed_s(stages: Sequence[Measured], elapsed_s: float) -> float:
    """The run's time without first items, which pass the tracks in turn, though groups start side by side."""
    first_s: dict[tuple[bool, str], float] = defaultdict(float)
    load_s: dict[tuple[bool, str], float] = defaultdict(float)
    for stage in stages:
        first_s[stage.track] += stage.stats.first_s / stage.width
        load_s[stage.track] += stage.load_s
    on_threads = sum(seconds for (remote, _), seconds in first_s.items() if not remote)
    on_actors = max((seconds for (remote, _), seconds in first_s.items() if remote), default=0.0)
    return max(elapsed_s - on_threads - on_actors, *load_s.values(), 1e-9)


def judge(stages: Sequence[Measured], steady_s: float) -> tuple[str | None, str]:
    """Returns the bottleneck's name, if there is one yet, and a sentence about it."""
    if not any(stage.stats.items_in > 1 and stage.load_s for stage in stages):
        return None, "Too few items have passed to name a bottleneck: first items do not count, as they compile."
    explained = sum(stage.load_s for stage in stages) / steady_s
    gathers = [stage for stage in stages if stage.replies >= MIN_REPLIES]
    if gathers and explained < 0.5:  # Even if no work overlapped, most of the time went elsewhere.
        site = max(gathers, key=lambda stage: stage.waiting_s).site
        return site.name, (
            f"The bottleneck is {site.name}, since all stages together work for only {explained:.0%} of the time "
            f"and the rest goes to requests and replies: do more in each request (fragment_length), or "
            f"{_gather_advice(site)}."
        )
    if explained < LEAST_EXPLAINED:
        return None, "The run was too short to name a bottleneck: most of it went to starting and compiling."
    tracks: dict[tuple[bool, str], list[Measured]] = defaultdict(list)
    for stage in stages:
        tracks[(False, stage.thread) if stage.lockstep else stage.track].append(stage)
    busiest = max(tracks.values(), key=lambda track: sum(stage.load_s for stage in track))
    worst = max(busiest, key=lambda stage: stage.load_s)
    share = f"{worst.load_s / steady_s:.0%} of {_whose_time(worst)}"
    verdict = f"The bottleneck is {worst.site.name}, which takes {share}: {_advice(worst)}."
    if explained < 0.5:
        verdict += f" All stages together take only {explained:.0%}, so a longer run may name another."
    return worst.site.name, verdict


def _gather_advice(site: Site) -> str:
    if isinstance(site.step, SyncGather):
        return "use AsyncGather if some actors lag"
    many = any(earlier.actors is not None and earlier.actors.count >= MANY_ACTORS for earlier in site.inputs)
    aggregated = any(isinstance(earlier.step, Aggregate) for earlier in site.upstream())
    return "put Aggregate before it" if many and not aggregated else "raise max_in_flight"


def _whose_time(stage: Measured) -> str:
    if stage.remote:
        return f"the time of each actor of {stage.site.actors!r}"
    if stage.site.actors is not None:
        return "the driver's time (inline actors take turns on it, so more of them help only on Ray)"
    return "the driver's time" if stage.thread == DRIVER else f"the time of the thread of {stage.thread}"


def _advice(stage: Measured) -> str:
    site, step = stage.site, stage.site.step
    if step.advice:
        return step.advice.rstrip(".")
    if site.actors is not None:
        return f"make it cheaper, or give {site.actors!r} more actors if there are idle cores"
    if not isinstance(step, BaseOperator):
        return "make its items cheaper to produce, or produce them on actors"
    if not step.driver_only and any(isinstance(earlier.step, Gather) for earlier in site.inputs):
        return "make it cheaper, or move it before the gather, where the actors share its work"
    return "make it cheaper, or give it fewer items"
