"""The resource that holds a policy's weights, and is their only writer."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from flowrl.batch import DEFAULT_POLICY, Batch
from flowrl.dataflow.context import derive_seed
from flowrl.dataflow.resource import Resource
from flowrl.errors import ConfigError, NonFiniteError, check_count
from flowrl.learning import fitting
from flowrl.learning.compiled import CompiledUpdate
from flowrl.learning.devices import Devices
from flowrl.learning.gradients import Gradients
from flowrl.learning.handle import LearnerHandle
from flowrl.learning.local_devices import local_devices
from flowrl.learning.saved_policies import SavedPolicies, naming_misfit
from flowrl.learning.single_trainer import SingleTrainer
from flowrl.learning.transitions import outputs_for
from flowrl.learning.updates.idle_layers import NOTICES, say_idle_layers
from flowrl.learning.updates.minibatches import Layout, checked_layout
from flowrl.learning.updates.objective import LearningStep, Objective
from flowrl.learning.updates.precision import require_wide_layers
from flowrl.learning.updates.update import Report, TargetRule, TrainState
from flowrl.limits import MAX_UPDATES
from flowrl.losses.context import Loss, Prepare
from flowrl.policies.encoding.actions import warn_of_bounds
from flowrl.policies.moments import to_start_from
from flowrl.policies.network import Module
from flowrl.policies.policy import Policy
from flowrl.policies.weights import Weights
from flowrl.trees import State, Tree
from flowrl.visibility import internal, internal_attributes

logger = logging.getLogger("flowrl")


@internal_attributes("epochs", "minibatches")
class Learner(Resource, SingleTrainer):
    """Holds a policy's weights and trains them, on the GPUs that it finds, or else on the CPU.

    An update is one step of each optimizer, on one minibatch. All the updates for one batch run in one compiled call.

    To train parts of one network with several losses, give `steps`. With several steps, each metric begins with its
    step's name. To train a second network, make a second `Learner` with a `Policy` of another name. That learner's
    metrics then begin with the policy's name, and the run's `updates` counts the updates of both learners.

    Args:
        policy: The `Policy` whose network is trained.
        loss: A `Loss`, which is a function `loss(model, batch, context) -> (per_row, metrics, outputs)`.
        optimizer: An Optax optimizer.
        steps: In place of `loss` and `optimizer`, several `LearningStep`s by name. Each update runs them in order.
        prepare: A function that adds fields to each batch before the epochs begin, as `GAE()` does.
        epochs: The number of passes over each batch.
        minibatches: The number of updates in each pass.
        shuffle: `"columns"` makes minibatches of whole columns, so that the loss sees each env's steps in order.
            `"rows"` makes them of single steps. A recurrent network always gets whole columns.
        schedules: Functions of the update count, by name. The loss finds their values in `context.schedules`.
        num_devices: The number of devices that share each minibatch. By default, all devices.
        bfloat16: Whether convolutions, and linear layers with at least 128 inputs and outputs, compute in bfloat16. The
            weights, the optimizer, the loss and the workers stay in float32.
        seed: The seed for the first weights, the shuffles and the loss's random key.
        name: The name of this resource in the plan. By default `learner`, or `NAME_learner` for a policy with a name of
            its own.

    Attributes:
        policy: The `Policy` whose network is trained.
        updates: The number of updates so far. An update on a minibatch without any valid row does not count.

    Raises:
        ConfigError: `policy` is not a `Policy`, both or neither of `loss` and `steps` are given, `loss` comes without
            `optimizer`, or another argument is invalid.
    """

    policy: Policy
    holds_weights = True

    def __init__(
        self,
        policy: Policy,
        loss: Loss | None = None,
        optimizer: optax.GradientTransformation | None = None,
        *,
        steps: Mapping[str, LearningStep] | None = None,
        prepare: Prepare | None = None,
        epochs: int = 1,
        minibatches: int = 1,
        shuffle: Literal["columns", "rows"] = "columns",
        schedules: Mapping[str, optax.Schedule] | None = None,
        num_devices: int | None = None,
        bfloat16: bool = False,
        seed: int = 0,
        name: str | None = None,
    ) -> None:
        if not isinstance(policy, Policy):
            raise ConfigError(f"Learner(policy, loss, optimizer) takes a Policy, not {type(policy).__name__}")
        super().__init__(name or ("learner" if policy.name == DEFAULT_POLICY else f"{policy.name}_learner"))
        if bool(steps) == (loss is not None) or (loss is None) != (optimizer is None):
            raise ConfigError(f"{self.name}: give it either a loss and an optimizer, or steps")
        if shuffle not in ("columns", "rows"):
            raise ConfigError(f"{self.name}: shuffle must be 'columns' or 'rows', not {shuffle!r}")
        self.policy = policy
        self.steps = dict(steps or {}) if loss is None else {"main": LearningStep(loss, optimizer)}
        self.prepare = prepare
        self.epochs = check_count(self.name, "epochs", epochs, maximum=MAX_UPDATES)
        self.minibatches = check_count(self.name, "minibatches", minibatches, maximum=MAX_UPDATES)
        self.shuffle = shuffle
        self.schedules = dict(schedules or {})
        self.num_devices = None if num_devices is None else check_count(self.name, "num_devices", num_devices)
        self.bfloat16 = bfloat16
        self.seed: int = check_count(self.name, "seed", seed, minimum=0)
        self.updates = 0
        self._state: TrainState | None = None
        self._weights: Weights | None = None

    @property
    @internal
    def state(self) -> TrainState:
        """The parameters, target, optimizer states, adaptive coefficients and key.

        It outlives the run. On a GPU its arrays are overwritten by the next update.
        """
        state = self._current  # JAX will not combine the arrays of the one-thread CPU with any others, so copy those.
        return state if state.key.devices() <= set(jax.local_devices()) else jax.device_put(jax.device_get(state))

    @property
    def _current(self) -> TrainState:
        if self._state is None:
            raise ConfigError(f"{self.name} has not been started; run its plan, or use it in a with block")
        return self._state

    def train(self, batch: Batch) -> tuple[dict[str, float], dict[str, Tree]]:
        """Runs all the updates for one batch.

        Args:
            batch: A fragment, joined fragments, or a sample from replay, with fields of the shape [T, B, ...].

        Returns:
            The mean of each metric over the updates, and the loss's outputs, with their rows in the batch's order. A
            `LearningStep` that did not run, because it was not due or no row was valid, has no metrics.

        Raises:
            ConfigError: The learner has not been started, or its minibatches do not divide the batch.
            NonFiniteError: A loss, gradient or parameter was not finite. On a CPU, the learner's state is then as it
                was before the call. On a GPU the state is updated in place, so it keeps the batch's finite updates.
        """
        given = self._objective.for_loss(batch)
        # Transitions from replay have no filler. Fragments may or may not, and would be compiled twice.
        dense = batch.length == 1 and not batch.origins and batch.valid_rows == batch.rows
        dense &= self.prepare is None  # It may mask rows.
        layout = self._layout(given.length, given.columns // given.blocks, given.blocks, dense)
        order = layout.shuffle(self.seed, self.updates)
        state, report = self._compiled.train(self._current, self._scales, given, order, layout)
        if self._devices.in_place:
            self._state, self._weights = state, None
        return self._accept(state, report), outputs_for(batch, given, report.outputs)

    def apply(self, gradients: Gradients) -> dict[str, float]:
        """Makes one update from gradients that were computed elsewhere.

        Args:
            gradients: What `gradients()` returned, for example on a worker.

        Returns:
            The metrics that came with the gradients, by name.

        Raises:
            NonFiniteError: A metric, gradient or new parameter was not finite.
        """
        values, metrics, statistics = gradients.values, gradients.metrics, gradients.statistics or {}
        return self._accept(*self._compiled.apply(self._current, values, metrics, gradients.rows > 0, statistics))

    def weights(self) -> Weights:
        """Returns an immutable snapshot of the current weights, with the normalizers that training will use next."""
        if self._weights is None:
            params, variables = map(self._devices.to_host, (self._current.params, self._current.variables))
            self._weights = Weights(self.updates, params, self._scales, variables)
        return self._weights

    def module(self) -> Module:
        """Returns the Flax module with the current weights, set up for greedy acting. It takes normalized inputs."""
        return self.policy.model.module(jax.tree.map(jnp.asarray, dict(self.weights().params)))

    def compile(self, function: Callable[[Module, Batch], Tree]) -> Callable[[Weights, Batch], Tree]:
        """Compiles a function of the network and a batch, for the CPU. This method also works in a stage on a worker.

        Args:
            function: A JAX function `function(model, batch)`. It gets the batch in the form in which a loss would.

        Returns:
            A function of `(weights, batch)` that returns the results as NumPy arrays. In a stage,
            `context.weights(learner)` gives the weights.
        """
        return self.policy.model.compile(function)

    def outputs(self, weights: Weights, batch: Batch) -> dict[str, Tree]:
        """Evaluates the loss without training, on the CPU. This method also works in a stage on a worker.

        Args:
            weights: The weights to evaluate the loss at. They also stand in for the target network.
            batch: A batch with fields of the shape [T, B, ...].

        Returns:
            The loss's outputs by name, such as TD errors, with their rows in the batch's order.
        """
        return self.shared_handle.outputs(weights, batch)

    def gradients(self, weights: Weights, batch: Batch, seed: int = 0) -> Gradients:
        """Computes the gradients of each step's loss, on the CPU. This method also works in a stage on a worker.

        Args:
            weights: The weights to compute the gradients at.
            batch: A batch with fields of the shape [T, B, ...].
            seed: The seed of the loss's random key.

        Returns:
            The mean gradients over the batch's valid rows, in the form that `apply` takes.
        """
        return self.shared_handle.gradients(weights, batch, seed)

    def check_batch_shape(self, length: int, columns: int) -> None:
        """Raises `ConfigError` if the minibatches do not divide a batch of this shape."""
        self._layout(length, columns, 1, False)

    def _layout(self, length: int, columns: int, blocks: int, dense: bool) -> Layout:
        by_rows = self.shuffle == "rows" and not self.policy.model.recurrent
        return checked_layout(
            length, columns, blocks, self.epochs, self.minibatches, by_rows, self._devices.shares, dense
        )

    def keep_target(self, *, every_updates: int, tau: float) -> None:
        """Keeps a target network from now on, which moves inside the compiled call. See `UpdateTargetNetwork`."""
        self._compiled = CompiledUpdate(self._objective, TargetRule(every_updates, tau), self._devices)
        self._add_target()

    @internal
    def like(self, policy: Policy, seed: int, state: State) -> Learner:
        """A started learner for another policy of the same kind. It shares this one's compiled functions.

        It has the saved `state`, or else the first weights that `seed` gives.
        """
        twin = copy.copy(self)
        twin.policy, twin._devices = policy, self._devices
        twin._initialize(seed)
        twin._scales = self.policy.scales()  # Those that workers have acted with so far.
        if state is not None:
            twin.set_state(state)
        twin._add_target()
        return twin

    def check(self) -> None:
        for step in self.steps.values():
            step.paths(self.policy.model)
        if self.bfloat16:
            require_wide_layers(self.policy.model)
        fitting.check_state_fits(self._objective, in_place=self._devices.in_place)

    def start(self) -> None:
        self._state = None
        self._initial_optimizers = jax.jit(self._objective.initial_optimizers)
        self._compiled = CompiledUpdate(self._objective, None, self._devices)
        model = self.policy.model
        warn_of_bounds(self.policy.name, model.decoder.space)
        self._said: set[str] = set()  # Twins share it.
        if model.randomness.greedy_noise:
            logger.warning(
                "%s: a layer draws random numbers even for greedy actions, where it gets the same ones each time; "
                "give it an attribute deterministic that turns them off",
                self.name,
            )
        trained = {path for step in self.steps.values() for path in step.paths(model)}
        if left_out := sorted({path.split("/")[0] for path in model.trainable if path not in trained}):
            logger.warning(
                "%s: no step trains some parameters under %s, so they keep their first values; move them under "
                "a part that is trained, or make them plain nnx.Variables if that is meant",
                self.name,
                ", ".join(map(repr, left_out)),
            )

    def wait_until_ready(self) -> None:
        # Here rather than in start(), so that it compiles while the workers load.
        if self._state is None:
            self._initialize(derive_seed(self.seed, self.policy.name, "weights"))

    def handle(self) -> LearnerHandle:
        in_float32 = dataclasses.replace(self._objective, bfloat16=False)  # A CPU would only be slower.
        return LearnerHandle(self.name, self.policy.name, self.weights_key, in_float32)

    def get_state(self) -> State:
        state = jax.tree.map(np.array, self._current) if self._devices.in_place else jax.device_get(self._current)
        optimizers = {name: jax.tree.leaves(optimizer) for name, optimizer in state.optimizers.items()}
        return {**state._asdict(), "optimizers": optimizers, "scales": self._scales}

    def check_state(self, state: State) -> None:
        fitting.check_params(self.policy.model, state["params"])
        if "optimizers" in state:
            fitting.check_optimizers(self._objective, state["optimizers"])

    def set_state(self, state: State) -> None:
        optimizers = {
            name: jax.tree.unflatten(jax.tree.structure(optimizer), state["optimizers"][name])
            for name, optimizer in self._current.optimizers.items()
        }
        variables = {name: state["variables"].get(name, own) for name, own in self._current.variables.items()}
        restored = TrainState(state["params"], state["target"], optimizers, variables, state["key"], state["updates"])
        self._take(self._compiled.devices.place(restored), int(restored.updates))
        self._scales = state["scales"]

    def check_init_from(self, saved: SavedPolicies) -> bool:
        name = self.policy.name
        if name not in saved.learners or type(self).get_state is not Learner.get_state:  # Its state has another form.
            return False
        with naming_misfit(self):
            self.check_state({"params": saved.learners[name]["params"]})
        with naming_misfit(self.policy):
            self.policy.check_state(saved.normalizers[name])
        return True

    def init_from_saved(self, saved: SavedPolicies) -> None:
        name = self.policy.name
        state = saved.learners[name]
        self.policy.set_state(to_start_from(name, saved.normalizers[name], int(state["updates"])))
        self.set_state({**self.get_state(), "params": state["params"], "scales": state["scales"]})

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "_devices"}

    def _initialize(self, seed: int) -> None:
        params = self._objective.model.initial_params(seed)
        loss_seed = derive_seed(self.seed, self.policy.name, "loss")
        key, updates = jax.device_put((np.array([0, loss_seed], np.uint32), np.int32(0)))
        variables = self._objective.initial_variables()
        state = TrainState(params, None, self._initial_optimizers(params), variables, key, updates)
        self._take(self._compiled.devices.place(state), 0)

    def _add_target(self) -> None:
        if self._compiled.target_rule is not None and self._state is not None and self._state.target is None:
            self._state = self._compiled.devices.place(self._state._replace(target=self._state.params))

    @functools.cached_property
    def _devices(self) -> Devices:
        return local_devices(self.num_devices, whole_batches=self.policy.model.stateful)

    @functools.cached_property
    def _objective(self) -> Objective:
        return Objective(self.policy.model, self.steps, self.prepare, self.schedules, self.bfloat16)

    @functools.cached_property
    @internal
    def shared_handle(self) -> LearnerHandle:
        """One handle for all calls on the driver, so that they compile once."""
        return self.handle()

    def _accept(self, state: TrainState, report: Report) -> dict[str, float]:
        made, finite, *means = np.asarray(report.numbers).tolist()
        before, updates = self.updates, self.updates + int(made)
        metrics = {
            self._objective.label(step, metric): mean
            for (step, metric), mean in zip(report.names, means, strict=True)
            if updates // self.steps[step].every_updates > before // self.steps[step].every_updates
            and metric not in NOTICES
        }
        if self.policy.model.stateful:
            say_idle_layers(self.name, dict(zip(report.names, means, strict=True)), self._said)
        # With no update nothing is broadcast, so the normalizers must stay as well.
        if made and (finite or state is self._state):
            self._take(state, updates)
        if not finite:
            named = zip(itertools.starmap(self._objective.label, report.names), means, strict=True)
            bad = ", ".join(f"{name} = {value}" for name, value in named if not np.isfinite(value))
            raise NonFiniteError(
                f"training after update {before} gave {bad or 'parameters that are not finite'}; "
                "the weights do not include that. Check the loss and the batch, or lower the learning rate"
            )
        return metrics

    def _take(self, state: TrainState, updates: int) -> None:
        self._state, self.updates, self._weights = state, updates, None
        # Normalizers change only here, so an on-policy batch is trained with those that it was made with.
        self._scales = self.policy.scales()
