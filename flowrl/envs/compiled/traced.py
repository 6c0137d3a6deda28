"""A compiled env's two functions, checked against its spaces and given fixed dtypes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import MultiBinary

from flowrl.envs.compiled import parameters
from flowrl.envs.compiled.casts import Cast, Lost, lost_in
from flowrl.envs.compiled.parameters import Parameters
from flowrl.envs.compiled.protocol import JaxEnv
from flowrl.envs.compiled.purity import call_purely
from flowrl.envs.compiled.tracing_errors import explained
from flowrl.envs.mask_method import METHOD
from flowrl.envs.masks import MASK_KEY, Choices
from flowrl.envs.notices import EnvContractError
from flowrl.envs.spaces import LeafSpace, Space, map_space, misfits
from flowrl.trees import Tree, map_named_leaves

_RETURNED = {"reset": ("state", "obs"), "step": ("state", "obs", "reward", "terminated", "info")}
_KEEP_THE_STATE = "a compiled loop needs the state to keep its structure and shapes"
_MOST_PROMOTIONS = 8


class Step(NamedTuple):
    """What one step of one env gives. The reward is a float32 number, and `terminated` a boolean."""

    state: Tree
    obs: Tree
    reward: jax.Array
    terminated: jax.Array
    info: dict[str, Tree]
    lost: Lost


class TracedEnv:
    """One env's `reset` and `step` as functions of its parameters. Making one traces them, and computes nothing.

    Attributes:
        parameters: The first argument of both, as the env's attributes stand.
        shapes: Of what a step gives.

    Raises:
        EnvContractError: One of them cannot be traced, or returns something that does not fit.
    """

    def __init__(self, env: JaxEnv, label: str) -> None:
        self._env, self._label = env, label
        self._trace()

    def reset(self, parameters: Parameters, key: jax.Array) -> tuple[Tree, Tree, Lost]:
        """The first state and observation, and what the observation's casts changed."""
        state, obs, lost = self._reset(parameters, key)
        return self.as_state(state), obs, lost

    def step(self, parameters: Parameters, key: jax.Array, state: Tree, action: Tree) -> Step:
        step: Step = self._step(parameters, key, state, action)
        return step._replace(state=self.as_state(step.state))

    def as_state(self, state: Tree) -> Tree:
        """A state, or many, in the dtypes that hold both what `reset` and what `step` gives."""
        return jax.tree.map(lambda leaf, like: _cast(leaf, like.dtype), state, self.shapes.state)

    def set_attribute(self, name: str, value: object) -> bool:
        """Returns whether it was traced anew, so that any code that was compiled with it is out of date."""
        if retraces := parameters.set_attribute(self._env, name, value):
            self._trace()
        else:
            self.parameters = parameters.parameters_of(self._env, self._label)
        return retraces

    def _trace(self) -> None:
        try:
            self._find_shapes()
        except EnvContractError as error:  # JAX has added a note on its own frames, which messages would repeat.
            raise EnvContractError(error.problem, error.remedy) from error.__cause__
        self._refuse_unread_masks()

    def _refuse_unread_masks(self) -> None:
        """Python envs may give theirs in two more places, but here a first observation has no info or state."""
        env = self._env
        choices = Choices(env.observation_space, env.action_space)
        unread = f"info[{MASK_KEY!r}]" if MASK_KEY in self.shapes.info else hasattr(env, METHOD) and f"{METHOD}()"
        if unread and choices.sizes and not choices.in_observation:
            raise EnvContractError(
                f"{self._label}: a compiled env's mask is not read from {unread}",
                f"make the observation a Dict, and put the mask under its key {MASK_KEY!r}",
            )

    def _find_shapes(self) -> None:
        self.parameters = parameters.parameters_of(self._env, self._label)
        # New functions, so that JAX forgets the old constants. It keeps their traces, which are slow for physics.
        self._reset = jax.jit(lambda *arguments: self._checked_reset(*arguments))
        self._step = jax.jit(lambda *arguments: self._checked_step(*arguments))
        key = jax.eval_shape(as_key, np.zeros(2, np.uint32))
        action = map_space(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype_of(leaf)), self._env.action_space)
        state = _widened(*[jax.eval_shape(self._reset, self.parameters, key)[0]] * 2)
        for _ in range(_MOST_PROMOTIONS):  # A count that begins as the integer 0 may go on as a float.
            step = jax.eval_shape(self._step, self.parameters, key, state, action)
            if state == (state := _widened(state, step.state)):
                break
        self.shapes: Step = step._replace(state=state)

    def _checked_reset(self, values: Parameters, key: jax.Array) -> tuple[Tree, Tree, Lost]:
        state, obs = self._call("reset", values, lambda env: env.reset(key))
        return self._arrays("reset", "state", state), *self._observation("reset", obs)

    def _checked_step(self, values: Parameters, key: jax.Array, before: Tree, action: Tree) -> Step:
        def step(env: JaxEnv) -> Tree:
            return env.step(
                key, jax.tree.map(lambda leaf: leaf, before), action
            )  # It may write to a dict in the state.

        state, obs, reward, terminated, info = self._call("step", values, step)
        state = self._arrays("step", "state", state)
        if problem := _change_of_form(before, state):
            raise EnvContractError(f"{self._label}: {problem}", _KEEP_THE_STATE)
        if not isinstance(info, Mapping):
            raise EnvContractError(
                f"{self._label}: step() returned a {type(info).__name__} as its info", "return a dict"
            )
        reward, terminated = self._number("reward", reward), self._number("terminated", terminated)
        (obs, lost), info = self._observation("step", obs), self._arrays("step", "info", dict(info))
        if jnp.issubdtype(terminated.dtype, jnp.floating):  # As in Python envs, any whole number but 0 means true.
            lost |= lost_in(Cast("step", "terminated", "it must be a bool"), terminated, np.dtype(bool))
        return Step(state, obs, reward.astype(jnp.float32), terminated.astype(bool), info, lost)

    def _call(self, method: str, values: Parameters, call: Callable[[JaxEnv], Tree]) -> tuple[Tree, ...]:
        env = parameters.with_parameters(self._env, values)
        function, parts = f"{self._label}: {method}()", _RETURNED[method]
        returned = call_purely(env, explained(function)(lambda: call(env)), function)
        if not isinstance(returned, tuple) or len(returned) != len(parts):
            got = f"{len(returned)} values" if isinstance(returned, tuple) else "no tuple"
            raise EnvContractError(f"{self._label}: {method}() returned {got}", f"return ({', '.join(parts)})")
        return returned

    def _arrays(self, method: str, name: str, tree: Tree) -> Tree:
        def as_array(path: tuple[object, ...], leaf: Tree) -> jax.Array:
            if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
                where = name + jax.tree_util.keystr(path)
                raise EnvContractError(
                    f"{self._label}: {method}() returned a {type(leaf).__name__} as {where}",
                    "use numbers and arrays, in dicts, tuples, NamedTuples or registered dataclasses",
                )
            return jnp.asarray(leaf)

        return jax.tree.map_with_path(as_array, tree)

    def _number(self, name: str, value: Tree) -> jax.Array:
        array = self._arrays("step", name, value)
        if not isinstance(array, jax.Array) or array.size != 1:
            got = f"the shape {array.shape}" if isinstance(array, jax.Array) else f"a {type(value).__name__}"
            raise EnvContractError(f"{self._label}: step() returned {got} for {name}", "return one number")
        return array.reshape(())

    def _observation(self, method: str, obs: Tree) -> tuple[Tree, Lost]:
        lost: Lost = {}
        space, fault = self._env.observation_space, f"{self._label}: in what {method}() returned,"
        for _, misfit in misfits(space, _with_arrays(space, obs)):
            raise EnvContractError(f"{fault} {misfit}")

        def cast(path: str, leaf: LeafSpace, value: jax.Array) -> jax.Array:
            if np.dtype(leaf.dtype).kind in "iu" and value.dtype.kind == "f" and not isinstance(leaf, MultiBinary):
                raise EnvContractError(f"{fault} {path} holds floats, but its space is {leaf}", "give it integers")
            dtype = dtype_of(leaf)
            needed = f"a cast to its space's {dtype} would change that. The space is {leaf}"
            lost.update(lost_in(Cast(method, path, needed), value, dtype))
            return _cast(value, dtype)

        paths = map_named_leaves(lambda path, _: path, map_space(lambda leaf: leaf, space), "obs")
        return map_space(lambda leaf, path, value: cast(path, leaf, jnp.asarray(value)), space, paths, obs), lost


def as_key(bits: Tree) -> jax.Array:
    """The random keys that pairs of uint32 stand for."""
    key: jax.Array = jax.random.wrap_key_data(bits, impl="threefry2x32")
    return key


def dtype_of(space: Space) -> np.dtype:
    """A leaf's dtype in compiled code, which has 32 bits for the space's 64."""
    return np.dtype(jax.dtypes.canonicalize_dtype(space.dtype))


def _with_arrays(space: Space, obs: Tree) -> Tree:
    """Lists of traced numbers become arrays, as far as the value has the space's structure."""
    try:
        return map_space(lambda _, leaf: jnp.asarray(leaf), space, obs)
    except (KeyError, IndexError, TypeError, ValueError):
        return obs


def _cast(leaf: jax.Array, dtype: np.dtype) -> jax.Array:
    """A random key stays as it is. Any other array also loses its weak type, which would change in a loop."""
    return leaf if jnp.issubdtype(dtype, jax.dtypes.prng_key) else jax.lax.convert_element_type(leaf, dtype)


def _widened(state: Tree, other: Tree) -> Tree:
    def widen(one: jax.ShapeDtypeStruct, two: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(one.shape, one.dtype if one.dtype == two.dtype else jnp.result_type(one, two))

    return jax.tree.map(widen, state, other)


def _change_of_form(before: Tree, after: Tree) -> str | None:
    old, new = ({jax.tree_util.keystr(at): leaf for at, leaf in jax.tree.leaves_with_path(s)} for s in (before, after))
    for path in sorted(old.keys() ^ new.keys()):
        return f"state{path} is only in what {'reset' if path in old else 'step'}() returns"
    for path, leaf in old.items():
        if leaf.shape != new[path].shape:
            return f"state{path} has the shape {leaf.shape} after reset(), but {new[path].shape} after step()"
    if jax.tree.structure(before) != jax.tree.structure(after):  # type: ignore[operator]
        return (
            f"the state is a {jax.tree.structure(before)} after reset(), but a {jax.tree.structure(after)} after step()"
        )
    return None
