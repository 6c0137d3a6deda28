"""The format of an exported policy: a zip of a JSON description, a StableHLO program and raw arrays."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import gymnasium as gym

FORMAT_VERSION = 1
SUFFIX = ".flowrl"
DESCRIPTION = "policy.json"
PROGRAM = "act.jaxexport"


def array_name(index: int) -> str:
    return f"arrays/{index}"


def describe_array(value: Any, arrays: list[NDArray[Any]]) -> dict[str, Any]:
    """Adds an array to those to be written, and returns its entry in the description."""
    arrays.append(array := np.asarray(value))
    return {"index": len(arrays) - 1, "dtype": array.dtype.name, "shape": list(array.shape)}


def read_array(entry: Mapping[str, Any], archive: zipfile.ZipFile) -> NDArray[Any]:
    return np.frombuffer(archive.read(array_name(entry["index"])), np.dtype(entry["dtype"])).reshape(entry["shape"])


def describe_space(space: Any, arrays: list[NDArray[Any]]) -> dict[str, Any]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):  # As pairs, because JSON would turn a number that is a key into text.
        return {"kind": "Dict", "parts": [[key, describe_space(space[key], arrays)] for key in sorted(space.spaces)]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": [describe_space(part, arrays) for part in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.MultiDiscrete):
        sizes, start = describe_array(space.nvec, arrays), describe_array(space.start, arrays)
        return {"kind": "MultiDiscrete", "nvec": sizes, "start": start}
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": describe_array(space.low, arrays), "high": describe_array(space.high, arrays)}
    return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": np.dtype(space.dtype).name}


def read_space(entry: Mapping[str, Any], archive: zipfile.ZipFile) -> gym.Space[Any]:
    from gymnasium import spaces

    match entry["kind"]:
        case "Dict":
            return spaces.Dict({key: read_space(part, archive) for key, part in entry["parts"]})
        case "Tuple":
            return spaces.Tuple([read_space(part, archive) for part in entry["parts"]])
        case "MultiBinary":
            return spaces.MultiBinary(entry["n"])
        case "MultiDiscrete":
            sizes = read_array(entry["nvec"], archive)
            return spaces.MultiDiscrete(sizes, sizes.dtype.type, start=read_array(entry["start"], archive))
        case "Discrete":
            return spaces.Discrete(entry["n"], start=entry["start"], dtype=entry["dtype"])
    low, high = read_array(entry["low"], archive), read_array(entry["high"], archive)
    return spaces.Box(low, high, low.shape, low.dtype.type)
