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
    """What a running stage knows about its run, and how the stage reports to the run.

    An operator finds its context at `self.context`, from `setup()` on. A stage can write metrics but cannot read them,
    so that no stage depends on what another happens to log. From an actor, metrics, counts and records travel beside
    the reply's items, and they arrive even if the stages on the actor yield nothing.

    Reports and stop conditions read the counters `env_steps`, `updates`, `trained_rows` and `episodes`, and the
    `Episode`s that are recorded under the topic `"episodes"`. The built-in stages supply all of these. A plan without
    those stages can supply them with `count` and `record`.

    Attributes:
        stage: The stage's name in the plan.
        shard: The index of the actor that the stage runs on, or None on the driver.
        actor: The object that the actor holds, or None on the driver.
        seed: A seed for this stage alone. It differs on each shard, and after each restart of the actor.
        resources: The resources that the stage declared, by name. On an actor these are handles.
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
        """Logs one value of a metric. Each report shows the mean of the values since the previous report.

        Args:
            name: The metric's name in the reports.
            value: A single number.
        """
        self._telemetry.append(("log", name, float(value)))

    def count(self, name: str, amount: int = 1) -> None:
        """Adds to a counter. Each report shows the total over the whole run.

        Args:
            name: The counter's name in the reports.
            amount: The whole number to add.
        """
        self._telemetry.append(("count", name, int(amount)))

    def record(self, topic: str, values: Iterable[Payload]) -> None:
        """Hands values to every stage on the driver that has subscribed to a topic.

        Args:
            topic: Any name. Finished episodes go under `"episodes"`.
            values: The records, which must be picklable if the stage runs on an actor.
        """
        self._telemetry.append(("record", topic, list(values)))

    def subscribe(self, topic: str) -> deque[Payload]:
        """Subscribes a stage on the driver to the records of a topic.

        Args:
            topic: The name that other stages pass to `record`.

        Returns:
            A queue that the run appends the records to. It keeps only the newest 100,000 unread records.

        Raises:
            WiringError: The stage runs on an actor.
        """
        if not isinstance(self._telemetry, Telemetry):
            raise WiringError(f"{self.stage}: only stages after the gather can subscribe to {topic!r}")
        return self._telemetry.subscribe(topic)

    def notify(self, resource: Resource, message: Payload) -> None:
        """Calls `resource.receive(message)` on the driver. From an actor, the message travels with the reply.

        Args:
            resource: A resource of the plan, or its handle.
            message: Any value, which must be picklable if the stage runs on an actor.
        """
        self._telemetry.append(("notify", resource.name, message))

    def published(self, key: str, default: Payload = None) -> Payload:
        """Returns the newest value that `actors.publish(key, value)` sent to this actor before the current request.

        Args:
            key: The key under which the value was published.
            default: What to return if nothing has been published under the key, and always on the driver.
        """
        return default if self._published is None else self._published.get(key, default)

    def weights(self, learner: HasWeights) -> Payload:
        """Returns a learner's `Weights`: on an actor those of the current request, and on the driver the latest.

        Args:
            learner: A learner that the stage holds in an attribute.

        Raises:
            WiringError: The stage runs on an actor to which no `BroadcastWeights` sends this learner's weights.
        """
        if self._published is None:
            return learner.weights()
        if learner.weights_key not in self._published:
            raise WiringError(
                f"{self.stage} needs the weights of {learner!r}, but nothing sends them to its workers; "
                f"add BroadcastWeights({learner!r}, workers) after the stage that trains it"
            )
        return self._published[learner.weights_key]
