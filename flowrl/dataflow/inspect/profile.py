"""Where a run's time went: a snapshot of the numbers that the runner keeps about every stage."""

from __future__ import annotations

import dataclasses
import itertools
import textwrap
from typing import Any

from flowrl.dataflow.inspect.bottleneck import DRIVER, Measured, judge, steady_elapsed_s
from flowrl.dataflow.inspect.outline import one_line
from flowrl.dataflow.plan.bases import BaseParallelSource, Source
from flowrl.dataflow.plan.editing import resolve
from flowrl.dataflow.plan.step import as_written, locate
from flowrl.dataflow.runner.gathers import RunningGather
from flowrl.dataflow.runner.run import Run
from flowrl.dataflow.timing import StageStats
from flowrl.visibility import internal_attributes

WIDTH = 100
_HEADINGS = ("in", "out", "own s", "first s", "ms/item", "busy", "wait s", "queue")
_NOTES = (
    "own s adds up all actors. first s is the part of it spent on first items, which compile; ms/item and busy "
    "leave that out. JAX work that a stage starts and does not wait for is billed to the stage that first reads it."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageProfile:
    """One stage's totals, over all of its actors.

    Attributes:
        name: The stage's full name.
        runs_on: `driver`, a `Prefetch`'s thread, or a group with its size and executor.
        items_in: The items that it took. 0 for a source.
        items_out: The items that it yielded.
        own_s: Time in its own code, without that of the stages around it.
        first_s: The part of `own_s` that went to each copy's first item, which holds compilation.
        item_s: Its mean time for one of the later items, or None if there was none.
        busy: The share of its thread's or of each actor's time that it took, first items apart.
        waiting_s: For a gather or a `Prefetch`, how long the thread after it sat waiting for its items. For a
            source on remote actors, how long each of them ran no stage. Other stages never wait.
        queue_depth: For a gather or a `Prefetch`, the mean number of replies that were ready behind the one
            being taken. For an operator, the items that it holds back now.
    """

    name: str
    runs_on: str
    items_in: int
    items_out: int
    own_s: float
    first_s: float
    item_s: float | None
    busy: float
    waiting_s: float
    queue_depth: float


@internal_attributes("__init__")
@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Profile:
    """Shows where a run's time went. Print the profile for a table, or index it with a stage's name.

    The driver's thread, the thread of each `Prefetch` and each group of Ray actors work side by side. The busiest of
    them sets the pace, and its costliest stage is named as the bottleneck. In detail:

    - The time of a group is the mean over its actors. Inline actors take turns on the driver's thread, so all their
      time counts there.
    - Under `SyncGather` the actors and the driver alternate, so the costliest stage of either side is named.
    - Only work counts. A branch that a schedule holds back is not blamed for waiting.
    - Each stage's first item is left out, because it includes compilation. A stage that compiles later, as `Evaluate`
      does at its first evaluation, has that time in its figures, so profile a run that is long enough to dilute it.
    - If all stages together fill less than half of the time, after 100 replies from Ray actors, the gather is named.
      The requests are then too small to pay for their round trips, or some actors lag behind the others, or there are
      too many actors for one driver.

    A JAX call returns before the device has finished. The built-in stages wait for their device, and the runner waits
    for any item that is itself a JAX array, so those stages pay for their own work. Other JAX work that a stage leaves
    running is billed to the stage that first reads the result. To avoid that, call `jax.block_until_ready` before you
    yield.

    Attributes:
        stages: The totals of every stage, in the order of `plan.stage_names`.
        elapsed_s: The time for which the run has worked, without start-up.
        weights_lag: The mean number of updates between a batch's weights and its training, or None if unknown.
        bottleneck: The name of the stage that limits the run, or None if the run has been too short to tell.
        verdict: One sentence that names the bottleneck and says what to change.
    """

    stages: tuple[StageProfile, ...]
    elapsed_s: float
    weights_lag: float | None
    bottleneck: str | None
    verdict: str

    def __getitem__(self, stage: str) -> StageProfile:
        """Returns the totals of the stage that has this full name, or whose name has this unique ending."""
        by_name = {profile.name: profile for profile in self.stages}
        return by_name[resolve(stage, by_name)]

    def to_dict(self) -> dict[str, Any]:
        """Returns the profile's fields as plain dicts and lists, ready for `json.dump`."""
        return {**vars(self), "stages": [dataclasses.asdict(stage) for stage in self.stages]}

    def __repr__(self) -> str:
        cells = {stage.name: _cells(stage) for stage in self.stages}
        widths = [max(map(len, column)) + 2 for column in zip(_HEADINGS, *cells.values(), strict=True)]
        room = min(WIDTH - sum(widths), max(len("stage"), *(len(one_line(name)) + 2 for name in cells)))

        def row(label: str, values: tuple[str, ...]) -> str:
            return (label.ljust(room) + "".join(map(str.rjust, values, widths))).rstrip()

        lines = [row("stage", _HEADINGS)]
        for place, stages in itertools.groupby(self.stages, key=lambda stage: stage.runs_on):
            lines.append(_fit(place, WIDTH))
            for stage in stages:
                mark = "> " if stage.name == self.bottleneck else "  "
                lines.append(row(mark + _fit(stage.name, room - 2), cells[stage.name]))
        lag = "" if self.weights_lag is None else f" The weights lag by {self.weights_lag:.1f} updates on average."
        paragraphs = (f"The run has worked for {self.elapsed_s:.1f} s.{lag}", _NOTES, self.verdict)
        return "\n".join([*lines, "", *(textwrap.fill(text, WIDTH) for text in paragraphs)])


def profile_of(run: Run, *, elapsed_s: float | None = None) -> Profile:
    """A snapshot of a run that is open, or has just closed.

    Args:
        run: The run.
        elapsed_s: The time that it has worked, where its caller pauses it. By default, all since it opened.
    """
    elapsed_s = run.elapsed_s if elapsed_s is None else elapsed_s
    measured = _measure(run, elapsed_s)
    steady_s = steady_elapsed_s(measured, elapsed_s)
    bottleneck, verdict = judge(measured, steady_s)
    return Profile(
        stages=tuple(_summarize(stage, steady_s) for stage in measured),
        elapsed_s=elapsed_s,
        weights_lag=run.telemetry.mean("weights_lag"),
        bottleneck=bottleneck,
        verdict=one_line(verdict),
    )


def _measure(run: Run, elapsed_s: float) -> list[Measured]:
    sites = {site.name: site for site in as_written(locate(run.stages))}
    found: dict[str, Measured] = {}
    for loop in run.assembly.dispatcher.loops:
        for node in loop.pipeline.nodes:
            stats = StageStats(*node.totals())
            found[node.name] = Measured(site=sites[node.name], stats=stats, thread=loop.name, queue_depth=stats.held)
        for running in loop.sources:
            head = found[running.node.name]
            head.queue_depth = running.queued_sum / max(1, running.delivered)
            head.waiting_s = running.waited_s
            if isinstance(running, RunningGather):
                remote = not running.actors.executor.inline
                # Inline actors do their work while the thread "waits", and their own stages have that time.
                head.waiting_s, head.replies = (running.waited_s, running.delivered) if remote else (0.0, 0)
                for name, stats in running.stage_stats().items():
                    found[name] = Measured(
                        site=sites[name],
                        stats=stats,
                        thread=loop.name,
                        remote=remote,
                        lockstep=running.synchronous,
                        queue_depth=stats.held,
                    )
    for source in found.values():
        if source.remote and isinstance(source.site.step, BaseParallelSource):
            worked_s = sum(stage.stats.own_s for stage in found.values() if stage.track == source.track)
            source.waiting_s = max(0.0, elapsed_s - worked_s / source.width)
    return [found[name] for name in sites]


def _summarize(stage: Measured, steady_s: float) -> StageProfile:
    stats, group = stage.stats, stage.site.actors
    if group is not None:
        runs_on = f"{group.name} ({group.count} actor{'s' * (group.count > 1)}, {group.executor!r})"
    else:
        runs_on = DRIVER if stage.thread == DRIVER else f"thread of {stage.thread}"
    later_items = stats.items_in - (1 if group is None else group.count)
    return StageProfile(
        name=stage.site.name,
        runs_on=runs_on,
        items_in=0 if isinstance(stage.site.step, Source | BaseParallelSource) else stats.items_in,
        items_out=stats.items_out,
        own_s=stats.own_s,
        first_s=stats.first_s,
        item_s=stats.steady_s / later_items if later_items > 0 else None,
        busy=stage.load_s / steady_s,
        waiting_s=stage.waiting_s,
        queue_depth=float(stage.queue_depth),
    )


def _cells(stage: StageProfile) -> tuple[str, ...]:
    return (
        _count(stage.items_in) if stage.items_in else "",
        _count(stage.items_out),
        _number(stage.own_s),
        _number(stage.first_s),
        "" if stage.item_s is None else _number(1000 * stage.item_s),
        f"{stage.busy:.0%}",
        _number(stage.waiting_s) if stage.waiting_s else "",
        f"{stage.queue_depth:.1f}" if stage.queue_depth >= 0.05 else "",
    )


def _count(count: int) -> str:
    return str(count) if count < 10_000_000 else f"{count / 1e6:.0f}M"


def _number(value: float) -> str:
    return f"{value:.2f}" if value < 1000 else f"{value:.0f}"


def _fit(text: str, width: int) -> str:
    text = one_line(text)
    return text if len(text) <= width else "..." + text[3 - width :]
