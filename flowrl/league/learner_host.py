"""The actor's side of `LearnerActors`: one policy's replay shard and learner, and what it and the driver exchange."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from flowrl.dataflow.actors.executor import Shared
from flowrl.dataflow.context import Context
from flowrl.learning import devices
from flowrl.learning.learner import Learner
from flowrl.learning.store.kinds import Kinds
from flowrl.learning.trainer import Trainer
from flowrl.policies.roster import Listing
from flowrl.policies.weights import Weights
from flowrl.replay.buffer import ReplayHandle
from flowrl.replay.by_policy import PolicyShards
from flowrl.replay.shard import ShardSpec
from flowrl.trees import State

logger = logging.getLogger("flowrl")

TARGET_KEY, START_PREFIX, MOMENTS_PREFIX = "target", "start/", "moments/"


@dataclasses.dataclass(frozen=True, eq=False)
class Start(Shared):
    """Where a policy's learner starts from. A running one heeds it only if the generation is new to it."""

    generation: int
    listing: Listing
    state: Shared | None

    def get(self) -> Self:
        return self  # It travels as it is, so that Ray can follow the reference in its state.

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


class Progress(NamedTuple):
    """A learner's newest weights, and now and then its whole state."""

    policy: str
    generation: int
    weights: Weights
    state: State


class HostHandle(ReplayHandle, Trainer):
    """`LearnerActors` as stages on actors see them."""

    @contextlib.contextmanager
    def learner_for(self, policy: str, context: Context) -> Iterator[Learner]:
        host: LearnerHost = context.actor
        yield host.learner()
        context.notify(self, host.progress(False))  # type: ignore[arg-type]


class LearnerHost(PolicyShards):
    """One policy's shard and learner."""

    def __init__(
        self,
        spec: ShardSpec,
        warmup_rows: float,
        patterns: Sequence[Learner],
        policies: Sequence[str],
        save_every_updates: int,
        has_gpus: bool,
        index: int,
        restart: int,
    ) -> None:
        if has_gpus and index == restart == 0 and not devices.finds_accelerator():
            logger.warning(
                "the learners have reserved GPUs, but JAX finds none, so they train on the CPU; install JAX's GPU build"
            )
        super().__init__(spec, warmup_rows, index, restart)
        self._name, self._save_every_updates = policies[index], save_every_updates
        self._kinds = Kinds()
        for pattern in patterns:
            self._kinds.add(pattern)
        self._kinds.start()
        self._learner: Learner | None = None
        self._generation = self._saved_updates = 0
        self._moments: State = {}

    def receive(self, key: str, value: State) -> None:
        if key == TARGET_KEY:
            self._kinds.keep_target(**value)
            if self._learner is not None:
                self._learner.keep_target(**value)
        elif key == MOMENTS_PREFIX + self._name:
            self._moments = value
        elif key == START_PREFIX + self._name:
            self._start: Start = value

    def learner(self) -> Learner:
        start = self._start
        if self._learner is None or start.generation != self._generation:
            policy = self._kinds.new_policy(start.listing.kind or "", self._name)
            self._learner = self._kinds.new_learner(start.listing, policy, start.state)
            self._generation, self._saved_updates = start.generation, self._learner.updates
        self._learner.policy.set_state(self._moments)
        return self._learner

    def progress(self, with_state: bool) -> Progress:
        learner = self.learner()
        if with_state := with_state or learner.updates - self._saved_updates >= self._save_every_updates:
            self._saved_updates = learner.updates
        return Progress(self._name, self._generation, learner.weights(), learner.get_state() if with_state else None)
