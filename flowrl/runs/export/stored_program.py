"""Runs an exported policy's program, and compiles it anew from the weights once JAX can no longer read it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np

from flowrl.errors import ConfigError
from flowrl.policies import backend
from flowrl.runs.export.policy_file import PolicyFile
from flowrl.trees import Tree

if TYPE_CHECKING:
    from flowrl.policies.network import Network

logger = logging.getLogger("flowrl")


class StoredProgram:
    """`(obs, state, masks, keys) -> (greedy action, explored action, next state)`, with the file's weights.

    Args:
        file: What to run.
        network: If given, the program is compiled from this, and the stored one is not used.

    Attributes:
        exported: The program that it runs.
    """

    def __init__(self, file: PolicyFile, network: Network | None) -> None:
        self._file = file
        self._constants = backend.to_cpu(jax.tree.leaves((file.weights, file.level)))
        self._trusted = False
        if network is not None:
            self._compile_anew(network, f"the policy {file.name!r} cannot run on that network")
            return
        try:
            self.exported = _load(file.program)
            self._act = _callable(self.exported)
        except Exception as error:  # JAX has no one error for a program that is too old or too new.
            self._fall_back(error)

    def __call__(self, *arguments: Tree) -> Tree:
        try:
            result = self._act(self._constants, *arguments)
        except Exception as error:  # Some programs are refused only when they are first compiled.
            if self._trusted:
                raise
            self._fall_back(error)
            with self._naming_damage():
                result = self._act(self._constants, *arguments)
        self._trusted = True
        return result

    def _fall_back(self, error: Exception) -> None:
        reason = str(error).partition("\n")[0]
        with self._naming_damage():
            problem = (
                f"the policy {self._file.name!r} in {self._file.source} was exported with JAX "
                f"{self._file.recipe['jax']}, and JAX {jax.__version__} cannot run its program ({reason})"
            )
            self._compile_anew(None, problem)
        logger.warning("%s; it was compiled anew from its weights", problem)

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        """Around work that runs no code of the user's, so that only the file can be at fault."""
        try:
            yield
        except ConfigError:
            raise
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise ConfigError(f"{self._file.source} is damaged: its parts do not fit together ({reason})") from error

    def _compile_anew(self, network: Network | None, problem: str) -> None:
        # These load Flax, which a stored program does without.
        from flowrl.runs.export.program import compile_program
        from flowrl.runs.export.recipe import rebuild

        file = self._file
        try:
            policy = rebuild(file, network)
        except ConfigError as error:
            raise ConfigError(f"{problem}: {error}") from error
        program = compile_program(policy, file.weights, global_state=file.global_state)
        self.exported, self._act, self._trusted = program.exported, _callable(program.exported), True


def _load(program: bytes) -> jax.export.Exported:
    with jax.enable_x64(True):  # Or the dtypes of a program from JAX's 64-bit mode would be misread.
        return jax.export.deserialize(bytearray(program))


def _callable(exported: jax.export.Exported) -> Callable[..., Tree]:
    """Runs a program with the dtypes that it was made for, whether or not this process is in 64-bit mode."""
    call, dtypes = jax.jit(exported.call), [aval.dtype for aval in exported.in_avals]
    has_64_bits = any(aval.dtype.itemsize == 8 for aval in (*exported.in_avals, *exported.out_avals))

    def run(*arguments: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(arguments)
        with jax.enable_x64(has_64_bits):
            cast = [one if one.dtype == dtype else one.astype(dtype) for one, dtype in zip(leaves, dtypes, strict=True)]
            return jax.tree.map(np.asarray, call(*jax.tree.unflatten(structure, cast)))

    return run
