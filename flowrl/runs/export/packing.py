"""Makes a file that `load_policy` can run alone for each of a trainer's policies."""

from __future__ import annotations

import logging
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from flowrl.dataflow.failure import describe as describe_error
from flowrl.datasets.logged import LoggedData
from flowrl.envs.spaces import Space
from flowrl.learning.store.policy_store import PolicyStore
from flowrl.learning.trainer import Trainer
from flowrl.policies.policy import Policy
from flowrl.policies.weights import Weights
from flowrl.rollout.group import WorkerGroup
from flowrl.rollout.workers import RolloutWorkers
from flowrl.runs.config.agents import fixed_seats
from flowrl.runs.export.policy_file import SUFFIX, Json, PolicyFile
from flowrl.runs.export.program import compile_program
from flowrl.runs.export.recipe import describe
from flowrl.runs.saving.state import UnstorableError, encode

logger = logging.getLogger("flowrl")

_NO_ENV: Json = {"env": None, **encode({"env_kwargs": {}, "env_params": {}}, []), "no_env": True}


class Compiled(NamedTuple):
    """What is the same in the files of all policies of one kind."""

    program: bytes
    takes_mask: bool
    recipe: Json


class _Seen(NamedTuple):
    """What a policy was given in its run, which the file must ask for or add."""

    observation_space: Space
    observe_previous: bool
    masked: bool
    global_state: bool = False
    env_steps: int = 0


def pack_policies(
    trainer: Trainer, workers: WorkerGroup | None, logged: LoggedData | None, programs: dict[str, Compiled | None]
) -> Iterator[tuple[str, Json, bytes]]:
    """Each policy's name, its entry in a manifest, and its file. `programs` keeps what was compiled, by kind.

    It needs the workers that act with the policies, the dataset that they learn from, or both.
    """
    assert workers is None or isinstance(workers, RolloutWorkers)
    env, fixed = _NO_ENV if workers is None else _describe_env(workers), None
    if workers is not None and isinstance(store := workers.policy, PolicyStore):
        fixed = fixed_seats(workers.match or store.match, workers.env.agent_spaces or (), store.roster)
    for name, kind in trainer.named_policies().items():
        assert isinstance(kind, Policy)
        weights, seen = trainer.weights_for(name), _seen_by(kind, workers, logged)
        if kind.name not in programs:
            programs[kind.name] = _compile(kind, weights, seen)
        if (compiled := programs[kind.name]) is not None:
            entry = {"file": f"policies/{urllib.parse.quote(name, safe='')}{SUFFIX}", **env}
            if fixed is not None:  # For `flowrl eval`.
                entry["agents"] = [str(agent) for agent, own in fixed.items() if own == name]
            yield name, entry, _pack(name, kind, weights, compiled, seen)


def _seen_by(kind: Policy, workers: RolloutWorkers | None, logged: LoggedData | None) -> _Seen:
    if workers is None:
        assert logged is not None
        return _Seen(logged.own_spaces.observation_space, logged.observe_previous, logged.masked)
    env, masked = workers.env, _was_masked(kind, workers) or (logged is not None and logged.masked)
    own = env.own_spaces_behind(kind.spaces).observation_space
    return _Seen(own, env.observe_previous, masked, env.global_state, workers.env_steps)


def _compile(kind: Policy, weights: Weights, seen: _Seen) -> Compiled | None:
    try:
        exported, takes_mask = compile_program(kind, weights.arrays(), global_state=seen.global_state)
        return Compiled(bytes(exported.serialize()), takes_mask, describe(kind))
    except Exception as error:  # A checkpoint without it still resumes, which matters more.
        reason = describe_error(error)
        logger.warning("%s cannot be exported, so eval and export will not have it: %s", kind.name, reason)
        return None


def _pack(name: str, policy: Policy, weights: Weights, compiled: Compiled, seen: _Seen) -> bytes:
    spaces = policy.spaces
    file = PolicyFile(
        name=name,
        updates=weights.version,
        observation_space=seen.observation_space,
        action_space=spaces.action_space,
        network_observation_space=spaces.observation_space,
        observe_previous=seen.observe_previous,
        global_state=seen.global_state,
        takes_mask=compiled.takes_mask,
        needs_mask=compiled.takes_mask and seen.masked,
        recipe=compiled.recipe,
        params=weights.params,
        scales=weights.scales,
        level=policy.exploration.levels(env_steps=seen.env_steps, worker=0, num_workers=1, num_envs=1),
        initial_state=[leaf[0] for leaf in jax.tree.leaves(policy.model.initial_state(weights.params, 1))],
        program=compiled.program,
    )
    return file.to_bytes()


def _was_masked(kind: Policy, workers: RolloutWorkers) -> bool:
    """Whether the env's infos gave masks. It goes by kind, because a frozen policy makes no batches to show them."""
    store, masked = workers.policy, workers.masked_policies
    if not isinstance(store, PolicyStore):
        return bool(masked)
    return any(store.kind_of(name) is kind for name in masked & store.roster.names)


def _describe_env(workers: RolloutWorkers) -> Json:
    """How `flowrl eval` can make the env again, as far as text can say it."""
    factory = workers.env
    name: str | None = factory.label
    if not hasattr(factory.maker, "id") and ":" not in factory.label:
        module, attribute = (getattr(factory.maker, key, "") for key in ("__module__", "__qualname__"))
        name = f"{module}:{attribute}" if attribute.isidentifier() and module != "__main__" else None
    given: dict[str, Mapping[str, object]] = {"env_kwargs": factory.kwargs, "env_params": workers.env_params}
    kept = {group: {key: value for key, value in given[group].items() if _is_plain(value)} for group in given}
    stored = encode(kept, [])  # Plain JSON would hand the env lists for its tuples.
    if factory.wrappers:
        stored["env_wrappers"] = [wrapper.path for wrapper in factory.wrappers]
    if unstored := [key for group in given for key in given[group] if key not in kept[group]]:
        return {"env": None, **stored, "env_unstored": unstored}
    return {"env": name, **stored}


def _is_plain(value: object) -> bool:
    """Whether a manifest can hold it by itself."""
    arrays: list[Any] = []
    try:
        encode(value, arrays)
    except UnstorableError:
        return False
    return not arrays
