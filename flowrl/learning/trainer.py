"""What a plan needs of whatever learns. It loads no JAX."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from flowrl.batch import Batch
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.context import Context
from flowrl.dataflow.plan.step import Packer
from flowrl.dataflow.resource import Resource
from flowrl.errors import ConfigError
from flowrl.learning.gradients import Gradients
from flowrl.learning.saved_policies import SavedPolicies
from flowrl.policies.weights import Weights, weights_key
from flowrl.trees import Tree
from flowrl.visibility import internal, internal_attributes


class PolicyLearner(Protocol):
    """What updates one policy. `Learner` describes the members."""

    @property
    def policy(self) -> Resource: ...

    @property
    def updates(self) -> int: ...

    def train(self, batch: Batch) -> tuple[dict[str, float], dict[str, Tree]]: ...

    def apply(self, gradients: Gradients) -> dict[str, float]: ...


class PolicyLoss(Protocol):
    """What computes one policy's loss at given weights. `Learner` describes the members."""

    def outputs(self, weights: Weights, batch: Batch) -> dict[str, Tree]: ...

    def gradients(self, weights: Weights, batch: Batch, seed: int = 0) -> Gradients: ...


class UpdateSettings(Protocol):
    """How a learner divides a batch into updates."""

    epochs: int
    minibatches: int


@internal_attributes("trains_on_actors")
class Trainer:
    """What the training, gradient, target, broadcast and evaluation stages need of whatever learns, by policy name.

    `Learner`, `PolicyStore`, `LearnerActors` and `FakeLearner` are trainers. To write your own, derive from both
    `Resource` and `Trainer`, set the two attributes, and define `learner_for` and `weights_for`. The other methods
    have defaults that suit one policy. Checkpoints keep what the resource's `get_state` returns. To override
    these methods in a subclass of a built-in trainer, name `Trainer` among its bases, as in `Mine(Learner, Trainer)`.

    >>> import contextlib
    >>> from flowrl import TrainOneStep
    >>> from flowrl.testing import FakeLearner, fake_batches
    >>> class CountRows(Resource, Trainer):
    ...     def __init__(self, policy):
    ...         super().__init__("learner")
    ...         self.policy, self.updates, self.rows = policy, 0, 0
    ...
    ...     def learner_for(self, policy, context):
    ...         return contextlib.nullcontext(self)
    ...
    ...     def train(self, batch):
    ...         self.updates, self.rows = self.updates + 1, self.rows + batch.valid_rows
    ...         return {"rows": self.rows}, {}
    ...
    ...     def weights_for(self, policy):
    ...         return Weights(self.updates, {"w": self.rows}, {})
    >>> [result.metrics for result in TrainOneStep(CountRows(FakeLearner().policy))(fake_batches(2))]
    [{'rows': 8}, {'rows': 14}]

    Attributes:
        policy: What its workers act with: a `Policy`, or a `PolicyStore`.
        updates: How many updates it has made, of all its policies together.
    """

    policy: Resource
    updates: int

    trains_on_actors: bool = False
    """Whether `TrainOneStep` runs on its actors, before the gather. Other stages then take its `policy`."""

    def learner_for(self, policy: str, context: Context) -> AbstractContextManager[PolicyLearner | None]:
        """Returns a context manager that gives the policy's learner, or None if the policy is frozen or gone.

        A stage holds it for one item. The learner has `policy`, `updates` and `train(batch)` as a `Learner` has
        them, and for `ApplyGradients` also `apply(gradients)`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define learner_for(policy, context)")

    def weights_for(self, policy: str) -> Weights:
        """A snapshot of a policy's current weights, which later updates leave as it is."""
        raise NotImplementedError(f"{type(self).__name__} must define weights_for(policy)")

    def loss_for(self, policy: str, context: Context) -> tuple[PolicyLoss, Weights] | None:
        """What computes a policy's loss, and the weights to compute it at. None if the policy is frozen or gone.

        The first has a `Learner`'s `gradients` for `ComputeGradients`, and its `outputs` for `InitialPriorities`.
        Before a gather, those stages ask the resource's `handle()` instead.

        Raises:
            ConfigError: Unless a subclass defines it.
        """
        raise ConfigError(f"{self!r} computes no loss outside its updates; give {type(self).__name__} a loss_for()")

    def named_policies(self) -> Mapping[str, Resource]:
        """The `Policy` behind each name whose weights it holds. Checkpoints export those that workers act with."""
        return {self.policy.name: self.policy}

    def send_weights(self, workers: ActorGroup) -> None:
        """Lets the workers' next requests carry the current weights."""
        for name in self.named_policies():
            workers.publish(weights_key(name), self.weights_for(name))

    def keep_target(self, *, every_updates: int, tau: float) -> None:
        """From now on, moves each policy's target network `tau` of the way after every `every_updates` of its updates.

        Raises:
            ConfigError: Unless a subclass defines it.
        """
        raise ConfigError(f"{self!r} keeps no target network; give {type(self).__name__} a keep_target()")

    def check_batch_shape(self, length: int, columns: int) -> None:
        """Raises `ConfigError` if it cannot train on batches of this shape. A plan asks before anything starts."""

    @internal
    def packer(self) -> Packer | None:
        """If it trains on other actors, what turns a batch into a reference before it would pass the driver."""
        return None

    @internal
    def why_no_gradients(self) -> str | None:
        """Why `ApplyGradients` cannot use it, if that is known before a run."""
        return None

    @internal
    def count_target_moves(self, every_updates: int) -> int:
        """How often its target networks have moved, in all."""
        return self.updates // every_updates

    @internal
    def update_settings(self) -> Sequence[UpdateSettings]:
        """One for each way in which it trains, for the checks of a plan."""
        return ()

    @internal
    def check_init_from(self, saved: SavedPolicies) -> bool:
        """Whether it takes any of another run's policies. Raises `ConfigError` if one of them does not fit."""
        return False

    @internal
    def init_from_saved(self, saved: SavedPolicies) -> None:
        """Takes only the weights and normalizers of the policies that `check_init_from` found."""

    @internal
    def users_data(self) -> Mapping[str, object]:
        """The parts of its state that users fill, by name. A run checks at its start that they can be stored."""
        return {}
