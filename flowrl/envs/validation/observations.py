"""Checks an env's observations against its space, before they are written to an array of that space."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np

from flowrl.envs.layout import Array, misfits
from flowrl.envs.notices import EnvContractError, Notices
from flowrl.envs.spaces import leaf_spaces, map_space
from flowrl.envs.validation.faults import bounds
from flowrl.envs.validation.returned import as_numbers
from flowrl.errors import quoted
from flowrl.trees import Tree, named_leaves

_Fit: TypeAlias = Callable[[Tree, str], Tree]


class ObservationCheck:
    """Lets through whatever an array of the space can hold without loss. Rounding a float is no loss.

    Args:
        space: Of one observation.
        notices: Takes the warnings.
        rows: The leading axes of the values, for a vector env's.
        name: What messages call an observation.

    Attributes:
        fit: `fit(value, source)` returns the value with the space's keys and shapes, or raises
            `EnvContractError`. `source` says where it came from, such as `step()`.
        has_choices: Whether `check_ranges` has anything to check.
    """

    def __init__(self, space: gym.Space[Any], notices: Notices, rows: tuple[int, ...] = (), name: str = "obs") -> None:
        self._space, self._notices, self._rows = space, notices, rows
        self.fit = self._fit_for(space, name)
        self._bounds = [
            None if isinstance(leaf, gym.spaces.Box) else (path, leaf, *bounds(leaf))
            for path, leaf in leaf_spaces(space, name)
        ]
        self.has_choices = any(self._bounds)

    def check_ranges(self, obs: Tree, source: str, terminated: Sequence[bool] | Array | bool = False) -> None:
        """Takes a fitting observation or a batch of them, and raises for a discrete value that its space lacks.

        The network would see all such values alike. Nothing is learned from the last observation of an episode
        that has `terminated`, and a MultiBinary's entries reach the network as they are, so those only warn.
        """
        leaves = named_leaves(map_space(lambda _, leaf: np.asarray(leaf), self._space, obs))
        for bounded, (_, values) in zip(self._bounds, leaves, strict=True):
            if bounded is None:
                continue
            path, space, low, high = bounded
            if not np.count_nonzero(outside := (values < low) | (values > high)):
                continue
            wrong = np.reshape(outside, (-1, math.prod(space.shape))).any(axis=1)
            harmful = wrong & ~np.asarray(terminated, bool) & (not isinstance(space, gym.spaces.MultiBinary))
            value = values.reshape(-1, *space.shape)[(harmful if harmful.any() else wrong).argmax()]
            problem = f"{path} from {source} is {quoted(value.tolist())}, outside the range of its space, {space}"
            if harmful.any():
                raise EnvContractError(f"{problem}; widen the space, or set its start")
            self._notices.warn(f"{path} range", problem, "Training is not affected, but widen the space.")

    def _fit_for(self, space: gym.Space[Any], path: str) -> _Fit:
        if isinstance(space, gym.spaces.Dict):
            return self._fit_for_dict(space, path)
        if isinstance(space, gym.spaces.Tuple):
            return self._fit_for_tuple(space, path)
        return _Leaf(space, path, self._rows).fit

    def _fit_for_dict(self, space: gym.spaces.Dict, path: str) -> _Fit:
        parts = {key: self._fit_for(part, f"{path}/{key}") for key, part in space.spaces.items()}

        def fit(value: Tree, source: str) -> Tree:
            if type(value) is not dict or value.keys() != parts.keys():
                if not isinstance(value, Mapping) or any(key not in value for key in parts):
                    raise self._misfit(space, value, path, source)
                if extra := ", ".join(sorted(repr(key) for key in value if key not in parts)):
                    problem = f"{path} from {source} has keys that its space lacks: {extra}"
                    self._notices.warn(f"{path} keys", problem, "The policy never sees them; add them to the space.")
            return {key: part(value[key], source) for key, part in parts.items()}

        return fit

    def _fit_for_tuple(self, space: gym.spaces.Tuple[Any], path: str) -> _Fit:
        parts = [self._fit_for(part, f"{path}/{index}") for index, part in enumerate(space.spaces)]

        def fit(value: Tree, source: str) -> Tree:
            is_sequence = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)
            if not is_sequence or len(value) != len(parts):
                raise self._misfit(space, value, path, source)
            return tuple(part(own, source) for part, own in zip(parts, value, strict=True))

        return fit

    def _misfit(self, space: gym.Space[Any], value: Tree, path: str, source: str) -> EnvContractError:
        misfit = next(misfits(space, value, path, self._rows))
        return EnvContractError(
            f"{source} returned an observation that does not fit: {misfit}. "
            f"The space is {quoted(space)}, and the value {quoted(value)}"
        )


class _Leaf:
    def __init__(self, space: gym.Space[Any], path: str, rows: tuple[int, ...]) -> None:
        self._space, self._path = space, path
        self._shape, self._dtype = (*rows, *(space.shape or ())), np.dtype(space.dtype)
        self._largest = float(np.finfo(self._dtype).max) if self._dtype.kind == "f" else None

    def fit(self, value: Tree, source: str) -> Array:
        if type(value) is np.ndarray and value.dtype == self._dtype and value.shape == self._shape:
            return value
        if (array := as_numbers(value)) is None:
            raise self._error(source, f"is {quoted(value)}, but its space needs numbers in the shape {self._shape}")
        if array.shape != self._shape:
            # Only leading axes of length 1 may differ. NumPy would also repeat one number to fill a row.
            if (1,) * len(self._shape) + array.shape != (1,) * array.ndim + self._shape:
                raise self._error(source, f"has the shape {array.shape}, but its space needs the shape {self._shape}")
            array = array.reshape(self._shape)
        if array.dtype != self._dtype and (lost := self._lost_in_cast(array)).size:
            problem = f"holds {lost[0]} as {array.dtype}, which a cast to its space's {self._dtype} would change"
            raise self._error(source, problem)
        return array

    def _lost_in_cast(self, array: Array) -> Array:
        if self._largest is None:
            with np.errstate(invalid="ignore"):
                return np.extract(array.astype(self._dtype) != array, array)
        # The sum of squares is the quickest way to see that a small float64 array overflows nowhere.
        if array.dtype == np.float64 and array.size < 1000 and np.vdot(array, array) ** 0.5 < self._largest:
            return array[None][:0]
        with np.errstate(over="ignore"):
            return np.extract(np.isinf(array.astype(self._dtype)) & np.isfinite(array), array)

    def _error(self, source: str, problem: str) -> EnvContractError:
        return EnvContractError(
            f"{source} returned an observation that does not fit: {self._path} {problem}. The space is {self._space}"
        )
