"""The format of an exported policy: a zip of a JSON description, a StableHLO program and raw arrays."""

from __future__ import annotations

import dataclasses
import io
import json
import pathlib
import zipfile
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from flowrl.envs.spaces import Space
from flowrl.errors import ConfigError
from flowrl.policies.weights import Params, WeightArrays
from flowrl.runs.formats import refuse_newer
from flowrl.trees import Array, Tree

Json: TypeAlias = dict[str, Any]
"""An object in a description or a manifest."""

FORMAT_VERSION = 1
SUFFIX = ".flowrl"
DESCRIPTION = "policy.json"
PROGRAM = "act.jaxexport"

_PLAIN = {
    "name": str,
    "updates": int,
    "takes_mask": bool,
    "needs_mask": bool,
    "observe_previous": bool,
    "global_state": bool,
    "recipe": dict,
}
_SPACES = ("observation_space", "action_space", "network_observation_space")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyFile:
    """Everything in one file. The fields' names are the description's keys.

    Attributes:
        observation_space: The env's own.
        network_observation_space: The same, with what `observe_previous` and `global_state` add.
        takes_mask: Whether the program has an argument for an action mask.
        needs_mask: Whether the env's infos had masks in training, so that actions without one may be illegal.
        recipe: What the program was compiled from. See `flowrl.runs.export.recipe`.
        params: The network's arrays, by path.
        scales: The normalizers' shifts and scales.
        level: How much it explores, such as its epsilon.
        initial_state: The leaves of one row's recurrent state.
        program: As `jax.export` serializes it.
        source: Where it was read from, for messages. It is not stored.
    """

    name: str
    updates: int
    observation_space: Space
    action_space: Space
    network_observation_space: Space
    observe_previous: bool
    global_state: bool
    takes_mask: bool
    needs_mask: bool
    recipe: Json
    params: Params
    scales: Params
    level: NDArray[np.float32]
    initial_state: Sequence[Tree]
    program: bytes
    source: str = "memory"

    @property
    def weights(self) -> WeightArrays:
        return WeightArrays(dict(self.params), dict(self.scales))

    def to_bytes(self) -> bytes:
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            writer, fields = _Writer(archive), vars(self)
            description = {
                "format_version": FORMAT_VERSION,
                **{key: fields[key] for key in _PLAIN},
                **{key: writer.space(fields[key]) for key in _SPACES},
                "params": {path: writer.array(array) for path, array in self.params.items()},
                "scales": {name: writer.array(array) for name, array in self.scales.items()},
                "level": writer.array(self.level),
                "initial_state": [writer.array(leaf) for leaf in self.initial_state],
            }
            archive.writestr(DESCRIPTION, json.dumps(description, indent=1))
            archive.writestr(PROGRAM, self.program)
        return packed.getvalue()

    @classmethod
    def read(cls, path: pathlib.Path) -> PolicyFile:
        """Raises `ConfigError`, naming the file, unless it is a whole one."""
        try:
            return cls._read(path)
        except ConfigError:
            raise
        except OSError as error:
            raise ConfigError(f"cannot read the policy {path}: {error.strerror or error}") from None
        except Exception as error:  # zipfile, its decompressors and Gymnasium's spaces each have errors of their own.
            raise ConfigError(f"{path} is damaged, or is not an exported policy ({error})") from None

    @classmethod
    def _read(cls, path: pathlib.Path) -> PolicyFile:
        with zipfile.ZipFile(path) as archive:
            description, reader = json.loads(archive.read(DESCRIPTION)), _Reader(archive)
            refuse_newer(path, description["format_version"], FORMAT_VERSION)
            fields: Json = {key: description[key] for key in _PLAIN}
            if wrong := [key for key, kind in _PLAIN.items() if not isinstance(fields[key], kind)]:
                raise ValueError(f"its {wrong[0]} is {fields[wrong[0]]!r}")
            fields |= {key: reader.space(description[key]) for key in _SPACES}
            return cls(
                **fields,
                params={key: reader.array(entry) for key, entry in description["params"].items()},
                scales={key: reader.array(entry) for key, entry in description["scales"].items()},
                level=reader.array(description["level"]),
                initial_state=[reader.array(entry) for entry in description["initial_state"]],
                program=archive.read(PROGRAM),
                source=str(path),
            )


class _Writer:
    """Writes arrays to the archive, and returns their entries for the description."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._count = 0

    def array(self, value: Tree) -> Json:
        array, file = np.asarray(value), f"arrays/{self._count}"
        self._archive.writestr(file, array.tobytes())
        self._count += 1
        return {"file": file, "dtype": array.dtype.name, "shape": list(array.shape)}

    def space(self, space: Space) -> Json:
        if isinstance(space, spaces.Dict):  # As pairs, because JSON would turn a number that is a key into text.
            return {"kind": "Dict", "parts": [[key, self.space(space[key])] for key in sorted(space.spaces)]}
        if isinstance(space, spaces.Tuple):
            return {"kind": "Tuple", "parts": [self.space(part) for part in space.spaces]}
        if isinstance(space, spaces.MultiBinary):
            return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
        if isinstance(space, spaces.MultiDiscrete):
            return {"kind": "MultiDiscrete", "nvec": self.array(space.nvec), "start": self.array(space.start)}
        if isinstance(space, spaces.Box):
            return {"kind": "Box", "low": self.array(space.low), "high": self.array(space.high)}
        assert isinstance(space, spaces.Discrete)
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": np.dtype(space.dtype).name}


class _Reader:
    """The inverse of `_Writer`."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def array(self, entry: Json) -> Array:
        return np.frombuffer(self._archive.read(entry["file"]), np.dtype(entry["dtype"])).reshape(entry["shape"])

    def space(self, entry: Json) -> Space:
        match entry["kind"]:
            case "Dict":
                return spaces.Dict({key: self.space(part) for key, part in entry["parts"]})
            case "Tuple":
                return spaces.Tuple([self.space(part) for part in entry["parts"]])
            case "MultiBinary":
                return spaces.MultiBinary(entry["n"])
            case "MultiDiscrete":
                sizes = self.array(entry["nvec"])
                return spaces.MultiDiscrete(sizes, sizes.dtype.type, start=self.array(entry["start"]))
            case "Discrete":
                return spaces.Discrete(entry["n"], start=entry["start"], dtype=entry["dtype"])
            case "Box":
                low, high = self.array(entry["low"]), self.array(entry["high"])
                return spaces.Box(low, high, low.shape, low.dtype.type)
        raise ValueError(f"it has a space of the unknown kind {entry['kind']!r}")
