"""The stages that run on one group's actors, as the driver sends them and keeps their totals."""

from __future__ import annotations

import dataclasses
import itertools

from flowrl.dataflow.actors.executor import Shared
from flowrl.dataflow.actors.member import Sent, tell_all
from flowrl.dataflow.actors.messages import Incarnation, Request
from flowrl.dataflow.context import Item
from flowrl.dataflow.plan.bases import BaseParallelSource
from flowrl.dataflow.plan.step import Packer, Stages, walk
from flowrl.dataflow.runner.pipeline import fresh_copy
from flowrl.dataflow.runner.shard import ShardProgram
from flowrl.dataflow.timing import StageStats, Totals
from flowrl.errors import WiringError

_keys = itertools.count()


class ActorStages:
    """A parallel source and its stages, packed for its actors.

    Attributes:
        totals: The stages' latest numbers, from each incarnation of each actor.
    """

    def __init__(self, stages: Stages, prefix: str, seed: int, *, trace: bool, packer: Packer | None = None) -> None:
        source = stages[0].step
        assert isinstance(source, BaseParallelSource)
        self.source: BaseParallelSource[Item] = source
        self.actors = source.actors
        self.totals: dict[Incarnation, list[Totals]] = {}
        self._key = next(_keys)
        self._steps = dict(walk(stages, prefix))
        self._resources = {used.name: used for step in self._steps.values() for used in step.uses()}
        uses = {name: tuple(used.name for used in step.uses()) for name, step in self._steps.items()}
        packer = None if self.actors.executor.inline else packer  # Inline actors' items are in the driver already.
        self._program = ShardProgram(
            stages=stages, prefix=prefix, handles={}, uses=uses, seed=seed, trace=trace, packer=packer
        )
        self._packed: dict[bool, tuple[int, Shared]] = {}

    def request(self, index: int, sent: Sent) -> Request:
        """One request, with whatever an actor lacks for it. The caller holds the group's lock until it is sent."""
        version = 0
        for resource in self._resources.values():
            version += resource.handle_version
        known = sent.handles_versions.get(self._key)
        program = self._pack(version, whole=True) if known is None else None
        handles = self._pack(version, whole=False) if known not in (None, version) else None
        sent.handles_versions[self._key] = version
        return self._key, program, handles, self.actors.publications.lacking(index, sent)

    def forget(self) -> None:
        """Frees a closed run's stages on the actors, if something else keeps them alive."""
        tell_all(self.actors.members, "forget", self._key)

    def stage_stats(self) -> dict[str, StageStats]:
        """The totals of each stage, over all actors."""
        by_stage = zip(self._steps, *list(self.totals.values()), strict=True)
        return {name: StageStats(*map(sum, zip(*totals, strict=True))) for name, *totals in by_stage}

    def _pack(self, version: int, *, whole: bool) -> Shared:
        """The whole program, or just its handles."""
        if whole not in self._packed or self._packed[whole][0] != version:
            handles = {name: resource.handle() for name, resource in self._resources.items()}
            self._packed[whole] = version, self._with_stages(handles) if whole else self.actors.executor.share(handles)
        return self._packed[whole][1]

    def _with_stages(self, handles: dict[str, object]) -> Shared:
        stand_ins = {id(self._resources[name]): handle for name, handle in handles.items()}
        try:
            stages = fresh_copy(self._program.stages, stand_ins)
            return self.actors.executor.share(dataclasses.replace(self._program, stages=stages, handles=handles))
        except Exception as error:
            raise WiringError(
                f"{', '.join(self._steps)}: these stages cannot be sent to {self.actors!r} ({error}); "
                "make such things in setup(), or move the stage after the gather"
            ) from error
