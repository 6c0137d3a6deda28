"""Runs an exported policy. It needs JAX and NumPy, but not Ray, the env or the network's source."""

from __future__ import annotations

import json
import os
import pathlib
import zipfile
from typing import Any

import jax
import numpy as np

from flowrl.errors import ConfigError, suggest
from flowrl.policies import backend
from flowrl.policies.actions import ActionDecoder
from flowrl.runs import policy_file
from flowrl.runs.checkpoint import Checkpoint
from flowrl.runs.checkpoints import find_checkpoint


class ExportedPolicy:
    """A trained policy that takes an env's own observations, and returns its actions. See `load_policy`.

    Attributes:
        name: The policy's name in its plan.
        updates: How many updates had trained it.
        observation_space: Of one env.
        action_space: Of one env.
    """

    def __init__(self, archive: zipfile.ZipFile, seed: int | None) -> None:
        description = json.loads(archive.read(policy_file.DESCRIPTION))
        if (version := description["format_version"]) > policy_file.FORMAT_VERSION:
            raise ConfigError(
                f"{archive.filename} has format version {version}, and this flowrl reads "
                f"{policy_file.FORMAT_VERSION}; upgrade flowrl"
            )
        self.name: str = description["name"]
        self.updates: int = description["updates"]
        self.observation_space = policy_file.read_space(description["observation_space"], archive)
        self.action_space = policy_file.read_space(description["action_space"], archive)
        program = jax.export.deserialize(bytearray(archive.read(policy_file.PROGRAM)))
        self._act = jax.jit(program.call)
        self._constants = backend.to_cpu([policy_file.read_array(entry, archive) for entry in description["constants"]])
        self._initial_state = [policy_file.read_array(entry, archive) for entry in description["initial_state"]]
        self._obs_dtype = program.in_avals[len(self._constants)].dtype
        self._takes_mask: bool = description["takes_mask"]
        self._decoder = ActionDecoder(self.action_space)
        self._rng = np.random.default_rng(seed)
        self._state: list[Any] | None = None

    def act(self, obs: Any, *, sample: bool = False, mask: Any = None) -> Any:
        """The action for one observation, or the actions for a batch of them along a first axis.

        A recurrent policy remembers what it has seen, for each row, until `reset()`.

        Args:
            obs: As the env gave it.
            sample: Whether to explore as in training, rather than take the best action.
            mask: For Discrete actions, which are allowed.
        """
        shape = self.observation_space.shape or ()
        given = np.asarray(obs, self._obs_dtype)
        single = given.shape == shape
        if not single and (given.shape[1:] != shape or not len(given)):
            raise ValueError(f"obs must have the shape {shape}, or a batch axis before that, not {given.shape}")
        if not np.isfinite(given).all():
            raise ValueError("obs holds a NaN or an infinity")
        batch = given[None] if single else given
        keys = self._rng.integers(2**32, size=(len(batch), 2), dtype=np.uint32)
        greedy, explored, state = self._act(
            self._constants, batch, self._memory(len(batch)), self._masks(mask, len(batch)), keys
        )
        self._state = [np.array(leaf) for leaf in state]
        actions = self._decoder.decode(np.asarray(explored if sample else greedy))
        return actions[0] if single else actions

    def reset(self, rows: Any = None) -> None:
        """Makes a recurrent policy forget, as it must when an episode begins: in all rows, or in those given."""
        if rows is None or self._state is None:
            self._state = None
            return
        for current, initial in zip(self._state, self._initial_state, strict=True):
            current[rows] = initial

    def _memory(self, rows: int) -> list[Any]:
        if self._state is None:
            return [np.repeat(leaf[None], rows, axis=0) for leaf in self._initial_state]
        if self._state and len(self._state[0]) != rows:
            raise ValueError(f"the policy remembers {len(self._state[0])} rows, but got {rows}; call reset() first")
        return self._state

    def _masks(self, mask: Any, rows: int) -> list[Any]:
        if not self._takes_mask:
            if mask is not None:
                raise ValueError("this policy takes no action mask")
            return []
        shape = (rows, int(getattr(self.action_space, "n", 0)))
        allowed = np.ones(shape, bool) if mask is None else np.asarray(mask, bool)
        if allowed.shape not in (shape, shape[1:]) or not allowed.any(axis=-1).all():
            raise ValueError(f"mask must have {shape[1]} entries for each observation, and allow at least one action")
        return [np.broadcast_to(allowed, shape)]

    def __repr__(self) -> str:
        return f"ExportedPolicy({self.name!r}, {self.observation_space} -> {self.action_space}, updates={self.updates})"


def load_policy(path: str | os.PathLike[str], *, seed: int | None = None) -> ExportedPolicy:
    """Loads a file from `flowrl export`, or the policy in a run's folder or a checkpoint's.

    Nothing that the file names is imported, and nothing is unpickled.

    Args:
        path: The file or folder.
        seed: For `act(..., sample=True)`.
    """
    file = pathlib.Path(path)
    if file.is_dir():
        checkpoint = find_checkpoint(file)
        file = checkpoint.path / policy_entry(checkpoint, None)["file"]
    try:
        with zipfile.ZipFile(file) as archive:
            return ExportedPolicy(archive, seed)
    except ConfigError:
        raise
    except OSError as error:
        raise ConfigError(f"cannot read the policy {file}: {error.strerror}") from None
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"{file} is damaged, or is not an exported policy ({error})") from None


def policy_entry(checkpoint: Checkpoint, name: str | None) -> dict[str, Any]:
    """A checkpoint's file name and env for the named policy, or for its only one."""
    policies: dict[str, dict[str, Any]] = checkpoint.summary["policies"]
    if not policies:
        raise ConfigError(f"{checkpoint.path} holds no policy that rollout workers acted with")
    if name is None and len(policies) > 1:
        raise ConfigError(f"{checkpoint.path} holds several policies; choose one of {', '.join(policies)}")
    if name is not None and name not in policies:
        raise ConfigError(f"{checkpoint.path} has no policy {name!r}; {suggest(name, policies)}")
    return policies[name or next(iter(policies))]
