"""Frozen copies of any value, which compare exactly and say where they differ."""

from __future__ import annotations

import hashlib
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import cloudpickle
import numpy as np

from flowrl.batch import Batch
from flowrl.dataflow.resource import Resource

Fingerprint: TypeAlias = tuple[tuple[str, str], ...]
"""Each part of a value: its path, and some text that stands for its contents."""


def fingerprint(value: object, name: str) -> Fingerprint:
    """What `value` holds now. NaNs equal one another, and arrays must agree in dtype, shape and every bit."""
    return tuple(_describe(value, name, ()))


def difference(expected: Fingerprint, found: Fingerprint) -> str | None:
    """The first place where two fingerprints differ, in words."""
    before, after = dict(expected), dict(found)
    for path in (*before, *after):
        if before.get(path) != after.get(path):
            return f"{path} is {after.get(path, 'missing')[:200]} instead of {before.get(path, 'missing')[:200]}"
    return None


def _describe(value: object, path: str, within: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    kind = type(value).__name__
    parts: Iterable[tuple[str, object]]
    if id(value) in within:
        yield path, "a cycle"
        return
    if isinstance(value, Batch):
        extras = {"policy": value.policy, "origins": value.origins, "blocks": value.blocks}
        extras["env_steps"] = value.env_steps
        parts = ((f".{name}", part) for name, part in {**value.fields, **extras}.items())
    elif isinstance(value, Mapping):
        parts = sorted(((f"[{key!r}]", part) for key, part in value.items()), key=lambda pair: pair[0])
    elif isinstance(value, list | tuple | deque):
        names = [f".{name}" for name in getattr(value, "_fields", ())] or [f"[{i}]" for i in range(len(value))]
        parts, kind = zip(names, value, strict=True), f"{kind} of {len(value)}"
    elif (text := _leaf(value)) is not None:
        yield path, text
        return
    else:
        parts = ((f".{name}", part) for name, part in sorted(vars(value).items()))
    yield path, f"a {kind}"
    for suffix, part in parts:
        yield from _describe(part, path + suffix, (*within, id(value)))


def _leaf(value: object) -> str | None:
    if value is None or isinstance(value, int | float | complex | str | bytes | range | type | Resource):
        return repr(value)
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.size <= 8 or array.dtype == object:
            return f"{array.tolist()} ({array.dtype}{list(array.shape)})"
        return f"{array.dtype}{list(array.shape)} with the hash {_hash(array.tobytes())}"
    if getattr(value, "__dict__", None):
        return None
    try:
        return f"a {type(value).__name__} with the hash {_hash(cloudpickle.dumps(value))}"
    except (TypeError, pickle.PicklingError):
        return f"a {type(value).__name__}"


def _hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
