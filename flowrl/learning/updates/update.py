"""The learner's state, and the pure functions that advance it by one batch."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from flowrl.batch import Batch
from flowrl.learning.updates import minibatches
from flowrl.learning.updates.objective import Evaluated, Objective, Snapshot
from flowrl.policies.model import Params


class TrainState(NamedTuple):
    """Everything that an update reads and writes."""

    params: Params
    target: Params | None
    optimizers: dict[str, Any]
    variables: Params
    key: Any
    updates: Any

    def snapshot(self, scales: Params) -> Snapshot:
        return Snapshot(self.params, self.target, scales, self.variables, self.key, self.updates)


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

    numbers: Any
    outputs: dict[str, Any]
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
    axis_name: str | None = None
    in_place: bool = False

    def train(
        self, state: TrainState, scales: Params, fields: dict[str, Any], order: Any, layout: minibatches.Layout
    ) -> tuple[TrainState, Report]:
        """Runs every block, epoch and minibatch.

        Args:
            state: Before the batch.
            scales: The normalizers.
            fields: [block, T, this device's columns, ...].
            order: [block, update, this device's share of a minibatch], or None if blocks are used whole.
            layout: How `fields` and `order` were made.
        """

        def train_block(state: TrainState, block: Any) -> tuple[TrainState, Any]:
            fields, order = block
            fields = self._prepare(state, scales, fields, layout.dense)
            if order is not None:
                fields = jax.tree.map(lambda leaf: self._whole(leaf, layout), fields)
            updates = layout.epochs * layout.minibatches
            state, (sums, outputs) = self._scan(
                lambda state, chosen: self._once(state, scales, fields, chosen, layout), state, order, updates
            )
            if order is None:
                outputs = jax.tree.map(lambda leaf: self._whole(leaf[-1], layout), outputs)
            else:
                outputs = jax.tree.map(lambda leaf: self._total(layout.scatter(leaf, order)), outputs)
            return state, (sums, outputs)

        after, (sums, outputs) = self._scan(train_block, state, (fields, order), layout.blocks)
        return after, self._summed(state.updates, after, sums, outputs)

    def apply(self, state: TrainState, name: str, evaluated: Evaluated, run: Any) -> tuple[TrainState, Any]:
        """Takes one step's gradients through its optimizer, if `run` is true. Also returns whether it was left out."""
        step = self.objective.steps[name]
        before = {path: state.params[path] for path in evaluated.gradients}
        changes, optimizer = step.optimizer.update(evaluated.gradients, state.optimizers[name], before)
        own = {key: state.variables[key] for key in getattr(step.loss, "variables", {})}
        adapted = step.loss.adapt(own, evaluated.metrics) if own else {}  # type: ignore[attr-defined]
        params, left_out = optax.apply_updates(before, changes), jnp.bool(False)
        if self.in_place:
            left_out = run & ~_finite([evaluated.metrics], params.values())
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

    def is_due(self, state: TrainState, name: str) -> Any:
        every = self.objective.steps[name].every_updates
        return True if every == 1 else (state.updates + 1) % every == 0

    def count_update(self, state: TrainState, happened: Any) -> TrainState:
        """Ends an update: counts it, and moves the target if that is due."""
        state = state._replace(updates=state.updates + happened)
        if self.target_rule is None or state.target is None:
            return state
        every, tau = self.target_rule
        due = happened if every == 1 else happened & (state.updates % every == 0)
        target = dict(state.target)
        for path in self.objective.model.trainable:
            new, old = state.params[path], target[path]
            target[path] = _where(due, new if tau == 1 else old + tau * (new - old), old)
        return state._replace(target=target)

    def report(
        self, updates: Any, after: TrainState, metrics: dict[str, dict[str, Any]], outputs: Any, left_out: Any = False
    ) -> Report:
        """Sums up what has happened since the count of updates was `updates`."""
        finite = _finite(metrics.values(), [after.params[path] for path in self.objective.model.trainable])
        named = {(step, name): mean for step in self.objective.steps for name, mean in sorted(metrics[step].items())}
        numbers = [after.updates - updates, finite & jnp.logical_not(left_out), *named.values()]
        return Report(jnp.array(numbers, jnp.float32), outputs, tuple(named))

    def _summed(self, updates: Any, after: TrainState, sums: Any, outputs: Any) -> Report:
        metrics = {
            step: {name: total.sum() / jnp.maximum(rows.sum(), 1) for name, total in totals.items()}
            for step, (totals, rows, _) in sums.items()
        }
        outputs = {
            name: blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1, *blocks.shape[3:])
            for name, blocks in outputs.items()
        }
        return self.report(updates, after, metrics, outputs, sum(left_out.sum() for *_, left_out in sums.values()))

    def _prepare(self, state: TrainState, scales: Params, fields: Any, dense: bool) -> Any:
        batch = _batch(fields, dense)
        return self.objective.prepared(state.snapshot(scales), batch, self.axis_name).fields

    def _once(
        self, state: TrainState, scales: Params, fields: Any, chosen: Any, layout: minibatches.Layout
    ) -> tuple[TrainState, Any]:
        batch = _batch(fields, layout.dense) if chosen is None else layout.select(fields, chosen)
        rows = self._total(batch.valid.sum())
        any_rows = layout.dense or rows > 0
        sums, outputs, happened = {}, {}, any_rows
        for name in self.objective.steps:
            evaluated = self.objective.evaluate(name, state.snapshot(scales), batch, self.axis_name)
            run = any_rows & self.is_due(state, name)
            state, left_out = self.apply(state, name, evaluated, run)
            totals = {metric: jnp.where(run, mean * rows, 0) for metric, mean in evaluated.metrics.items()}
            sums[name] = totals, run * rows, left_out
            outputs.update(evaluated.outputs)
            happened = happened & ~left_out if self.in_place else happened
        return self.count_update(state, happened), (sums, outputs)

    def _total(self, value: Any) -> Any:
        return value if self.axis_name is None else jax.lax.psum(value, self.axis_name).astype(value.dtype)

    def _whole(self, share: Any, layout: minibatches.Layout) -> Any:
        """Joins the devices' columns, without the padding that evened them out."""
        if self.axis_name is None:
            return share
        return jax.lax.all_gather(share, self.axis_name, axis=1, tiled=True)[:, : layout.columns]

    def _scan(self, function: Callable[[Any, Any], Any], carry: Any, inputs: Any, length: int) -> tuple[Any, Any]:
        """`lax.scan`, without the cost of a loop where there is only one round."""
        return jax.lax.scan(function, carry, inputs, length) if length > 1 else _loop(function, carry, inputs, 1)


class UpdateByUpdate(Update):
    """The same, with the loops in Python around compiled updates. Call its `train` without `jit`.

    On a CPU, XLA gives a convolution's gradient its fast kernel only outside of loops. Inside a scan, an update
    of the Nature CNN takes ten times as long.
    """

    def __init__(self, objective: Objective, target_rule: TargetRule | None) -> None:
        super().__init__(objective, target_rule)
        vars(self).update(
            _prepare=jax.jit(self._prepare, static_argnums=3),
            _once=jax.jit(self._once, static_argnums=4),
            _summed=jax.jit(self._summed),
        )

    def _scan(self, function: Callable[[Any, Any], Any], carry: Any, inputs: Any, length: int) -> tuple[Any, Any]:
        return _loop(function, carry, inputs, length)


def _batch(fields: Any, dense: bool) -> Batch:
    """A constant `valid` lets XLA drop every mask."""
    return Batch.unchecked({**fields, "valid": jnp.ones_like(fields["valid"])} if dense else fields)


def _where(condition: Any, new: Any, old: Any) -> Any:
    return jnp.asarray(new if condition is True else jnp.where(condition, new, old), old.dtype)


def _finite(metrics: Iterable[dict[str, Any]], params: Iterable[Any]) -> jax.Array:
    """Whether some steps' losses and gradients, and these parameters, are all finite."""
    numbers = [means[name] for means in metrics for name in ("loss", "gradient_norm")]
    return jnp.isfinite(jnp.stack([*numbers, *(array.sum() for array in params)])).all()


def _loop(function: Callable[[Any, Any], Any], carry: Any, inputs: Any, length: int) -> tuple[Any, Any]:
    results = []
    for index in range(length):
        carry, result = function(carry, jax.tree.map(operator.itemgetter(index), inputs))
        results.append(result)
    return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)
