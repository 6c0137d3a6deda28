"""The learner's state, and the pure functions that advance it by one batch."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from flowrl.batch import Batch
from flowrl.learning import minibatches
from flowrl.learning.objective import Evaluated, Objective, Snapshot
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


class Report(NamedTuple):
    """What comes back beside the new state. Each step's metrics are means over its updates, weighted by rows."""

    metrics: dict[str, dict[str, Any]]
    outputs: dict[str, Any]
    finite: Any


@dataclasses.dataclass
class Update:
    """One device's share of training on a batch."""

    objective: Objective
    target_rule: TargetRule | None
    axis_name: str | None = None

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
            fields = self._prepare(state, scales, fields)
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

        state, (sums, outputs) = self._scan(train_block, state, (fields, order), layout.blocks)
        metrics = {
            step: {name: total.sum() / jnp.maximum(rows.sum(), 1) for name, total in totals.items()}
            for step, (totals, rows) in sums.items()
        }
        outputs = {name: jnp.concatenate(list(blocks), axis=1) for name, blocks in outputs.items()}
        return state, Report(metrics, outputs, self.finite(state, metrics))

    def apply(self, state: TrainState, name: str, evaluated: Evaluated, run: Any) -> TrainState:
        """Takes one step's gradients through its optimizer, if `run` is true."""
        step = self.objective.steps[name]
        before = {path: state.params[path] for path in evaluated.gradients}
        changes, optimizer = step.optimizer.update(evaluated.gradients, state.optimizers[name], before)
        own = {key: state.variables[key] for key in getattr(step.loss, "variables", {})}
        adapted = step.loss.adapt(own, evaluated.metrics) if own else {}  # type: ignore[attr-defined]
        params, optimizer, adapted = jax.tree.map(
            lambda new, old: jnp.where(run, new, old).astype(old.dtype),
            (optax.apply_updates(before, changes), optimizer, adapted),
            (before, state.optimizers[name], own),
        )
        return state._replace(
            params={**state.params, **params},
            optimizers={**state.optimizers, name: optimizer},
            variables={**state.variables, **adapted},
        )

    def is_due(self, state: TrainState, name: str) -> Any:
        every = self.objective.steps[name].every_updates
        return True if every == 1 else (state.updates + 1) % every == 0

    def count_update(self, state: TrainState, happened: Any) -> TrainState:
        """Ends an update: counts it, and moves the target if that is due."""
        state = state._replace(updates=state.updates + happened)
        if self.target_rule is None or state.target is None:
            return state
        every, tau = self.target_rule
        due = happened & (state.updates % every == 0)
        target = dict(state.target)
        for path in self.objective.model.trainable:
            new, old = state.params[path], target[path]
            target[path] = jnp.where(due, new if tau == 1 else old + tau * (new - old), old)
        return state._replace(target=target)

    def finite(self, state: TrainState, metrics: dict[str, dict[str, Any]]) -> jax.Array:
        """Whether the losses, the gradients and the new parameters are all finite."""
        numbers = [means[name] for means in metrics.values() for name in ("loss", "gradient_norm")]
        numbers += [state.params[path].sum() for path in self.objective.model.trainable]
        return jnp.isfinite(jnp.stack(numbers)).all()

    def _prepare(self, state: TrainState, scales: Params, fields: Any) -> Any:
        return self.objective.prepared(state.snapshot(scales), Batch.unchecked(fields), self.axis_name).fields

    def _once(
        self, state: TrainState, scales: Params, fields: Any, chosen: Any, layout: minibatches.Layout
    ) -> tuple[TrainState, Any]:
        batch = Batch.unchecked(fields) if chosen is None else layout.select(fields, chosen)
        rows = self._total(batch.valid.sum())
        sums, outputs = {}, {}
        for name in self.objective.steps:
            evaluated = self.objective.evaluate(name, state.snapshot(scales), batch, self.axis_name)
            run = (rows > 0) & self.is_due(state, name)
            state = self.apply(state, name, evaluated, run)
            totals = {metric: jnp.where(run, mean * rows, 0) for metric, mean in evaluated.metrics.items()}
            sums[name] = totals, run * rows
            outputs.update(evaluated.outputs)
        return self.count_update(state, rows > 0), (sums, outputs)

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
            _prepare=jax.jit(self._prepare), _once=jax.jit(self._once, static_argnums=4), finite=jax.jit(self.finite)
        )

    def _scan(self, function: Callable[[Any, Any], Any], carry: Any, inputs: Any, length: int) -> tuple[Any, Any]:
        return _loop(function, carry, inputs, length)


def _loop(function: Callable[[Any, Any], Any], carry: Any, inputs: Any, length: int) -> tuple[Any, Any]:
    results = []
    for index in range(length):
        carry, result = function(carry, jax.tree.map(operator.itemgetter(index), inputs))
        results.append(result)
    return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)
