"""The contract between flowrl and a network, and the code that runs one over a batch.

A network is a Flax NNX module, made by `network(observation_space, action_space, rngs)`. It is called with
`Inputs` for one step of N rows, and returns `Outputs`. A recurrent one also has `initial_state()`, which
returns one row's state. flowrl resets that state between episodes and applies action masks, so that no
network has to. It also sets the mode of layers such as BatchNorm and Dropout, and seeds their random numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx

from flowrl.batch import Batch
from flowrl.envs.masks import MASK_KEY
from flowrl.envs.spaces import Space
from flowrl.errors import ConfigError
from flowrl.policies.distributions import MASKED_LOGIT
from flowrl.policies.modes.mode import GREEDY, Mode, current_mode
from flowrl.policies.modes.scope import current_scope, run_in
from flowrl.policies.timeline import Timeline, where_rows
from flowrl.trees import Tree

Network: TypeAlias = Callable[[Space, Space, nnx.Rngs], nnx.Module]
"""A class or function, `network(observation_space, action_space, rngs)`, that makes a Flax NNX module.

The module is called with `Inputs` for one step of N rows, and returns `Outputs`. flowrl applies action masks to the
outputs, so that no network has to.

**Memory.** A recurrent module has a method `initial_state()`, which returns one row's state, and it returns the next
state in `Outputs.state`. `unroll` says how the state moves along a batch. The replay plans that draw single transitions
take a recurrent network only with `n_step=1`.

**Critics.** For the off-policy actor-critics, the module keeps its parameters under the attributes `actor` and
`critic`. Parameters anywhere else, such as a shared torso, are not trained, and a warning says so. The module returns
`Outputs(distribution=..., features=...)`, and has a method `action_values(features, action)`. A Box `action` is
[N, length], between -1 and 1, and a Discrete `action` is None.

| Actions | `action_values` returns | The distribution |
|---|---|---|
| Box, in `sac` and `crossq` | [N, critics] | `SquashedGaussian`, or another with `from_normal` |
| Box, in `tqc` | [N, critics * quantiles], critic by critic | `SquashedGaussian`, or another with `from_normal` |
| Box, in the other plans | [N, critics] | Any whose `mode()` is between -1 and 1 |
| Discrete | [N, critics, actions] | `Categorical` |

**Constants.** An array that is neither an `nnx.Param` nor an `nnx.BatchStat` is a constant: a `jnp` or NumPy attribute,
`jnp` arrays in a list, tuple or dict, or an `nnx.Variable` of another type. Constants are not trained, but they travel
with the weights to workers, target networks, checkpoints and exported policies. Flax wants a list of NumPy arrays
wrapped in `nnx.data`. A `jnp` array that the module reaches only through a closure or a plain object cannot travel, and
is refused with the attribute's name.

**Running statistics.** The statistics of layers such as BatchNorm move only in the learner, and filler rows never
count. They travel with the weights, so a row's action never depends on the rows beside it. A target network has its
own, which are copied or averaged with its weights. In an actor-critic, each learning step moves only the statistics of
the part that it trains. In `a3c` they arrive with each worker's gradients. A recurrent network takes them over all the
time steps of a batch at once. Passes that only give a target, or value the actor's action, use the running statistics
and no dropout, except in `crossq`.

**Random numbers.** Dropout masks and noise come from the learner's seed and its count of updates, so they repeat under
one seed and continue after a resume. Statistics and masks are the same on any number of devices, because the compiler
then splits one program among the devices; each device receives the whole batch for that. An exported policy runs its
layers as an exploring worker does with `sample=True`, and otherwise as greedy evaluation does.

**Freezing a layer.** flowrl overrides the `use_running_average` and `deterministic` that a layer was made with. To
freeze a BatchNorm, as in a pretrained encoder, pass the flag in the call: `self.norm(x, use_running_average=True)`.
Dropout stays off if its call says so, or if it was made with `deterministic=True` and without `rngs`.

**Layers of your own.** Keep a running statistic in an `nnx.BatchStat`, and move it only if `inputs.training` is true,
from the rows that `inputs.valid` marks. Draw random numbers from `inputs.key`. A layer may instead keep `rngs`, as
`NoisyLinear` does. It then needs an attribute `deterministic`, which flowrl sets for greedy actions. `Inputs` shows how
to use a Flax Linen module.
"""

Module: TypeAlias = Any
"""A user's `nnx.Module`, with its weights. The user decides its methods and attributes, and a loss may use any."""

NOISE_KEY = "noise_key"
"""The field in which a noisy network's worker records each row's key, so that a loss can repeat its noise."""


class Inputs(NamedTuple):
    """What a network gets for one step of N rows.

    Observations keep the env's dtypes in batches and in replay, and are encoded as part of the network's call. Each
    part of a Dict or a Tuple is encoded by itself:

    | Space | The network gets | Changed by `normalize_obs` |
    |---|---|---|
    | `Discrete`, `MultiDiscrete` | One-hot codes in a row, which are exact whatever the space's `start` | No |
    | `MultiBinary` | Zeros and ones | No |
    | An image | [height, width, channels]. Integers are divided by their upper bound, unless it is over 65,535 | No |
    | Any other `Box` | Its own shape | Yes |

    A `Box` or `MultiBinary` is an image if it has two sides of at least 16, with channels before or after them, and
    perhaps a stack in front. Two equal neighbouring axes are the sides, as in 48 x 19 x 19; otherwise the shorter end
    is the channels. A `uint8` `Box` may have just the two sides. A `Box` of 64-bit numbers is rounded to float32 before
    it is normalized, and a value beyond float32's range is refused.

    A Flax Linen module works through Flax's bridge, if you pass it `training`:

    >>> import jax.numpy as jnp
    >>> from flax import linen, nnx
    >>> import flowrl
    >>> class Layers(linen.Module):
    ...     actions: int
    ...
    ...     @linen.compact
    ...     def __call__(self, x, training):
    ...         x = linen.BatchNorm(use_running_average=not training)(linen.Dense(32)(x))
    ...         return linen.Dense(self.actions)(linen.relu(x))
    >>> class Bridged(nnx.Module):
    ...     def __init__(self, observation_space, action_space, rngs):
    ...         self.layers = nnx.bridge.ToNNX(Layers(action_space.n), rngs=rngs)
    ...         self.layers.lazy_init(jnp.zeros((1, *observation_space.shape)), False)
    ...
    ...     def __call__(self, inputs):
    ...         return flowrl.Outputs(q=self.layers(inputs.obs, inputs.training))
    >>> flowrl.Policy("CartPole-v1", Bridged).check()

    Attributes:
        obs: [N, ...] float32, encoded and normalized, in the observation space that the network was made with. For a
            Dict or a Tuple, it is a dict or a tuple of such arrays.
        state: The recurrent state, [N, ...] in each array, or None for a network without memory.
        key: A random key, new for each call while exploring or learning. It is None for greedy actions.
        training: Whether a loss asks for dropout and for the statistics of these rows. It is a Python bool.
        valid: [N], the rows that count in a layer's statistics, or None if all do.
    """

    obs: Tree
    state: Tree = None
    key: Tree = None
    training: bool = False
    valid: Tree = None


# `training` is no leaf, so a network can map over its inputs, and it stays a bool inside `vmap` and `remat`.
jax.tree_util.register_pytree_node(
    Inputs,
    lambda inputs: ((inputs.obs, inputs.state, inputs.key, inputs.valid), inputs.training),
    lambda training, parts: Inputs(*parts[:3], training, parts[3]),
)


class Outputs(NamedTuple):
    """What a network returns for N rows. Set only the fields that your loss and your exploration read.

    flowrl turns each entry of a Box action into the env's action as follows:

    - If the entry has both bounds, it is scaled so that -1 and 1 are the bounds, and clipped. A warning names bounds
      that are 2,000,000 or more apart.
    - If the entry lacks a bound, it is not scaled, and is clipped to any bound that it has. A warning names a bound
      that excludes everything between -1 and 1.
    - A bound of 10^18 or more, such as float32's largest value, counts as no bound, and a warning names it.

    The off-policy actor-critics keep their actions between -1 and 1, so they refuse a Box with an infinite bound.

    Attributes:
        distribution: A `Distribution` over actions.
        value: [N], the state's value.
        q: [N, actions], each action's value.
        state: The next recurrent state, with the structure of `Inputs.state`.
        extra: Any other arrays, [N, ...], for a loss of your own.
        features: What the network's method `action_values(features, action)` takes, for DDPG, TD3 and SAC.
        quantiles: [N, actions, quantiles], the quantiles of each action's return. `q` is then their mean.
    """

    distribution: Any = None
    value: Tree = None
    q: Tree = None
    state: Tree = None
    extra: Tree = None
    features: Tree = None
    quantiles: Tree = None


def is_recurrent(model: Module) -> bool:
    return hasattr(model, "initial_state") and model.initial_state() is not None


def step(
    model: Module, obs: Tree, *, state: Tree = None, is_first: Tree = None, mask: Tree = None, mode: Mode = GREEDY
) -> Outputs:
    """Calls the network for one step: resets the state in the rows `is_first`, if given, and applies the mask."""
    if state is not None and is_first is not None:
        state = reset_state(model, state, is_first)
    return _call(model, obs, state, mask, mode)


def step_with_keys(model: Module, obs: Tree, state: Tree, mask: Tree, keys: jax.Array) -> Outputs:
    """A step in which each row's noise comes of its own key, [N, 2] uint32, whatever rows are beside it."""

    def one_row(key: jax.Array, row: Tree) -> Tree:
        obs, state, mask = jax.tree.map(lambda leaf: leaf[None], row)
        outputs = _call(model, obs, state, mask, Mode(key=jax.random.wrap_key_data(key, impl="threefry2x32")))
        return jax.tree.map(lambda leaf: leaf[0], outputs)

    return Outputs(*jax.vmap(one_row)(keys, (obs, state, mask)))


def reset_state(model: Module, state: Tree, is_first: Tree) -> Tree:
    """Puts the initial state in the rows that begin an episode."""
    return where_rows(is_first, model.initial_state(), state)


def unroll(
    model: Module,
    batch: Batch,
    rows: slice = slice(None, -1),
    *,
    training: bool | None = None,
    valid: jax.Array | None = None,
) -> Outputs:
    """Runs the network over a batch's observations, inside a loss.

    A recurrent network starts each column from the state that the worker had. The state is reset at an episode's first
    observation. It advances over valid rows, and gradients flow back through them to the start of the column. It
    advances without a gradient over burn-in rows, and stays as it is over padding.

    Args:
        model: The network, or `context.target`.
        batch: The batch, as the loss got it.
        rows: Which of the T + 1 observations to return outputs for. By default, the T that were acted on;
            `slice(1, None)` gives their successors and `slice(None)` gives all.
        training: Pass True for the outputs that an off-policy or supervised loss fits: dropout is on, and BatchNorm
            uses the valid rows and moves its statistics. Pass False for targets: dropout is off, and the running
            statistics are used and stay. Leave it out in an on-policy loss: the outputs are those that a worker would
            get, while the running statistics follow the rows that were acted on. A target network's statistics never
            move. The learner warns once if its losses leave dropout off or the statistics unmoved.
        valid: [time, B], the rows that count in statistics. By default these are the batch's valid rows, or if `rows`
            leaves out the first observation, their successors.

    Returns:
        The network's `Outputs`, in which each array has the shape [time, B, ...].

    Raises:
        ConfigError: The network breaks the rules of `Network`, or `valid` has the wrong shape.
    """
    if (scope := current_scope()) is None:
        return _unroll(model, batch, rows, Mode(bool(training)), None)
    acted_on = 0 in range(batch.length + 1)[rows]
    counted = jnp.pad(batch.valid, ((0, 1) if acted_on else (1, 0), (0, 0)))[rows]
    keys = batch.fields.get(NOISE_KEY) if training is None and acted_on else None
    first, *further = scope.modes(
        model, training if acted_on else bool(training), lambda: _valid_rows(valid, counted, counted.shape)
    )
    for mode in further:
        _unroll(model, batch, rows, mode, None)
    # Nobody acted on the last observation, so any key will do for it.
    return _unroll(model, batch, rows, first, None if keys is None else jnp.concatenate([keys, keys[-1:]]))


def _unroll(model: Module, batch: Batch, rows: slice, mode: Mode, keys: Tree) -> Outputs:
    def chosen(tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: leaf[rows], tree)

    inputs = (batch.obs, batch.fields.get(MASK_KEY), keys)
    if not is_recurrent(model):
        return _all_at_once(model, chosen(inputs), None, batch.columns, mode)
    timeline = Timeline.of(batch)
    if getattr(model, "takes_timelines", False) and keys is None:
        if mode.valid is not None:
            every = jnp.zeros_like(timeline.valid).at[rows].set(mode.valid.reshape(-1, batch.columns))
            mode = mode._replace(valid=every.reshape(-1))
        return Outputs(*chosen(_all_at_once(model, inputs, timeline, batch.columns, mode)))
    # One time step has too few rows for statistics. So the loop only finds the states, and all steps then train as one.
    again = mode.valid is not None

    def advance(state: Tree, row: Tree) -> tuple[Tree, Tree]:
        stepped = _rows(model, row, state, Mode(key=mode.key) if again else mode)
        return stepped.state, state if again else stepped

    found = chosen(timeline.scan(advance, model.initial_state(), inputs))
    if again:
        return _all_at_once(model, chosen(inputs), jax.tree.map(_as_rows, found), batch.columns, mode)
    return Outputs(*found)


def unroll_both(model: Module, batch: Batch, *, training: bool | None = None) -> tuple[Outputs, Outputs]:
    """The outputs for the T observations that were acted on, and for their successors, which move no statistics."""
    # Apart, no gradient is computed for the successors, and they have a mode and noise of their own.
    if (batch.length == 1 and not is_recurrent(model)) or current_scope() is not None:
        return unroll(model, batch, training=training), unroll(model, batch, slice(1, None), training=False)
    outputs = unroll(model, batch, slice(None), training=training)
    return jax.tree.map(lambda leaf: leaf[:-1], outputs), jax.tree.map(lambda leaf: leaf[1:], outputs)


def action_values(
    model: Module,
    outputs: Outputs,
    action: jax.Array | None = None,
    *,
    training: bool | None = None,
    valid: jax.Array | None = None,
) -> jax.Array:
    """Asks a network's critics for the values of actions, inside a loss.

    Args:
        model: The network, or `context.target`.
        outputs: What `unroll` returned for that network. Only its `features` are read.
        action: [T, B, length], between -1 and 1, or None for Discrete actions.
        training: Sets the mode of dropout and BatchNorm, as in `unroll`.
        valid: [T, B], the rows that count in statistics. By default these are the batch's valid rows, so `outputs` must
            have as many rows as the batch.

    Returns:
        Each critic's value of `action`, [T, B, critics], or without an action, of all actions,
            [T, B, critics, actions].

    Raises:
        ConfigError: The network has no critics or returns the wrong shape, or `valid` has the wrong shape.
    """
    if outputs.features is None or not hasattr(model, "action_values"):
        raise ConfigError(
            "this loss needs a network that returns Outputs(features=...), "
            "and has a method action_values(features, action)"
        )
    shape = jax.tree.leaves(outputs.features)[0].shape[:2]
    modes = [Mode(bool(training))]
    if (scope := current_scope()) is not None:
        modes = scope.modes(model, training, lambda: _valid_rows(valid, current_mode().valid, shape))
    arguments = jax.tree.map(_as_rows, (outputs.features, action))
    passes: list[jax.Array] = [run_in(mode, model, lambda module: module.action_values(*arguments)) for mode in modes]
    values = passes[0]
    if values.ndim != (3 if action is None else 2):
        wanted = "[N, critics, actions]" if action is None else "[N, critics]"
        raise ConfigError(f"action_values must return the shape {wanted}, not {list(values.shape)}")
    return values.reshape(shape[0], -1, *values.shape[1:])


def _valid_rows(given: Tree, default: Tree, shape: tuple[int, ...]) -> jax.Array:
    if (valid := jnp.asarray(default if given is None else given, bool)).shape != shape:
        raise ConfigError(
            f"the network is run on {list(shape)} rows, but those that count in its statistics are marked for "
            f"{list(valid.shape)}; pass valid= in the first shape, or training=False"
        )
    return valid


def _all_at_once(model: Module, inputs: Tree, state: Tree, columns: int, mode: Mode) -> Outputs:
    outputs = _rows(model, jax.tree.map(_as_rows, inputs), state, mode)
    return Outputs(*jax.tree.map(lambda leaf: leaf.reshape(-1, columns, *leaf.shape[1:]), outputs))


def _rows(model: Module, inputs: Tree, state: Tree, mode: Mode) -> Outputs:
    obs, mask, keys = inputs
    return _call(model, obs, state, mask, mode) if keys is None else step_with_keys(model, obs, state, mask, keys)


def _as_rows(leaf: jax.Array) -> jax.Array:
    return leaf.reshape(-1, *leaf.shape[2:])


def _call(model: Module, obs: Tree, state: Tree, mask: Tree, mode: Mode) -> Outputs:
    """The only place where a network is called, whether to act or to learn."""
    inputs = Inputs(obs, state, mode.key, bool(mode.training), mode.valid)
    outputs = run_in(mode, model, lambda module: module(inputs))
    if not isinstance(outputs, Outputs):
        raise ConfigError(f"a network must return flowrl.Outputs(...), not {type(outputs).__name__}")
    if outputs.value is not None and jnp.ndim(outputs.value) != 1:
        raise ConfigError(f"a network's value must have the shape [N], not {list(jnp.shape(outputs.value))}")
    given = state.start if isinstance(state, Timeline) else state
    if jax.tree.structure(outputs.state) != jax.tree.structure(given):  # type: ignore[operator]
        raise ConfigError(
            "a recurrent network needs an initial_state() method, and must return Outputs(state=...) "
            "with the same structure"
        )
    if mask is None:
        return outputs
    return outputs._replace(
        distribution=None if outputs.distribution is None else outputs.distribution.masked(mask),
        q=None if outputs.q is None else jnp.where(mask, outputs.q, MASKED_LOGIT),
    )
