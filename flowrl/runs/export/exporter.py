"""Makes a file that `load_policy` can run alone for each of a run's policies."""

from __future__ import annotations

import logging
import sys
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from flowrl.dataflow.failure import describe as describe_error
from flowrl.dataflow.resource import Resource
from flowrl.runs.export.policy_file import SUFFIX, PolicyFile
from flowrl.runs.saving.state import UnstorableError, encode

if TYPE_CHECKING:
    from flowrl.envs.factory import EnvFactory
    from flowrl.policies.policy import Policy
    from flowrl.policies.weights import Weights
    from flowrl.rollout.workers import RolloutWorkers

logger = logging.getLogger("flowrl")


class _Compiled(NamedTuple):
    """What is the same in all of a policy's files."""

    program: bytes
    takes_mask: bool
    recipe: Mapping[str, Any]


class PolicyExporter:
    """Exports each policy that a run's workers act with. Each kind of policy is compiled only once."""

    def __init__(self, resources: Mapping[str, Resource]) -> None:
        self._resources: list[Any] = list(resources.values())
        self._programs: dict[str, _Compiled | None] = {}

    def export(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Each policy's file name and env, by the policy's name, and the files."""
        if "flowrl.learning.learner" not in sys.modules:  # A plan without a learner must not load JAX for this.
            return {}, {}
        policies, files = {}, {}
        for name, kind, weights, workers, notes in self._policies():
            if (program := self._program(kind, weights, workers.env)) is not None:
                file = f"policies/{urllib.parse.quote(name, safe='')}{SUFFIX}"
                files[file] = _pack(name, kind, weights, program, workers)
                policies[name] = {"file": file, **_describe_env(workers), **notes}
        return policies, files

    def _policies(self) -> Iterator[tuple[str, Policy, Weights, RolloutWorkers, dict[str, Any]]]:
        from flowrl.learning.learner import Learner
        from flowrl.learning.store.policy_store import PolicyStore
        from flowrl.rollout.workers import RolloutWorkers
        from flowrl.runs.config.agents import fixed_seats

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

    def _program(self, kind: Policy, weights: Weights, env: EnvFactory) -> _Compiled | None:
        from flowrl.runs.export.program import compile_program
        from flowrl.runs.export.recipe import describe

        if kind.name not in self._programs:
            try:
                exported, takes_mask = compile_program(
                    kind, weights.params, weights.scales, global_state=env.global_state
                )
                self._programs[kind.name] = _Compiled(bytes(exported.serialize()), takes_mask, describe(kind))
            except Exception as error:  # A checkpoint without it still resumes, which matters more.
                logger.warning(
                    "%s cannot be exported, so eval and export will not have it: %s", kind.name, describe_error(error)
                )
                self._programs[kind.name] = None
        return self._programs[kind.name]


def _pack(name: str, policy: Policy, weights: Weights, compiled: _Compiled, workers: RolloutWorkers) -> bytes:
    import jax

    env, spaces = workers.env, policy.spaces
    file = PolicyFile(
        name=name,
        updates=weights.version,
        observation_space=env.own_spaces_behind(spaces).observation_space,
        action_space=spaces.action_space,
        network_observation_space=spaces.observation_space,
        observe_previous=env.observe_previous,
        global_state=env.global_state,
        takes_mask=compiled.takes_mask,
        needs_mask=compiled.takes_mask and _was_masked(policy, workers),
        recipe=compiled.recipe,
        params=weights.params,
        scales=weights.scales,
        level=policy.exploration.levels(env_steps=workers.env_steps, worker=0, num_workers=1, num_envs=1),
        initial_state=[leaf[0] for leaf in jax.tree.leaves(policy.model.initial_state(weights.params, 1))],
        program=compiled.program,
    )
    return file.to_bytes()


def _was_masked(kind: Policy, workers: RolloutWorkers) -> bool:
    """Whether the env's infos gave masks. It goes by kind, because a frozen policy makes no batches to show them."""
    store: Any = workers.policy
    if store is kind:
        return bool(workers._masked)
    return any(store.kind_of(name) is kind for name in workers._masked & store.roster.names)


def _describe_env(workers: RolloutWorkers) -> dict[str, Any]:
    """How `flowrl eval` can make the env again, as far as text can say it."""
    factory = workers.env
    name: str | None = factory.label
    if not hasattr(factory.maker, "id") and ":" not in factory.label:
        module, attribute = (getattr(factory.maker, key, "") for key in ("__module__", "__qualname__"))
        name = f"{module}:{attribute}" if attribute.isidentifier() and module != "__main__" else None
    given: dict[str, Mapping[str, Any]] = {"env_kwargs": factory.kwargs, "env_params": workers.env_params}
    kept = {group: {key: value for key, value in given[group].items() if _is_plain(value)} for group in given}
    stored = encode(kept, [])  # Plain JSON would hand the env lists for its tuples.
    if unstored := [key for group in given for key in given[group] if key not in kept[group]]:
        return {"env": None, **stored, "env_unstored": unstored}
    return {"env": name, **stored}


def _is_plain(value: Any) -> bool:
    """Whether a manifest can hold it by itself."""
    arrays: list[Any] = []
    try:
        encode(value, arrays)
    except UnstorableError:
        return False
    return not arrays
