"""What a loss gets besides the model and the batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from flowrl.batch import Batch
from flowrl.losses.no_target import NoTargetError
from flowrl.policies.network import Module
from flowrl.policies.weights import Params
from flowrl.trees import Tree
from flowrl.visibility import internal_attributes


@internal_attributes("axis_name")
@dataclasses.dataclass(frozen=True, kw_only=True)
class LossContext:
    """The learner's state, as a loss sees it.

    Attributes:
        key: A random key, new for each update, and the same on all devices. For noise in each row, use `normal`.
        updates: How many updates came before this one.
        schedules: The value of each of the learner's schedules at `updates`.
        variables: The current values of the loss's own `variables`.
        target_model: The target network, or None. Read it through `target`.
        axis_name: The axis of the devices that share the batch, or None with one device.
    """

    key: Any = None
    updates: int | jax.Array = 0
    schedules: Params = dataclasses.field(default_factory=dict)
    variables: Params = dataclasses.field(default_factory=dict)
    target_model: Module = None
    axis_name: str | None = None

    @property
    def target(self) -> Module:
        """The target network, which `unroll` takes in place of the model.

        Raises:
            WiringError: The plan has no `UpdateTargetNetwork` stage for this learner.
        """
        if self.target_model is None:
            raise NoTargetError("the loss reads a target network; add UpdateTargetNetwork(learner, ...) to the plan")
        return self.target_model

    def normal(self, shape: tuple[int, ...]) -> jax.Array:
        """Returns standard normal noise of the given `shape`, [T, B, ...].

        Unlike draws from `key`, the noise differs between the devices' rows, and each column gets the same noise
        whatever the number of devices.
        """
        length, columns, *rest = shape
        shares = 1 if self.axis_name is None else jax.lax.axis_size(self.axis_name)
        # A number then depends on its position alone, not on how many there are.
        with jax.threefry_partitionable(True):
            noise = jax.random.normal(self.key, (shares, columns, length, *rest))
        return noise[0 if self.axis_name is None else jax.lax.axis_index(self.axis_name)].swapaxes(0, 1)

    def total(self, value: Tree) -> Tree:
        """Returns the sum of `value`, an array or a tree of arrays, over the devices that share the batch."""
        return value if self.axis_name is None else jax.lax.psum(value, self.axis_name)

    def mean(self, values: jax.Array, valid: jax.Array) -> jax.Array:
        """Returns the scalar mean of `values`, [T, B], over the rows of all devices in which `valid` is true."""
        mean: jax.Array = self.total(jnp.where(valid, values, 0).sum()) / jnp.maximum(self.total(valid.sum()), 1)
        return mean

    def standardize(self, values: jax.Array, valid: jax.Array) -> jax.Array:
        """Returns `values`, [T, B], shifted and scaled to mean 0 and deviation 1 over all devices' `valid` rows."""
        centred = values - self.mean(values, valid)
        return centred / (jnp.sqrt(self.mean(centred**2, valid)) + 1e-8)


LossResult: TypeAlias = tuple[jax.Array, Mapping[str, jax.Array], Mapping[str, jax.Array]]

Loss: TypeAlias = Callable[[Module, Batch, LossContext], LossResult]
"""A pure JAX function, `loss(model, batch, context) -> (per_row, metrics, outputs)`.

`model` is the network with its current weights. `batch` holds the observations as the network takes them, and
normalized rewards if the policy normalizes them. `context` is a `LossContext`.

- `per_row` is [T, B]. The learner minimizes its mean over the valid rows of all devices.
- `metrics` is a dict of [T, B] arrays or scalars. The run reports their means over the valid rows.
- `outputs` is a dict of [T, B, ...] arrays, which come back in row order in `TrainResult.outputs`. Prioritized replay
  needs the output `td_error`.

**Filler.** The loss and the batch's fields may be NaN or infinite in filler rows. Neither reaches a gradient, a metric
or a priority. If a gradient is not finite, the learner trains on that batch again with a slower backward pass, in which
filler adds nothing, and keeps that pass if it succeeds. On a GPU the state has been overwritten by then, so that one
batch's finite updates are made twice. A statistic across rows must leave filler out, as `LossContext.mean` does.

**Successors.** In a fragment, and in a transition from replay, the observation to bootstrap from is in the next row of
`obs`. After `NStepReturns`, a fragment or a stored sequence has it at `obs[t + steps]` instead. If a loss reads
`discount` and never `steps`, such a batch is given to it as single transitions, with T = 1, and its outputs come back
in the batch's own rows. A recurrent network needs the sequence, so its loss must read `steps`, and a warning says so.
In `InitialPriorities`, the loss gets the layout of its buffer's samples, with an `importance_weight` of 1. A function
given to `Learner.compile` always gets the batch's own layout.

**64-bit values.** JAX computes with 32 bits, so floats are rounded to float32. A field of your own whose values do not
fit 32 bits can travel with a batch, but a loss that computes with it gets an error that names the field. A float64
field that rounding changes by 1 or more, such as a timestamp, gets one warning. With `JAX_ENABLE_X64=1` such fields
keep their 64 bits, while the built-in networks' inputs and layers stay in float32.

**Coefficients that adapt.** A loss may have a dict `variables` with their first values, and a method
`adapt(variables, metrics)` that returns the next values after each update. The loss reads the current values from
`context.variables`.

**Schedules.** A plan's `schedules` argument maps a loss's settings, and those of `GAE`, to JAX functions of the count
of updates, which cause no recompilation. The settings of your own loss are its attributes, or a function's keyword
parameters. A scheduled setting arrives as a traced array, so it cannot be used in an `if`. A schedule is refused for:

- a name that is unknown or not numeric, or a setting that the config also changes;
- `gamma` in a plan with `NStepReturns`, because rows are discounted before they are stored;
- APPO's `kl_weight` and SAC's `temperature` while they adapt, which `kl_target=None` and `temperature_rate=0` stop;
- `kl_target`, `target_entropy` or `target_noise_clip` while its term is off;
- `learning_rate`, which is the optimizer's. Set `decay_updates`, or pass an `optimizer`.
"""

Prepare: TypeAlias = Callable[[Module, Batch, LossContext], Mapping[str, jax.Array]]
"""A function `prepare(model, batch, context)` that returns a dict of [T, B, ...] fields to add to a batch.

A `Learner` calls it once for each batch, before the batch's epochs. `GAE` and `QLambda` are examples.
"""
