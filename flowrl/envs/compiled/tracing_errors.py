"""Says in an env's own terms why JAX could not trace it."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterator

import jax

from flowrl.dataflow.failure import is_users
from flowrl.envs.notices import EnvContractError

_JAX = os.path.dirname(jax.__file__) + os.sep
_TRACED = "the key, the state, the action and the env's float attributes are traced"
_CAUSES: tuple[tuple[type[Exception], str, str], ...] = (
    (
        jax.errors.TracerBoolConversionError,
        "a Python if, while, and, or or not depends on a traced value",
        f"{_TRACED}, so use jnp.where, &, | and ~",
    ),
    (
        jax.errors.TracerArrayConversionError,
        "a traced value is given to NumPy, or indexes a NumPy array",
        f"{_TRACED}, so use jax.numpy",
    ),
    (
        jax.errors.TracerIntegerConversionError,
        "a traced value indexes a list, or is the length of a loop",
        f"{_TRACED}, so index a jnp array, and loop with jax.lax.fori_loop",
    ),
    (
        jax.errors.NonConcreteBooleanIndexError,
        "indexing by a traced mask would give an array whose shape depends on its values",
        "keep the shape, with jnp.where",
    ),
    (
        jax.errors.ConcretizationTypeError,
        "a traced value is needed as a Python number, as for int(), float(), math or a shape",
        f"{_TRACED}, so use jax.numpy and .astype(), and give a size as an int attribute",
    ),
)


@contextlib.contextmanager
def explained(function: str) -> Iterator[None]:
    """Turns any error into an `EnvContractError` that names the function, the cause and the line."""
    try:
        yield
    except Exception as error:
        frames = [at for at in traceback.extract_tb(error.__traceback__) if not at.filename.startswith(_JAX)]
        own = [at for at in frames if is_users(at.filename)] or frames
        where = f" ({own[-1].filename}, line {own[-1].lineno}: {own[-1].line})"
        for kind, cause, remedy in _CAUSES:
            if isinstance(error, kind):
                raise EnvContractError(f"{function} cannot be compiled, because {cause}{where}", remedy) from None
        summary = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise EnvContractError(f"{function} raised {summary}{where}") from error
