"""Runs a compiled env's fragments on some devices, and makes batches and episodes of them."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping

import jax
import numpy as np

from flowrl.batch import Batch, Origin
from flowrl.device_batch import DeviceBatch
from flowrl.envs.compiled.gymnasium_view import GymnasiumView
from flowrl.envs.notices import EnvContractError
from flowrl.errors import ConfigError, suggest
from flowrl.policies import backend
from flowrl.policies.functions import PolicyFunctions
from flowrl.policies.policy import Policy
from flowrl.rollout.context import WorkerContext
from flowrl.rollout.episodes import Episode, EpisodeTracker
from flowrl.rollout.group import Fragments
from flowrl.rollout.sampler import Sampler
from flowrl.rollout.samplers.compiled.faults import first_fault
from flowrl.rollout.samplers.compiled.fragment import Carry, Fragment, Rollout
from flowrl.rollout.samplers.compiled.placement import place_envs
from flowrl.rollout.single_policy import SinglePolicy
from flowrl.trees import Array, Tree, map_leaves

PLAYED_STEPS = 16
"""`play` takes this many steps, or else one, so that it is compiled for two lengths only."""

_LEVEL = "xla_backend_optimization_level"
_SMALL_KERNELS = {_LEVEL: 1}
"""A step is many small kernels. On a CPU, optimizing them further doubles the compile time and gains nothing."""

_OUTCOMES = ("reward", "terminated", "truncated", "valid", "is_first")
"""The small fields, which the host needs for episodes and counts."""


class CompiledSampler(Sampler):
    """Acts and steps for a whole fragment in one compiled call."""

    def __init__(self, context: WorkerContext, policy: SinglePolicy) -> None:
        self._context, self._policy, spec = context, policy, context.spec
        view = spec.env.make_single(context.index, 0)
        assert isinstance(view, GymnasiumView)
        assert isinstance(spec.policy, Policy)
        self._env = view.traced
        self._functions = PolicyFunctions(spec.policy.model, spec.policy.exploration)
        self._place = place_envs(spec.num_envs, spec.policy.model, spec.num_devices)
        self._carry: Carry | None = None
        self._rows_made = 0
        given = self._env.shapes.info
        for key in sorted({*spec.info_keys, *spec.env.info_fields.shapes} - given.keys()):
            notices = spec.env.notices(context.index, 0)
            notices.warn(f"info {key}", f"its steps have no info[{key!r}]", f"Of its keys, {suggest(key, given)}")

    def start(self) -> None:
        spec, place = self._context.spec, self._place
        rollout = Rollout(self._env, spec.env, self._functions, spec.num_envs, spec.info_keys, place.is_host)
        made = Fragment(place.by_column, place.by_column, place.by_column, place.whole)  # type: ignore[arg-type]
        self._first = jax.jit(rollout.first, out_shardings=place.by_env, compiler_options=backend.RUN_ONCE)
        self._fragment = jax.jit(
            rollout.fragment,
            static_argnums=(5, 6),
            out_shardings=(place.by_env, made),
            compiler_options=_SMALL_KERNELS
            if place.is_host and _LEVEL not in os.environ.get("XLA_FLAGS", "")
            else None,
        )
        self._parameters = jax.device_put(self._env.parameters, place.whole)

    def reset(self, seed: int) -> None:
        self._seed, self._calls = seed, 0
        self._tracker = EpisodeTracker(self._context.index, self._context.spec.num_envs)
        self._carry, lost = self._first(self._parameters, self._next_key())
        for cast, values in jax.device_get(lost).items():
            for env in np.flatnonzero(values):
                where = f"in env {env} of worker {self._context.index}"
                raise EnvContractError(f"{self._context.spec.env.label}: {where}, {cast.problem(values[env])}")

    def sample(self, length: int) -> Fragments:
        first_row, context = self._rows_made, self._context
        fragment, outcomes, episodes = self._run(length, greedy=False)
        envs, steps = range(context.spec.num_envs), int(np.count_nonzero(outcomes["valid"]))
        origin = Origin(context.index, context.restart, envs, first_row, self._policy.weights.version)
        if self._place.is_host:  # NumPy then shares the arrays' memory.
            batch = Batch.unchecked(map_leaves(np.asarray, fragment.fields), self._policy.name, (origin,), 1, steps)
        else:
            batch = DeviceBatch.of(fragment.fields, outcomes, self._policy.name, (origin,), steps)
        return Fragments([batch], steps, episodes)

    def play(self, steps: int, *, greedy: bool) -> list[Episode]:
        return self._run(PLAYED_STEPS if steps >= PLAYED_STEPS else 1, greedy=greedy)[2]

    def unfinished(self) -> list[Episode]:
        return self._tracker.unfinished()

    def set_env_params(self, params: Mapping[str, object]) -> None:
        form = _shapes(self._env.shapes.state)
        retraced = [name for name, value in params.items() if self._env.set_attribute(name, value)]
        if self._carry is not None and _shapes(self._env.shapes.state) != form:
            raise ConfigError(
                f"set_env_params: {', '.join(retraced)} would change the shapes of the state of "
                f"{self._context.spec.env!r} while its episodes are going on; give the state one shape for all values"
            )
        if retraced:
            self.start()
        self._parameters = jax.device_put(self._env.parameters, self._place.whole)

    def close(self) -> None:
        self._carry = None

    def _next_key(self) -> Array:
        self._calls += 1
        return np.array([self._seed, self._calls], np.uint32)

    def _run(self, length: int, *, greedy: bool) -> tuple[Fragment, dict[str, Array], list[Episode]]:
        policy, env = self._policy, self._context.spec.env
        self._carry, fragment = self._fragment(
            policy.weights.arrays(), self._parameters, self._carry, self._next_key(), policy.levels, length, greedy
        )
        fetch = functools.partial(map_leaves, np.asarray) if self._place.is_host else jax.device_get
        sound, infos, outcomes = fetch(
            (fragment.sound, fragment.infos, {name: fragment.fields[name] for name in _OUTCOMES})
        )
        if not sound:
            (fields, lost), worker = jax.device_get((fragment.fields, fragment.lost)), self._context.index
            if fault := first_fault(fields, lost, env.spaces, env.label, worker, self._rows_made):
                raise fault
        self._rows_made += length
        ended = outcomes["terminated"] | outcomes["truncated"]
        for at in zip(*np.nonzero(ended), strict=True) if infos else ():
            self._tracker.infos[at[1]].append(jax.tree.map(lambda leaf, at=at: leaf[at].copy(), infos))
        rewards = outcomes["reward"].astype(np.float64)
        return fragment, outcomes, self._tracker.update(rewards, ended, outcomes["valid"], np.zeros_like(ended))


def _shapes(tree: Tree) -> Tree:
    return [(path, leaf.shape) for path, leaf in jax.tree.leaves_with_path(tree)]
