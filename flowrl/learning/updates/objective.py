"""What a learner minimizes: ordered steps, each a loss on some of the parameters."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from flowrl.batch import Batch
from flowrl.errors import ConfigError, check_count, suggest
from flowrl.learning.transitions import as_transitions
from flowrl.learning.updates.idle_layers import idle_metrics
from flowrl.learning.updates.masked_gradient import masked_gradient
from flowrl.learning.updates.minibatches import Fields
from flowrl.learning.updates.precision import in_bfloat16
from flowrl.losses.context import Loss, LossContext, LossResult, Prepare
from flowrl.policies.jax_compat import read_inputs
from flowrl.policies.model import Model
from flowrl.policies.modes.flax_layers import set_mode
from flowrl.policies.modes.mode import Mode
from flowrl.policies.modes.scope import LossScope
from flowrl.policies.network import Module
from flowrl.policies.weights import Params
from flowrl.trees import Array, Tree
from flowrl.visibility import internal

logger = logging.getLogger("flowrl")

Metrics: TypeAlias = Mapping[str, jax.Array]

_ONLINE, _TARGET = 2**30, 2**30 + 1
"""What sets the networks' keys apart from those that a loss derives of `context.key` itself."""


@dataclasses.dataclass(frozen=True)
class LearningStep:
    """One loss with its optimizer, for a `Learner` that trains parts of a network with different losses.

    Attributes:
        loss: A `Loss`, which is a function `loss(model, batch, context) -> (per_row, metrics, outputs)`.
        optimizer: An Optax optimizer.
        params: The parts of the network that this step trains, by attribute path, such as `("critic",)`. By default the
            step trains the whole network.
        every_updates: The step runs once in this many of the learner's updates, and changes nothing in the others.

    Raises:
        ConfigError: `loss` is not a function, `optimizer` is not an Optax optimizer, or `every_updates` is below 1.
    """

    loss: Loss
    optimizer: optax.GradientTransformation
    _: dataclasses.KW_ONLY
    params: Sequence[str] = ()
    every_updates: int = 1

    def __post_init__(self) -> None:
        if not callable(self.loss) or isinstance(self.loss, type):
            raise ConfigError(f"loss must be a function of (model, batch, context), not {self.loss!r}")
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise ConfigError(f"optimizer must be an Optax optimizer, as optax.adam(1e-3) is, not {self.optimizer!r}")
        check_count("LearningStep", "every_updates", self.every_updates)

    @internal
    def paths(self, model: Model) -> tuple[str, ...]:
        """The arrays that it trains."""
        for part in self._parts:
            if not any(_within(path, part) for path in model.trainable):
                known = {path.split("/")[0] for path in model.trainable}
                raise ConfigError(f"the network has no parameters under {part!r}; {suggest(part, known)}")
        return tuple(filter(self.covers, model.trainable))

    @internal
    def covers(self, path: str) -> bool:
        """Whether an array is in the parts that it trains."""
        return not self._parts or any(_within(path, part) for part in self._parts)

    @property
    def _parts(self) -> Sequence[str]:
        return (self.params,) if isinstance(self.params, str) else self.params


class Snapshot(NamedTuple):
    """The values that a loss is evaluated at."""

    params: Params
    target: Params | None
    scales: Params
    variables: Params
    key: jax.Array | Array
    updates: jax.Array


class Evaluated(NamedTuple):
    """One step's gradients and metrics, both means over the valid rows of all devices, and its outputs.

    `statistics` are the new values of the running statistics that it moves.
    """

    gradients: Params
    metrics: Metrics
    outputs: Fields
    statistics: Params


@dataclasses.dataclass(frozen=True)
class Objective:
    """The pure part of a learner, which can be sent to workers.

    Attributes:
        guards_filler: Whether gradients are taken so that a NaN in filler cannot reach them, which is slower.
    """

    model: Model
    steps: Mapping[str, LearningStep]
    prepare: Prepare | None
    schedules: Mapping[str, optax.Schedule]
    bfloat16: bool = False
    guards_filler: bool = False

    def module(self, params: Params, key: jax.Array | None = None) -> Module:
        """With a key, its noisy layers draw even where a loss calls them itself."""
        module = self.model.module(params)
        if key is not None:
            set_mode(module, Mode(key=key))
        return in_bfloat16(module) if self.bfloat16 else module

    def initial_optimizers(self, params: Params) -> dict[str, optax.OptState]:
        steps = self.steps.items()
        return {name: step.optimizer.init({p: params[p] for p in step.paths(self.model)}) for name, step in steps}

    def initial_variables(self) -> Params:
        declared = [getattr(step.loss, "variables", {}) for step in self.steps.values()]
        return {name: jnp.float32(value) for variables in declared for name, value in variables.items()}

    def label(self, step: str, metric: str) -> str:
        """A metric's name in the reports, which has the step's name in it only where there are several."""
        return metric if len(self.steps) == 1 else f"{step}_{metric}"

    def context(self, at: Snapshot, use: int, axis_name: str | None) -> LossContext:
        key = jax.random.fold_in(
            jax.random.wrap_key_data(jnp.asarray(at.key)), at.updates * (len(self.steps) + 1) + use
        )
        for_target = jax.random.fold_in(key, _TARGET) if self.model.stateful else None
        return LossContext(
            key=key,
            updates=at.updates,
            schedules={name: schedule(at.updates) for name, schedule in self.schedules.items()},
            variables=at.variables,
            target_model=None if at.target is None else self.module(at.target, for_target),
            axis_name=axis_name,
        )

    def for_loss(self, batch: Batch, *, warns: bool = True) -> Batch:
        """The batch as a compiled call must get it. It runs on the host, and may return `as_transitions(batch)`.

        A loss that bootstraps with `discount` and never reads `steps` takes the next row for the successor, as
        in a sample from replay. In a fragment of n-step returns that is the wrong row.
        """
        batch = self.model.narrowing.batch(batch)
        if "steps" not in batch or "discount" not in batch or batch.length == 1 or batch.steps.max() <= 1:
            return batch
        if (names := tuple(batch.fields)) not in self._ignores_steps:
            self._ignores_steps[names] = self._reads_only_discount(batch)
            if warns and self._ignores_steps[names] and self.model.recurrent:
                logger.warning(
                    "the loss reads batch.discount but not batch.steps; in a sequence of n-step returns, row t "
                    "must bootstrap from obs[t + steps], not from obs[t + 1]. Use steps, or set n_step to 1"
                )
        return as_transitions(batch) if self._ignores_steps[names] and not self.model.recurrent else batch

    @functools.cached_property
    def _ignores_steps(self) -> dict[tuple[str, ...], bool]:
        return {}

    def _reads_only_discount(self, batch: Batch) -> bool:
        def losses(discount: jax.Array, steps: jax.Array, params: Params, fields: Fields) -> list[LossResult]:
            at = Snapshot(params, params, {}, self.initial_variables(), jnp.zeros(2, jnp.uint32), jnp.int32(0))
            prepared = self._with_added(at, Batch.unchecked({**fields, "discount": discount, "steps": steps}), None)
            observed, context = self.model.with_observations(prepared, {}), self.context(at, 0, None)
            return [self.run_loss(name, params, observed, context)[0] for name in self.steps]

        discount, steps, *_ = read_inputs(losses, batch.discount, batch.steps, self.model.shapes, batch.fields)
        return discount and not steps

    def prepared(self, at: Snapshot, batch: Batch, axis_name: str | None = None) -> Batch:
        """The batch with clean filler, scaled rewards and the fields of `prepare`. Observations stay raw."""
        return self._with_added(at, self.model.with_rewards(batch, at.scales), axis_name)

    def _with_added(self, at: Snapshot, batch: Batch, axis_name: str | None) -> Batch:
        if self.prepare is None:
            return batch
        observed = self.model.with_observations(batch, at.scales)
        context = self.context(at, len(self.steps), axis_name)
        scope = LossScope(jax.random.fold_in(context.key, _ONLINE)) if self.model.stateful else None
        with contextlib.nullcontext() if scope is None else scope.opened(batch.valid):
            added = self.prepare(self.module(at.params), observed, context)
        return batch.replace(**jax.lax.stop_gradient(dict(added)))

    def run_loss(self, name: str, params: Params, observed: Batch, context: LossContext) -> tuple[LossResult, Params]:
        """Calls one step's loss. Also returns the new values of the statistics that the step moves.

        Those are the ones in the parts that it trains. The first step also has those that are in no step's parts.
        """
        step = self.steps[name]
        if not self.model.stateful:
            return step.loss(self.module(params), observed, context), {}
        own_key, passes_key = jax.random.split(jax.random.fold_in(context.key, _ONLINE))
        module = self.module(params, own_key)
        scope = LossScope(passes_key, module)
        with scope.opened(observed.valid):
            per_row, metrics, outputs = _checked(step.loss(module, observed, context), observed.valid.shape)
        statistics = {
            path: value
            for path, value in scope.moved().items()
            if step.covers(path)
            or (name == next(iter(self.steps)) and not any(other.covers(path) for other in self.steps.values()))
        }
        idle = idle_metrics(self.model, has_trained=scope.has_trained, moves_statistics=bool(statistics))
        return (per_row, {**metrics, **idle}, outputs), statistics

    def evaluate(self, name: str, at: Snapshot, batch: Batch, axis_name: str | None = None) -> Evaluated:
        """Differentiates one step's loss on a prepared batch."""
        step = self.steps[name]
        context = self.context(at, list(self.steps).index(name), axis_name)
        observed = self.model.with_observations(batch, at.scales)
        valid = batch.valid

        def summed_loss(trained: Params) -> tuple[jax.Array, Tree]:
            result, statistics = self.run_loss(name, {**at.params, **trained}, observed, context)
            per_row, metrics, outputs = _checked(result, valid.shape)
            return jnp.where(valid, per_row, 0).sum(), ({"loss": per_row, **metrics}, outputs, statistics)

        trained = {path: at.params[path] for path in step.paths(self.model)}
        if self.guards_filler:
            gradients, (metrics, outputs, statistics) = masked_gradient(summed_loss, trained)
        else:
            gradients, (metrics, outputs, statistics) = jax.grad(summed_loss, has_aux=True)(trained)
        sums = {key: jnp.where(valid, jnp.asarray(value, jnp.float32), 0).sum() for key, value in metrics.items()}
        # Sums over counts, because a mean of the devices' means would overweight those with more filler.
        gradients, sums, count = context.total((gradients, sums, valid.sum()))
        gradients, means = jax.tree.map(lambda total: total / jnp.maximum(count, 1), (gradients, sums))
        means["gradient_norm"] = optax.tree.norm(gradients)
        return Evaluated(gradients, means, dict(outputs), statistics)


def _within(path: str, part: str) -> bool:
    return path == part or path.startswith(f"{part}/")


def _checked(result: LossResult, shape: tuple[int, ...]) -> LossResult:
    if not (isinstance(result, tuple) and len(result) == 3 and all(isinstance(r, Mapping) for r in result[1:])):
        raise TypeError("a loss must return (per_row, metrics, outputs), where the last two are dicts")
    per_row, metrics, outputs = result
    if jnp.shape(per_row) != shape:
        raise ValueError(f"a loss must return one number for each row, {shape}, not the shape {jnp.shape(per_row)}")
    for name, value in metrics.items():
        if jnp.shape(value) not in ((), shape):
            raise ValueError(f"the metric {name!r} must be a scalar or have the shape {shape}, not {jnp.shape(value)}")
    for name, value in outputs.items():
        if jnp.shape(value)[:2] != shape:
            raise ValueError(f"the output {name!r} must begin with the shape {shape}, not {jnp.shape(value)}")
    return result
