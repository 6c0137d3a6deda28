"""Runs an operator by hand, one item at a time, as the driver or a worker would."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping

import cloudpickle

from flowrl.dataflow.actors.executor import ActorRef
from flowrl.dataflow.context import Context, Item, derive_seed
from flowrl.dataflow.plan.step import Stages, Step, walk
from flowrl.dataflow.resource import Resource
from flowrl.dataflow.runner.pipeline import NOTHING, Node, Pipeline
from flowrl.dataflow.telemetry import TelemetryBuffer, TelemetrySink
from flowrl.learning.single_trainer import LearnerLike
from flowrl.trees import State


class Bench:
    """Fresh copies of some stages, set up. The resources must be running."""

    def __init__(
        self,
        stages: Stages,
        telemetry: TelemetrySink,
        *,
        states: Mapping[str, State] | None = None,
        handles: Mapping[str, Resource] | None = None,
        uses: Mapping[str, list[str]] | None = None,
        published: Mapping[str, object] | None = None,
    ) -> None:
        def make_context(name: str, step: Step) -> Context:
            if handles is None or uses is None:
                resources, shard = {resource.name: resource for resource in step.uses()}, None
            else:
                resources, shard = {used: handles[used] for used in uses[name]}, 0
            seed = derive_seed(0, name)
            return Context(name, seed=seed, telemetry=telemetry, resources=resources, shard=shard, published=published)

        self._pipeline = pipeline = Pipeline(make_context, shared=(handles or {}).values())
        self._entry = pipeline.add_junction("the input")
        pipeline.add_operators(stages, "", [self._entry])
        for name, state in (states or {}).items():
            try:
                if state is not None:
                    self.nodes[name].operator.set_state(state)
            except Exception as error:
                raise pipeline.blame(error, f"{name}.set_state") from error
        pipeline.begin()

    @classmethod
    def on_worker(cls, stages: Stages) -> Bench:
        """The stages as a worker gets them: pickled, with handles for resources and the learners' weights."""
        resources = {used.name: used for _, step in walk(stages) for used in step.uses()}
        handles = {name: resource.handle() for name, resource in resources.items()}

        class Packer(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: object) -> str | None:
                if isinstance(value, ActorRef):
                    return "an actor"  # It is inline only for this check.
                return value.name if isinstance(value, Resource) and resources.get(value.name) is value else None

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, name: str) -> object:
                return handles[name]

        Packer(io.BytesIO()).dump(handles)
        packed = io.BytesIO()
        Packer(packed).dump(stages)
        learners: list[LearnerLike] = [
            r for r in resources.values() if hasattr(r, "weights_key") and hasattr(r, "weights")
        ]
        return cls(
            Unpacker(io.BytesIO(packed.getvalue())).load(),
            TelemetryBuffer(),
            handles=handles,
            uses={name: [used.name for used in step.uses()] for name, step in walk(stages)},
            published={learner.weights_key: learner.weights() for learner in learners},
        )

    @property
    def finished(self) -> bool:
        """Whether the stages want no more input."""
        return self._entry.cancelled

    def feed(self, item: Item) -> None:
        self._pipeline.push(self._entry, [item])

    def end(self) -> None:
        self._pipeline.push(self._entry, [], then_end=True)

    def __iter__(self) -> Bench:
        """Iterates over the outputs that are due."""
        return self

    def __next__(self) -> Item:
        if (item := self._pipeline.pump()) is NOTHING:
            raise StopIteration
        return item

    @property
    def nodes(self) -> dict[str, Node]:
        """The running stages, by name."""
        return {node.name: node for node in self._pipeline.nodes[1:]}
