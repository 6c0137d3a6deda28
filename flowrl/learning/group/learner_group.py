"""The learner whose updates are shared among actors, and which outlives any of them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterator
from typing import NoReturn

import jax
import numpy as np

from flowrl.batch import Batch
from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.actors.group import ActorGroup, ReplacedError
from flowrl.dataflow.actors.placement import Placement
from flowrl.dataflow.context import Context
from flowrl.dataflow.plan.step import Packer
from flowrl.dataflow.resource import Payload
from flowrl.errors import ActorLostError, ConfigError, FlowrlError, check_count
from flowrl.learning.devices import Devices
from flowrl.learning.gradients import Gradients
from flowrl.learning.group.member import Trained
from flowrl.learning.group.members import Members
from flowrl.learning.group.rows import by_reference, for_members
from flowrl.learning.learner import Learner
from flowrl.learning.local_devices import Jit, local_devices
from flowrl.learning.saved_policies import SavedPolicies
from flowrl.learning.trainer import PolicyLearner
from flowrl.learning.updates.update import TrainState
from flowrl.limits import MAX_LEARNERS
from flowrl.policies import backend
from flowrl.policies.weights import Weights
from flowrl.runtime.executor import as_executor
from flowrl.runtime.locality import cluster_has_gpus
from flowrl.trees import State, Tree
from flowrl.visibility import internal, internal_attributes

logger = logging.getLogger("flowrl")

STATE_TIMEOUT_S = 10.0
"""How long a checkpoint waits for the members' state. A run's last save allows a resource a little more."""


@internal_attributes("members")
class LearnerGroup(Learner):
    """A `Learner` whose updates run on several actors, called members, which may be on different machines.

    The members form one `jax.distributed` group. Each member keeps a copy of the weights and the optimizer, and
    computes the gradients of its share of each minibatch. Batch sizes count for the whole group. The group therefore
    makes the same updates as the learner alone, up to rounding, and their checkpoints are interchangeable.

    Use the group in the plan wherever you would use the learner. It works with every stage but `ApplyGradients`, which
    leaves the members no work to share, and `TransferToDevice`, which copies batches to the driver's devices. To debug
    a loss, start the plan with `flowrl.start(plan, executor="inline")`. The group then has no members, and trains in
    the driver.

    **How rows reach the members.** Workers and replay shards leave each batch in their node's object store, and the
    members fetch the rows from there. The driver gets only references, counts, episodes, metrics and the new weights,
    and under prioritized replay each row's id and TD error. There are exceptions:

    - Rows pass through the driver if a stage that may read them stands between the gather and `TrainOneStep`.
      `ConcatBatches`, `SelectPolicies`, `Take`, `Prefetch` and `Concurrently` are known not to read rows.
    - Rows go from the driver to the members if the workers or the buffer are in the driver.
    - The driver fetches the rows if a later stage reads a field of `result.batch`. That needs the run, and the worker
      or shard that made the rows, to be alive.

    A member fetches only the observations of its own columns if a fragment or sample has at least 100 KB of
    observations for each member, and the members divide its columns evenly. Otherwise every member fetches the whole
    batch. So does every member if the network has running statistics or random numbers, such as BatchNorm or dropout,
    because those are computed over the whole minibatch.

    **What a batch costs.** Take N members, each with a link of B bytes a second, and weights of W bytes. A batch has R
    bytes of rows, and makes k updates that each take u seconds on one learner. These times add up. They are estimates,
    since no group has run with a real network between its members.

    | Step | Takes about |
    |---|---|
    | Fetching the rows, with one minibatch in an epoch | `R / (N B)` |
    | Fetching the rows, with several minibatches, which the members shuffle among themselves | `R / B` |
    | Computing, if each member's share keeps its devices busy | `k u / N` |
    | Summing the gradients | `2 k W (N - 1) / (N B)` |
    | Sending the weights to the driver | `W / B` |

    More members stop helping at about `N = 1 + u B / (2 W)`, and a larger batch raises that number. The GPUs of one
    member share its link, so prefer one member for each machine.

    **When a member is lost,** all members are replaced, which counts as one restart. The new members start from the
    newest state that the driver holds, and train on the same batch again. The updates since that state are reported as
    `lost_updates`, and the count of updates does not go back. A member counts as lost:

    - at once if its process ends
    - after 10 s if it raises an error that the other members do not raise
    - after 20 s if its node answers nothing
    - after about 30 s if it is frozen or cannot reach the other members
    - after `timeout_s` if it runs but never answers

    An error in the loss or the network ends the run, and so does a gradient that is not finite. If the members do not
    answer a checkpoint within 10 s, the checkpoint gets the driver's newest state. If a worker or shard is lost before
    the members have fetched its rows, that batch is dropped and counted in `rows_dropped`.

    Args:
        learner: The `Learner` that each member copies. Its `num_devices` counts the devices of one member, and all
            members must have the same number. The group takes over its name.
        num_learners: The number of members.
        executor: `"ray"`, or an executor.
        placement: What each member reserves on a cluster, and where it goes. By default one core, on any node. Members
            train on the CPU unless the placement has GPUs.
        save_every_updates: The members hand their whole state to the driver after each batch that ends at least this
            many updates after the last handover. Every checkpoint fetches the state too.
        timeout_s: A member that takes longer over one batch, compilation included, counts as hung. By default there is
            no limit.
        max_restarts: How often the members are replaced before the run fails.

    Raises:
        ConfigError: `learner` is not a plain `Learner`. A subclass is refused, because the members would not run its
            methods.
    """

    stored_kind = "Learner"

    def __init__(
        self,
        learner: Learner,
        *,
        num_learners: int,
        executor: str | Executor = "ray",
        placement: Placement | None = None,
        save_every_updates: int = 100,
        timeout_s: float | None = None,
        max_restarts: int = 100,
    ) -> None:
        if type(learner) is not Learner:
            why = ", whose own methods its members would not run" if isinstance(learner, Learner) else ""
            raise ConfigError(f"LearnerGroup takes one policy's plain Learner, not a {type(learner).__name__}{why}")
        super().__init__(**_arguments(learner))
        self.members = Members(
            f"{self.name}s",
            count=check_count("LearnerGroup", "num_learners", num_learners, maximum=MAX_LEARNERS),
            executor=as_executor(executor),
            placement=placement,
            timeout_s=timeout_s,
            max_restarts=max_restarts,
        )
        self.save_every_updates = check_count("LearnerGroup", "save_every_updates", save_every_updates)
        backend.leave_gpu_memory_to_actors()  # The driver uses JAX on the CPU only.
        self._saved_updates = 0  # The count of updates in the driver's copy of the state.
        self._lost_updates = 0
        self._members_are_current = False

    @property
    @internal
    def state(self) -> TrainState:
        self._fetch_state()
        return super().state

    def train(self, batch: Batch) -> tuple[dict[str, float], dict[str, Tree]]:
        """Runs all of a batch's updates on the members. See `Learner.train`.

        Raises:
            ActorLostError: The members were lost with no restart left, or the batch's rows were.
        """
        if self._is_inline:
            return super().train(batch)
        trained = self._train_on_members(batch)
        if (weights := trained.weights) is not None:
            self.updates, self._scales = weights.version, self.policy.scales()
            if trained.state is not None:
                self._keep(trained.state)
            self._weights = Weights(weights.version, weights.params, self._scales, weights.variables)
        if trained.error is not None:
            raise trained.error
        return trained.metrics, trained.outputs

    def apply(self, gradients: Gradients) -> NoReturn:
        """Raises `ConfigError`, since a group trains on batches only."""
        raise ConfigError(self.why_no_gradients())

    @contextlib.contextmanager
    def learner_for(self, policy: str, context: Context) -> Iterator[PolicyLearner]:
        try:
            yield self
        finally:
            if self._lost_updates:
                context.count("lost_updates", self._lost_updates)
                self._lost_updates = 0

    def keep_target(self, *, every_updates: int, tau: float) -> None:
        self._fetch_state()
        super().keep_target(every_updates=every_updates, tau=tau)
        self._members_are_current = False

    @internal
    def packer(self) -> Packer | None:
        return None if self._is_inline else functools.partial(by_reference, self.members.count)

    @internal
    def why_no_gradients(self) -> str:
        return (
            "a group of learners shares the work of computing gradients, and here that is done elsewhere; "
            "use one learner (num_learners=1)"
        )

    @internal
    def own_actors(self) -> ActorGroup:
        return self.members

    def start(self) -> None:
        vars(self).pop("_devices", None)  # An earlier run may have had another executor.
        super().start()
        self._saved_updates, self._lost_updates, self._members_are_current = 0, 0, False
        if not self._is_inline and not self.members.placement.gpus and cluster_has_gpus():
            logger.warning(
                "%s: they train on CPUs, though there are GPUs; to use those, set gpus_per_learner, "
                "or give the LearnerGroup a Placement(gpus=...)",
                self.members.name,
            )

    def wait_until_ready(self) -> None:
        with jax.default_device(self._devices.members[0]):
            super().wait_until_ready()
        while not (self._is_inline or self.members.joined):
            with contextlib.suppress(ReplacedError):
                self._join()

    def close(self) -> None:
        self._fetch_state(warns=False)  # The state outlives the run.

    def get_state(self) -> State:
        self._fetch_state()
        return super().get_state()

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._saved_updates, self._members_are_current = self.updates, False

    def check_init_from(self, saved: SavedPolicies) -> bool:
        return Learner(**_arguments(self)).check_init_from(saved)  # Its state has the same form.

    @property
    def _is_inline(self) -> bool:
        return self.members.executor.inline

    @functools.cached_property
    def _devices(self) -> Devices:
        if self._is_inline:
            return local_devices(self.num_devices, whole_batches=self.policy.model.stateful)
        return Jit([backend.cpu_device()])

    def _train_on_members(self, batch: Batch) -> Trained:
        members = self.members
        rows, fetch_timeout_s = for_members(batch, members.count), members.timeout_s and members.timeout_s / 2
        while True:
            try:
                if not members.joined:
                    self._go_back_to_saved()
                    self._join()
                if not self._members_are_current:
                    state = members.executor.share(super().get_state())
                    members.ask("restore", state, self._compiled.target_rule, together=False)
                    self._members_are_current = True
                save_at = self._saved_updates + self.save_every_updates
                trained: Trained = members.ask("train", rows, self._scales, save_at, fetch_timeout_s)[0]
            except ReplacedError:
                continue
            members.note_progress()
            return trained

    def _join(self) -> None:
        self._members_are_current = False
        members = self.members
        on_accelerators = members.join({**_arguments(self), "policy": self.policy.handle()}, self.num_devices)
        if members.placement.gpus and not on_accelerators and not members.restarts:
            logger.warning("%s: JAX finds no GPU there, so they train on CPUs; install JAX's GPU build", members.name)

    def _keep(self, state: State) -> None:
        """Makes this state of the members the driver's copy."""
        super().set_state({**state, "scales": self._scales})
        self._saved_updates = self.updates

    def _fetch_state(self, *, warns: bool = True) -> None:
        """Brings the driver's copy up to date. If the members do not answer, they go back to that copy instead."""
        if self._is_inline or self._saved_updates == self.updates:
            return
        try:
            if not self.members.joined:
                raise ActorLostError("they have been lost")
            self._keep(self.members.ask_first("get_state", STATE_TIMEOUT_S))
        except (FlowrlError, TimeoutError) as error:
            if warns:
                reason = str(error) or f"no reply for {STATE_TIMEOUT_S:g} s"
                logger.warning("%s did not hand over their state (%s)", self.members.name, reason)
            self._go_back_to_saved(warns=warns)

    def _go_back_to_saved(self, *, warns: bool = True) -> None:
        """Gives up the updates that only the members had. Their count stays, so that no version comes twice."""
        if lost := self.updates - self._saved_updates:
            if warns:
                logger.warning("%s loses its last %d updates, and goes on from before them", self.name, lost)
            self._lost_updates += lost
            self.set_state({**super().get_state(), "updates": np.int32(self.updates)})


def _arguments(learner: Learner) -> dict[str, Payload]:
    """What makes another `Learner` like this one. It keeps each argument under its name, and a loss among its steps."""
    names = inspect.signature(Learner).parameters.keys() - {"loss", "optimizer"}
    return {name: vars(learner)[name] for name in names}
