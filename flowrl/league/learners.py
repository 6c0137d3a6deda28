"""A learner actor for each trainable policy of a store, with that policy's replay shard in the same process."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.actors.group import ActorGroup, ReplacedError
from flowrl.dataflow.actors.placement import Placement, PlacementError
from flowrl.dataflow.actors.stash import Filed
from flowrl.dataflow.context import Context
from flowrl.errors import ConfigError, check_count
from flowrl.league.learner_host import (
    MOMENTS_PREFIX,
    START_PREFIX,
    TARGET_KEY,
    HostHandle,
    LearnerHost,
    Progress,
    Start,
)
from flowrl.learning import devices
from flowrl.learning.handle import LearnerHandle
from flowrl.learning.store.policy_store import PolicyStore
from flowrl.learning.trainer import Trainer
from flowrl.limits import JAX_ACTOR_BYTES, check_processes
from flowrl.policies.backend import WORKER_ENV_VARS
from flowrl.policies.policy import Policy
from flowrl.policies.weights import Weights
from flowrl.replay.buffer import ReplayBuffer, ReplayHandle, Stored
from flowrl.runtime.executor import RayExecutor
from flowrl.runtime.health import RayLostError
from flowrl.runtime.locality import on_this_machine
from flowrl.visibility import internal

logger = logging.getLogger("flowrl")


class LearnerActors(ReplayBuffer, Trainer):
    """Trains each trainable policy of a store on an actor of its own, which also holds that policy's replay shard.

    `StoreToReplay` and `Replay` take it as their buffer, and `TrainOneStep`, placed before the gather, takes it as its
    learner. Workers thus send fragments straight to the actors, the policies learn side by side, and only weights and
    metrics reach the driver. `flowrl graph league` shows such a plan.

    Collecting waits for the slowest running learner. A lost actor comes back with an empty shard and the state that it
    last sent to the driver, while the others go on. Trainable policies cannot be added or removed during the run.

    Args:
        store: The policies. Add all the trainable ones before making this resource.
        capacity: The rows in each policy's shard. They are drawn uniformly.
        sequence_length: As for `ReplayBuffer`.
        warmup_rows: The rows that each policy's shard needs before that policy trains.
        save_every_updates: How often an actor sends its whole state to the driver, which it also does at each
            checkpoint. A lost actor loses the updates that it has made since.
        executor: Where the actors run: `"ray"`, `"inline"` or an executor.
        placement: What each actor reserves on a cluster, and where it goes. Without GPUs, it trains on one core.
        seed: The seed for drawing rows.
        name: The name of this resource in the plan.
        timeout_s: An actor that is silent for longer over one request counts as hung.
        max_restarts: How many lost or hung actors are replaced, in all, before the run fails.

    Raises:
        ConfigError: `store` is not a `PolicyStore` with a trainable policy, or a number is out of range.
    """

    trains_on_actors = True

    def __init__(
        self,
        store: PolicyStore,
        capacity: int,
        *,
        sequence_length: int | None = None,
        warmup_rows: int = 1,
        save_every_updates: int = 100,
        executor: str | Executor = "ray",
        placement: Placement | None = None,
        seed: int = 0,
        name: str = "learners",
        timeout_s: float | None = None,
        max_restarts: int = 100,
    ) -> None:
        if not isinstance(store, PolicyStore) or not store.roster.trainable:
            raise ConfigError("LearnerActors takes a PolicyStore that has a trainable policy")
        self.policy = self.store = store
        self.policies = store.roster.trainable
        count = len(self.policies)
        super().__init__(
            check_count("LearnerActors", "capacity", capacity) * count,
            sequence_length=sequence_length,
            warmup_rows=check_count("LearnerActors", "warmup_rows", warmup_rows, minimum=0) * count,
            num_shards=count,
            executor=executor,
            placement=placement,
            seed=seed,
            name=name,
            timeout_s=timeout_s,
            max_restarts=max_restarts,
        )
        self.save_every_updates = check_count(self.name, "save_every_updates", save_every_updates)
        if not self.placement.gpus:
            self.env_vars |= WORKER_ENV_VARS
        self.cpus = 1.0 if self.placement.cpus is None else self.placement.cpus

    @property
    def updates(self) -> int:  # type: ignore[override]  # The store counts them.
        return self.store.updates

    def weights_for(self, policy: str) -> Weights:
        return self.store.weights_for(policy)

    def loss_for(self, policy: str, context: Context) -> tuple[LearnerHandle, Weights] | None:
        return self.store.loss_for(policy, context)

    def named_policies(self) -> dict[str, Policy]:
        return {}  # The store holds their weights.

    def send_weights(self, workers: ActorGroup) -> None:
        self.store.send_weights(workers)

    def keep_target(self, *, every_updates: int, tau: float) -> None:
        """Gives each learner a target network, which moves with its own updates."""
        self.store.keep_target(every_updates=every_updates, tau=tau)
        self.publish(TARGET_KEY, {"every_updates": every_updates, "tau": tau})

    def count_target_moves(self, every_updates: int) -> int:
        return self.store.count_target_moves(every_updates)

    def check_batch_shape(self, length: int, columns: int) -> None:
        """Raises `ConfigError` if some kind's minibatches do not divide a batch of this shape."""
        self.store.check_batch_shape(length, columns)

    def check(self) -> None:
        if not self.executor.inline and on_this_machine(self.executor):
            check_processes(self.name, self.count, each_bytes=JAX_ACTOR_BYTES, setting="the trainable policies")
        super().check()

    def start(self) -> None:
        self._generations: collections.Counter[str] = collections.Counter()
        super().start()
        self._warn_of_idle_gpus()
        self._entries = self.store.hand_over(self)
        if set(self.store.roster.trainable) != set(self.policies):
            raise ConfigError(f"{self.name}: the store's trainable policies have changed; make this after adding them")
        for name in self.policies:
            self.restart_learner(name)

    def factory(self) -> Callable[[int, int], LearnerHost]:
        patterns = self.store.update_settings()
        has_gpus = self.placement.gpus > 0 and not self.executor.inline
        shard = self.shard_spec, self.shard_warmup_rows
        return functools.partial(LearnerHost, *shard, patterns, self.policies, self.save_every_updates, has_gpus)

    def handle(self) -> ReplayHandle:
        return HostHandle(**{**vars(super().handle()), "homes": self.homes()})

    def homes(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.policies)}

    def receive(self, message: Stored | Progress) -> None:
        if isinstance(message, Stored):
            super().receive(message)
        elif message.generation == self._generations[message.policy]:  # Else the policy has been reset since.
            saved = None if message.state is None else Filed(message.state)
            self.store.take_progress(message.policy, message.weights, saved)
            self._publish(message.policy, with_start=saved is not None)

    def _warn_of_idle_gpus(self) -> None:
        if not self.placement.gpus and not self.executor.inline and self._finds_gpus():
            logger.warning(
                "%s: they train on one CPU core each, though there are GPUs; to use those, set learner_gpus, "
                "or give LearnerActors a Placement(gpus=...), such as 0.25 for four learners on one GPU",
                self.name,
            )

    def _finds_gpus(self) -> bool:
        if devices.finds_accelerator():
            return True
        if not isinstance(self.executor, RayExecutor):
            return False
        from flowrl.runtime.placement.nodes import (
            live_nodes,  # It imports Ray, which must wait until the session is open.
        )

        return any(node.total.get("GPU") for node in live_nodes().values())

    @internal
    def restart_learner(self, name: str) -> None:
        if name not in self.policies:
            raise ConfigError(f"the checkpoint trains {name!r}, but {self.name} has only {', '.join(self.policies)}")
        self._generations[name] += 1
        self._publish(name, with_start=True)

    @internal
    def collect_states(self) -> None:
        # Where a learner cannot answer, its last saved state stands. The driver has that, so it must still be saved.
        unreachable, calls = contextlib.suppress(ReplacedError, RayLostError, PlacementError), []
        for member in self.members:
            with unreachable:
                if not member.ref.starting():
                    calls.append(self.call(member.index, "progress", True))
        for call in calls:
            with unreachable:
                self.receive(call.result())

    def _publish(self, name: str, *, with_start: bool) -> None:
        entry = self._entries[name]
        assert entry.policy is not None
        if with_start:
            state = None if entry.saved is None else self.executor.stash(entry.saved.get())
            listing = dataclasses.replace(entry.listing, weights_ref=None)  # The state has the weights.
            self.publish(START_PREFIX + name, Start(self._generations[name], listing, state))
        if entry.policy.moments:
            self.publish(MOMENTS_PREFIX + name, entry.policy.get_state())
