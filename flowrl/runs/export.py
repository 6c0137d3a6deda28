"""Compiles a policy, with its normalizers and encodings, into a file that `load_policy` can run alone."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import logging
import sys
import urllib.parse
import zipfile
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from flowrl.dataflow.resource import Resource
from flowrl.runs import policy_file

if TYPE_CHECKING:
    from flowrl.envs.factory import EnvFactory
    from flowrl.policies.policy import Policy
    from flowrl.policies.weights import Weights
    from flowrl.rollout.workers import RolloutWorkers

logger = logging.getLogger("flowrl")


class _Program(NamedTuple):
    """What is the same in all of a policy's files."""

    act: bytes
    takes_mask: bool


class PolicyExporter:
    """Exports each policy that a run's workers act with. Each kind of policy is compiled only once."""

    def __init__(self, resources: Mapping[str, Resource]) -> None:
        self._resources: list[Any] = list(resources.values())
        self._programs: dict[str, _Program | None] = {}

    def export(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Each policy's file name and env, by the policy's name, and the files."""
        if "flowrl.learning.learner" not in sys.modules:  # A plan without a learner must not load JAX for this.
            return {}, {}
        policies, files = {}, {}
        for name, kind, weights, workers, notes in self._policies():
            if (program := self._program(kind, weights, workers.env)) is not None:
                file = f"policies/{urllib.parse.quote(name, safe='')}{policy_file.SUFFIX}"
                files[file] = _pack(name, kind, weights, program, workers)
                policies[name] = {"file": file, **_describe_env(workers), **notes}
        return policies, files

    def _policies(self) -> Iterator[tuple[str, Policy, Weights, RolloutWorkers, dict[str, Any]]]:
        from flowrl.learning.learner import Learner
        from flowrl.learning.store import PolicyStore
        from flowrl.rollout.workers import RolloutWorkers
        from flowrl.runs.agents import fixed_seats

        acting = {id(one.policy): one for one in self._resources[::-1] if isinstance(one, RolloutWorkers)}
        for one in self._resources:
            if isinstance(one, Learner) and id(one.policy) in acting:
                yield one.policy.name, one.policy, one.weights(), acting[id(one.policy)], {}
            elif isinstance(one, PolicyStore) and (workers := acting.get(id(one))) is not None:
                roster = one.roster
                seating = fixed_seats(workers.match or one.match, workers.env.agent_spaces or (), roster)
                for name in (*roster.trainable, *roster.frozen):
                    seats = [str(agent) for agent, own in seating.items() if own == name]  # For `flowrl eval`.
                    if (kind := one.kind_of(name)) is not None:
                        yield name, kind, one.weights(name), workers, {"agents": seats}

    def _program(self, kind: Policy, weights: Weights, env: EnvFactory) -> _Program | None:
        if kind.name not in self._programs:
            try:
                with _without_source_locations():
                    self._programs[kind.name] = _compile(kind, weights, env)
            except Exception as error:  # A checkpoint without it still resumes, which matters more.
                logger.warning("%s cannot be exported, so eval and export will not have it: %r", kind.name, error)
                self._programs[kind.name] = None
        return self._programs[kind.name]


@contextlib.contextmanager
def _without_source_locations() -> Iterator[None]:
    """Keeps the paths of the user's files out of a program that they may hand to others."""
    import jax

    option = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, option)
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)


def _compile(policy: Policy, weights: Weights, env: EnvFactory) -> _Program:
    """Exports act(constants, obs, state, mask, keys) -> (greedy action, explored action, next state).

    `obs` is an array, or for a Dict or a Tuple the list of its leaves. The env's global state is left out,
    since only a critic reads it.
    """
    import jax
    import jax.numpy as jnp

    from flowrl.envs.games import STATE_KEY
    from flowrl.envs.spaces import LEAF_KINDS, map_space
    from flowrl.policies import network

    model, exploration = policy.model, policy.exploration
    constants, layout = jax.tree.flatten(_constants(policy, weights, 0))
    states, state_layout = jax.tree.flatten(model.initial_state(weights.params, 1))
    given = map_space(lambda leaf: leaf, policy.spaces.observation_space)
    left_out = {STATE_KEY: given.pop(STATE_KEY)} if env.global_state else {}
    leaves, obs_layout = jax.tree.flatten(given)
    one_array = isinstance(env.own_spaces_behind(policy.spaces)[0], LEAF_KINDS) and not env.observe_previous
    no_state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), left_out)

    def act_on_one(constants: Any, obs: Any, state: Any, mask: Any, key: Any, global_state: Any = no_state) -> Any:
        params, scales, level = jax.tree.unflatten(layout, constants)
        obs = jax.tree.unflatten(obs_layout, jax.tree.leaves(obs))
        if left_out:
            obs |= jax.tree.map(jnp.asarray, global_state)
        obs, state, mask = jax.tree.map(lambda leaf: leaf[None], (obs, state, mask))
        outputs = network.step(
            model.module(params),
            model.observe(obs, scales),
            state=jax.tree.unflatten(state_layout, state),
            is_first=jnp.zeros(1, bool),
            mask=model.mask(obs, mask[0] if mask else None),
        )
        explored, _ = exploration.explore(outputs, exploration.noise(outputs, jax.random.wrap_key_data(key)), level)
        return jax.tree.map(
            lambda leaf: leaf[0], (exploration.greedy(outputs), explored, jax.tree.leaves(outputs.state))
        )

    if left_out:
        blank = [np.zeros(leaf.shape, leaf.dtype) for leaf in leaves]
        others: Any = constants, blank, [leaf[0] for leaf in states], [], np.zeros(2, np.uint32)
        act_on_state = functools.partial(act_on_one, *jax.tree.map(jnp.asarray, others))
        if jax.export.export(jax.jit(act_on_state))(no_state).module_kept_var_idx:
            logger.warning(
                "%s's actions depend on %r, for which eval and exported files have only zeros; "
                "let only the network's value read it",
                policy.name,
                STATE_KEY,
            )
    (rows,) = jax.export.symbolic_shape("rows")

    def each_row(shape: Any, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *shape), jax.dtypes.canonicalize_dtype(dtype))

    def export(masks: list[jax.ShapeDtypeStruct]) -> bytes:
        # Mapped over single rows, so that the user's network never meets a batch size that is only a symbol.
        act = jax.jit(jax.vmap(act_on_one, in_axes=(None, 0, 0, 0, 0)))
        parts = [each_row(leaf.shape, leaf.dtype) for leaf in leaves]
        obs = parts[0] if one_array else parts
        state = [each_row(leaf.shape[1:], leaf.dtype) for leaf in states]
        return bytes(
            jax.export.export(act, platforms=["cpu"])(
                constants, obs, state, masks, each_row((2,), np.uint32)
            ).serialize()
        )

    if model.decoder.mask_size:
        try:
            return _Program(export([each_row((model.decoder.mask_size,), bool)]), takes_mask=True)
        except NotImplementedError:  # A distribution of the user's own may know no masks.
            pass
    return _Program(export([]), takes_mask=False)


def _constants(policy: Policy, weights: Weights, env_steps: int) -> Any:
    level = policy.exploration.levels(env_steps=env_steps, worker=0, num_workers=1, num_envs=1)
    return dict(weights.params), dict(weights.scales), level


def _pack(name: str, policy: Policy, weights: Weights, program: _Program, workers: RolloutWorkers) -> bytes:
    import jax

    constants = jax.tree.leaves(_constants(policy, weights, workers.env_steps))
    states = [leaf[0] for leaf in jax.tree.leaves(policy.model.initial_state(weights.params, 1))]
    arrays: list[Any] = []
    description = {
        "format_version": policy_file.FORMAT_VERSION,
        "name": name,
        "updates": weights.version,
        "takes_mask": program.takes_mask,
        "observe_previous": workers.env.observe_previous,
        "observation_space": policy_file.describe_space(workers.env.own_spaces_behind(policy.spaces)[0], arrays),
        "action_space": policy_file.describe_space(policy.spaces.action_space, arrays),
        "constants": [policy_file.describe_array(leaf, arrays) for leaf in constants],
        "initial_state": [policy_file.describe_array(leaf, arrays) for leaf in states],
    }
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(policy_file.DESCRIPTION, json.dumps(description, indent=1))
        archive.writestr(policy_file.PROGRAM, program.act)
        for index, array in enumerate(arrays):
            archive.writestr(policy_file.array_name(index), array.tobytes())
    return packed.getvalue()


def _describe_env(workers: RolloutWorkers) -> dict[str, Any]:
    """How `flowrl eval` can make the env again, as far as text can say it."""
    factory = workers.env
    name: str | None = factory.label
    if not hasattr(factory.maker, "id") and ":" not in factory.label:
        module, attribute = (getattr(factory.maker, key, "") for key in ("__module__", "__qualname__"))
        name = f"{module}:{attribute}" if attribute.isidentifier() and module != "__main__" else None
    given = {"env_kwargs": factory.kwargs, "env_params": workers.env_params}
    with contextlib.suppress(TypeError, ValueError):
        stored = json.loads(json.dumps(given))
        if _keys(stored) == _keys(given):  # JSON turns a number into text where it is a key.
            return {"env": name, **stored}
    return {"env": None, "env_kwargs": {}, "env_params": {}}


def _keys(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [*value, *_keys(list(value.values()))]
    return [key for part in value for key in _keys(part)] if isinstance(value, list | tuple) else []
