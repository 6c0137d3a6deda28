"""What a running stage can know and report."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from flowrl.dataflow.resource import Payload, Resource
from flowrl.dataflow.telemetry import Telemetry, TelemetrySink
from flowrl.errors import WiringError
from flowrl.visibility import internal

Item: TypeAlias = Any
"""What passes from stage to stage. Users decide its form."""

ActorObject: TypeAlias = Any
"""The object that an actor holds: a worker, a shard of a buffer, or an instance of a user's class."""


class HasWeights(Protocol):
    """A learner, as far as the dataflow needs to know one."""

    @property
    def weights_key(self) -> str: ...

    def weights(self) -> Payload: ...


def derive_seed(seed: int, *path: int | str) -> int:
    """A 32-bit seed for one use of a root seed. Different paths give unrelated streams."""
    key = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in path]
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0])


class Context:
    """A stage's view of the run, at `self.context` from `setup()` on.

    Attributes:
        stage: The stage's name in the plan.
        shard: The index of the actor that it runs on, or None on the driver.
        actor: That actor's own object, or None on the driver.
        seed: A seed of this stage's own, different on each shard and after each restart.
        resources: The resources that the stage declared, by name. On an actor they are handles.
    """

    @internal
    def __init__(
        self,
        stage: str,
        *,
        seed: int,
        telemetry: TelemetrySink,
        resources: Mapping[str, Payload],
        shard: int | None = None,
        actor: ActorObject = None,
        published: Mapping[str, Payload] | None = None,
    ) -> None:
        self.stage = stage
        self.shard = shard
        self.actor = actor
        self.seed = seed
        self.resources = resources
        self._telemetry = telemetry
        self._published = published

    def log(self, name: str, value: float) -> None:
        """Logs a metric. A report shows the mean of the values since the report before."""
        self._telemetry.append(("log", name, float(value)))

    def count(self, name: str, amount: int = 1) -> None:
        """Adds to a counter. Reports show the total."""
        self._telemetry.append(("count", name, int(amount)))

    def record(self, topic: str, values: Iterable[Payload]) -> None:
        """Hands values, such as finished episodes, to whoever subscribed to the topic."""
        self._telemetry.append(("record", topic, list(values)))

    def subscribe(self, topic: str) -> deque[Payload]:
        """Returns a queue that the run fills with the topic's records. Only on the driver."""
        if not isinstance(self._telemetry, Telemetry):
            raise WiringError(f"{self.stage}: only stages after the gather can subscribe to {topic!r}")
        return self._telemetry.subscribe(topic)

    def notify(self, resource: Resource, message: Payload) -> None:
        """Passes a message to `resource.receive` on the driver. From an actor it goes with the reply."""
        self._telemetry.append(("notify", resource.name, message))

    def published(self, key: str, default: Payload = None) -> Payload:
        """The newest value that was published to this actor under `key` before the current request."""
        return default if self._published is None else self._published.get(key, default)

    def weights(self, learner: HasWeights) -> Payload:
        """The learner's weights: on an actor those of the current request, on the driver the latest."""
        if self._published is None:
            return learner.weights()
        if learner.weights_key not in self._published:
            raise WiringError(
                f"{self.stage} needs the weights of {learner!r}, but nothing sends them to its workers; "
                f"add BroadcastWeights({learner!r}, workers) after the stage that trains it"
            )
        return self._published[learner.weights_key]
