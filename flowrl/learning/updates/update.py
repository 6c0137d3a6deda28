"""The learner's state, and the pure functions that advance it by one batch."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import optax

from flowrl.batch import Batch
from flowrl.learning.updates.minibatches import Fields, Layout
from flowrl.learning.updates.objective import Evaluated, Metrics, Objective, Snapshot
from flowrl.learning.updates.products import with_fast_products
from flowrl.policies.weights import Params
from flowrl.trees import Tree

Flag: TypeAlias = jax.Array | bool
"""A traced boolean, or a Python one where it is known while tracing, which spares the selections."""


class DeviceAxis(Protocol):
    """What an update needs of its `Devices`."""

    @property
    def axis_name(self) -> str | None: ...

    def total(self, value: jax.Array) -> jax.Array: ...

    def gather(self, share: jax.Array, columns: int) -> jax.Array: ...

    def spread(self, batch: Batch) -> Batch: ...


class TrainState(NamedTuple):
    """Everything that an update reads and writes."""

    params: Params
    target: Params | None
    optimizers: dict[str, optax.OptState]
    variables: Params
    key: jax.Array
    updates: jax.Array

    def snapshot(self, scales: Params) -> Snapshot:
        return Snapshot(self.params, self.target, scales, self.variables, self.key, self.updates)


_Round: TypeAlias = Callable[[TrainState, Tree], tuple[TrainState, Tree]]


class TargetRule(NamedTuple):
    """After every `every_updates` updates, the target moves the share `tau` of the way to the parameters."""

    every_updates: int
    tau: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Report:
    """What comes back beside the new state. Its numbers are in one array, so that the host waits for them once.

    Attributes:
        numbers: How many updates were made, whether all was finite, and then the metrics. Each step's metrics are
            means over its updates, weighted by rows.
        outputs: The loss's.
        names: Each metric's step and name.
    """

    numbers: jax.Array
    outputs: Fields
    names: tuple[tuple[str, str], ...] = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass
class Update:
    """One device's share of training on a batch.

    Attributes:
        in_place: Whether the old state is overwritten. There is then none to go back to, so a step that is not
            finite is left out as it comes.
    """

    objective: Objective
    target_rule: TargetRule | None
    devices: DeviceAxis
    in_place: bool = False

    def train(
        self, state: TrainState, scales: Params, fields: Fields, order: jax.Array | None, layout: Layout
    ) -> tuple[TrainState, Report]:
        """Runs every block, epoch and minibatch.

        Args:
            state: Before the batch.
            scales: The normalizers.
            fields: [block, T, this device's columns, ...].
            order: [block, update, this device's share of a minibatch], or None if blocks are used whole.
            layout: How `fields` and `order` were made.
        """

        def train_block(state: TrainState, block: Tree) -> tuple[TrainState, Tree]:
            fields, order = block
            fields = self._prepare(state, scales, fields, layout.dense)
            if order is not None:
                fields = jax.tree.map(lambda leaf: self.devices.gather(leaf, layout.columns), fields)
            updates = layout.epochs * layout.minibatches
            state, (sums, outputs) = _scan(
                lambda state, chosen: self._once(state, scales, fields, chosen, layout), state, order, updates
            )
            if order is None:
                outputs = jax.tree.map(lambda leaf: self.devices.gather(leaf[-1], layout.columns), outputs)
            else:
                outputs = jax.tree.map(lambda leaf: self.devices.total(layout.scatter(leaf, order)), outputs)
            return state, (sums, outputs)

        train_blocks = self.objective.model.with_fast_convolutions(
            _scan if self.in_place else with_fast_products(_scan)
        )
        after, (sums, outputs) = train_blocks(train_block, state, (fields, order), layout.blocks)
        return after, self._summed(state.updates, after, sums, outputs)

    def apply_gradients(
        self,
        state: TrainState,
        gradients: Mapping[str, Params],
        metrics: Mapping[str, Metrics],
        any_rows: Flag,
        statistics: Mapping[str, Params],
    ) -> tuple[TrainState, Report]:
        """Makes one update from each step's gradients, and takes the statistics that came with them."""
        updates = state.updates
        for name in self.objective.steps:
            moved = {path: _as_type_of(state.params[path], new) for path, new in statistics.get(name, {}).items()}
            evaluated = Evaluated(gradients[name], metrics[name], {}, moved)
            state, _ = self._step(state, name, evaluated, any_rows & self._is_due(state, name))
        state = self._count_update(state, any_rows)
        return state, self._report(updates, state, metrics, {})

    def _step(self, state: TrainState, name: str, evaluated: Evaluated, run: Flag) -> tuple[TrainState, jax.Array]:
        """Takes one step's gradients through its optimizer, if `run` is true. Also returns whether it was left out."""
        gradients, metrics, _, statistics = evaluated
        step = self.objective.steps[name]
        before = {path: state.params[path] for path in gradients}
        changes, optimizer = step.optimizer.update(gradients, state.optimizers[name], before)
        own = {key: state.variables[key] for key in getattr(step.loss, "variables", {})}
        adapted = step.loss.adapt(own, metrics) if own else {}  # type: ignore[attr-defined]
        params, left_out = optax.apply_updates(before, changes), jnp.bool(False)
        params, before = {**params, **statistics}, before | {path: state.params[path] for path in statistics}
        if self.in_place:
            left_out = run & ~_finite([metrics], params.values())
            run = run & ~left_out
        params, optimizer, adapted = jax.tree.map(
            lambda new, old: _where(run, new, old), (params, optimizer, adapted), (before, state.optimizers[name], own)
        )
        changed = state._replace(
            params={**state.params, **params},
            optimizers={**state.optimizers, name: optimizer},
            variables={**state.variables, **adapted},
        )
        return changed, left_out

    @property
    def _moving(self) -> tuple[str, ...]:
        """The paths of the arrays that updates change."""
        return self.objective.model.trainable + self.objective.model.statistics

    def _is_due(self, state: TrainState, name: str) -> Flag:
        every = self.objective.steps[name].every_updates
        return True if every == 1 else (state.updates + 1) % every == 0

    def _count_update(self, state: TrainState, happened: Flag) -> TrainState:
        """Ends an update: counts it, and moves the target if that is due."""
        state = state._replace(updates=state.updates + happened)
        if self.target_rule is None or state.target is None:
            return state
        every, tau = self.target_rule
        due = happened if every == 1 else happened & (state.updates % every == 0)
        target = dict(state.target)
        for path in self._moving:
            new, old = state.params[path], target[path]
            copied = tau == 1 or not jnp.issubdtype(old.dtype, jnp.inexact)  # A count cannot be averaged.
            target[path] = _where(due, new if copied else old + tau * (new - old), old)
        return state._replace(target=target)

    def _report(
        self,
        updates: jax.Array,
        after: TrainState,
        metrics: Mapping[str, Metrics],
        outputs: Fields,
        left_out: jax.Array | int = 0,
    ) -> Report:
        """Sums up what has happened since the count of updates was `updates`."""
        finite = _finite(metrics.values(), [after.params[path] for path in self._moving])
        named = {(step, name): mean for step in self.objective.steps for name, mean in sorted(metrics[step].items())}
        numbers = [after.updates - updates, finite & jnp.logical_not(left_out), *named.values()]
        return Report(jnp.array(numbers, jnp.float32), outputs, tuple(named))

    def _summed(self, updates: jax.Array, after: TrainState, sums: Tree, outputs: Fields) -> Report:
        metrics = {
            step: {name: total.sum() / jnp.maximum(rows.sum(), 1) for name, total in totals.items()}
            for step, (totals, rows, _) in sums.items()
        }
        outputs = {
            name: blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1, *blocks.shape[3:])
            for name, blocks in outputs.items()
        }
        return self._report(updates, after, metrics, outputs, sum(left_out.sum() for *_, left_out in sums.values()))

    def _prepare(self, state: TrainState, scales: Params, fields: Fields, dense: bool) -> Fields:
        batch = self.devices.spread(_batch(fields, dense))
        return self.objective.prepared(state.snapshot(scales), batch, self.devices.axis_name).fields

    def _once(
        self, state: TrainState, scales: Params, fields: Fields, chosen: jax.Array | None, layout: Layout
    ) -> tuple[TrainState, Tree]:
        batch = self.devices.spread(_batch(fields, layout.dense) if chosen is None else layout.select(fields, chosen))
        rows = self.devices.total(batch.valid.sum())
        any_rows = layout.dense or rows > 0
        sums, happened = {}, any_rows
        outputs: dict[str, jax.Array] = {}
        for name in self.objective.steps:
            evaluated = self.objective.evaluate(name, state.snapshot(scales), batch, self.devices.axis_name)
            run = any_rows & self._is_due(state, name)
            state, left_out = self._step(state, name, evaluated, run)
            totals = {metric: jnp.where(run, mean * rows, 0) for metric, mean in evaluated.metrics.items()}
            sums[name] = totals, run * rows, left_out
            outputs.update(evaluated.outputs)
            happened = happened & ~left_out if self.in_place else happened
        return self._count_update(state, happened), (sums, outputs)


def _batch(fields: Fields, dense: bool) -> Batch:
    """A constant `valid` lets XLA drop every mask."""
    return Batch.unchecked({**fields, "valid": jnp.ones_like(fields["valid"])} if dense else dict(fields))


def _where(condition: Flag, new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.asarray(new if condition is True else jnp.where(condition, new, old), old.dtype)


def _finite(metrics: Iterable[Metrics], params: Iterable[jax.Array]) -> jax.Array:
    """Whether some steps' losses and gradients, and these parameters, are all finite."""
    numbers = [means[name] for means in metrics for name in ("loss", "gradient_norm")]
    return jnp.isfinite(jnp.stack([*numbers, *(array.sum() for array in params)])).all()


def _scan(function: _Round, carry: TrainState, inputs: Tree, length: int) -> tuple[TrainState, Tree]:
    """`lax.scan`, without the cost of a loop where there is only one round."""
    if length > 1:
        return jax.lax.scan(function, carry, inputs, length)
    carry, result = function(carry, jax.tree.map(operator.itemgetter(0), inputs))
    return carry, jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), result)


def _as_type_of(old: Tree, new: Tree) -> Tree:
    """A count among the statistics becomes a float where gradients are averaged."""
    return (new if jnp.issubdtype(old.dtype, jnp.inexact) else jnp.round(new)).astype(old.dtype)
