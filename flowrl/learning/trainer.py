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
    """The interface through which stages train policies and read their weights.

    `Learner`, `LearnerGroup`, `PolicyStore`, `LearnerActors` and `FakeLearner` are trainers. To write your own, derive
    from both `Resource` and `Trainer`, set the attributes `policy` and `updates`, and define the methods that your
    plan's stages need:

    | Method | Needed by | Default |
    |---|---|---|
    | `learner_for` | `TrainOneStep`, `ApplyGradients` | You must define it |
    | `weights_for` | `BroadcastWeights`, `Evaluate`, export | You must define it |
    | `loss_for` | `ComputeGradients`, `InitialPriorities` | Raises `ConfigError` |
    | `keep_target` | `UpdateTargetNetwork` | Raises `ConfigError` |
    | `named_policies` | Export | The trainer's one `policy` |
    | `send_weights` | `BroadcastWeights`, `Evaluate` | Publishes the weights of each named policy |
    | `check_batch_shape` | The check of a plan | Accepts any shape |

    A checkpoint keeps what the resource's `get_state` returns, and a resume restores that state. `init_from` does not
    serve a trainer of your own. To override these methods in a subclass of a built-in trainer, name `Trainer` among the
    bases, as in `class Mine(Learner, Trainer)`.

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
        policy: The `Policy` or the `PolicyStore` that the workers act with.
        updates: The number of updates so far, of all the trainer's policies together.
    """

    policy: Resource
    updates: int

    trains_on_actors: bool = False
    """Whether `TrainOneStep` runs on its actors, before the gather. Other stages then take its `policy`."""

    def learner_for(self, policy: str, context: Context) -> AbstractContextManager[PolicyLearner | None]:
        """Gives a stage the object that updates one policy, for the duration of one item.

        Args:
            policy: The name of the policy that the item belongs to.
            context: The stage's context.

        Returns:
            A context manager that gives the policy's learner, or None if the policy is frozen or has been removed. The
            learner needs `policy`, `updates` and `train(batch)` as a `Learner` has them. For `ApplyGradients` it also
            needs `apply(gradients)`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define learner_for(policy, context)")

    def weights_for(self, policy: str) -> Weights:
        """Returns a snapshot of the current weights of the policy named `policy`. Later updates must not change it."""
        raise NotImplementedError(f"{type(self).__name__} must define weights_for(policy)")

    def loss_for(self, policy: str, context: Context) -> tuple[PolicyLoss, Weights] | None:
        """Gives a stage what it needs to compute one policy's loss outside an update.

        A stage that runs before a gather calls this method on the resource's `handle()` instead.

        Args:
            policy: The name of the policy that the item belongs to.
            context: The stage's context.

        Returns:
            An object that computes the loss, and the weights to compute it at; or None if the policy is frozen or has
            been removed. The object needs a `Learner`'s method `gradients` for `ComputeGradients`, and `outputs` for
            `InitialPriorities`.

        Raises:
            ConfigError: The subclass does not define this method.
        """
        raise ConfigError(f"{self!r} computes no loss outside its updates; give {type(self).__name__} a loss_for()")

    def named_policies(self) -> Mapping[str, Resource]:
        """Returns the trainer's policies by name. Checkpoints export the policies that workers act with."""
        return {self.policy.name: self.policy}

    def send_weights(self, workers: ActorGroup) -> None:
        """Publishes the current weights to `workers`, so that each worker gets them with its next request."""
        for name in self.named_policies():
            workers.publish(weights_key(name), self.weights_for(name))

    def keep_target(self, *, every_updates: int, tau: float) -> None:
        """Makes the trainer keep a target network for each policy from now on.

        Args:
            every_updates: The target moves once in this many of the policy's updates.
            tau: The share of the way toward the current weights that the target moves. 1 copies the weights.

        Raises:
            ConfigError: The subclass does not define this method.
        """
        raise ConfigError(f"{self!r} keeps no target network; give {type(self).__name__} a keep_target()")

    def check_batch_shape(self, length: int, columns: int) -> None:
        """Checks that the trainer can train on batches of one shape. A plan calls this before anything starts.

        Args:
            length: T, the number of steps in each column.
            columns: B, the number of columns.

        Raises:
            ConfigError: The trainer cannot train on such batches.
        """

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
