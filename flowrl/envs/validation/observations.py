"""Checks an env's observations against its space, before they are written to an array of that space."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import gymnasium as gym
import numpy as np

from flowrl.envs.notices import EnvContractError, Notices
from flowrl.envs.spaces import Space, bounds, is_supported, leaf_arrays, leaf_spaces, nesting_misfit, parts_of
from flowrl.envs.validation.returned import as_numbers
from flowrl.errors import quoted
from flowrl.trees import Array, Tree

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

    def __init__(self, space: Space, notices: Notices, rows: tuple[int, ...] = (), name: str = "obs") -> None:
        self._space, self._notices, self._rows = space, notices, rows
        self.fit = self._fit_for(space, name)
        self._choices = [
            (index, path, leaf, *bounds(leaf))
            for index, (path, leaf) in enumerate(leaf_spaces(space, name))
            if not isinstance(leaf, gym.spaces.Box)
        ]
        self.has_choices = bool(self._choices)

    @classmethod
    def if_supported(cls, space: Space, notices: Notices, name: str = "obs") -> ObservationCheck | None:
        """None for a space that no policy takes. A script may play in it, or a wrapper convert it."""
        return cls(space, notices, name=name) if is_supported(space) else None

    def check(self, value: Tree, source: str, terminated: Array | bool = False) -> Tree:
        """`fit`, and then `check_ranges`."""
        fitting = self.fit(value, source)
        if self.has_choices:
            self.check_ranges(fitting, source, terminated)
        return fitting

    def check_ranges(self, obs: Tree, source: str, terminated: Array | bool = False) -> None:
        """Takes a fitting observation or a batch of them, and raises for a discrete value that its space lacks.

        The network would see all such values alike. Nothing is learned from the last observation of an episode
        that has `terminated`, and a MultiBinary's entries reach the network as they are, so those only warn.
        """
        leaves = leaf_arrays(self._space, obs)
        for index, path, space, low, high in self._choices:
            values = leaves[index]
            if not np.count_nonzero(outside := (values < low) | (values > high)):
                continue
            wrong = np.reshape(outside, (-1, math.prod(space.shape))).any(axis=1)
            harmful = wrong & ~np.asarray(terminated, bool) & (not isinstance(space, gym.spaces.MultiBinary))
            value = values.reshape(-1, *space.shape)[(harmful if harmful.any() else wrong).argmax()]
            problem = f"{path} from {source} is {quoted(value.tolist())}, outside the range of its space, {space}"
            if harmful.any():
                raise EnvContractError(problem, "widen the space, or set its start")
            self._notices.warn(f"{path} range", problem, "Training is not affected, but widen the space.")

    def _fit_for(self, space: Space, path: str) -> _Fit:
        """Walks the space once, so that a step only calls the functions that this nests."""
        if (parts := parts_of(space)) is None:
            return _Leaf(space, path, self._rows).fit
        fits = {key: self._fit_for(part, f"{path}/{key}") for key, part in parts.items()}

        def check_nesting(value: Tree, source: str) -> None:
            if problem := nesting_misfit(space, value, path):
                raise _misfit(source, problem, f"{quoted(space)}, and the value {quoted(value)}")

        def fit_dict(value: Tree, source: str) -> Tree:
            if type(value) is not dict or value.keys() != fits.keys():
                check_nesting(value, source)
                warn_of_extra_keys(space, value, path, self._notices)
            return {key: fit(value[key], source) for key, fit in fits.items()}

        def fit_tuple(value: Tree, source: str) -> Tree:
            if type(value) is not tuple or len(value) != len(fits):
                check_nesting(value, source)
            return tuple(fit(part, source) for fit, part in zip(fits.values(), value, strict=True))

        return fit_dict if isinstance(space, gym.spaces.Dict) else fit_tuple


def warn_of_extra_keys(space: Space, value: Tree, path: str, notices: Notices) -> None:
    if isinstance(space, gym.spaces.Dict) and (extra := sorted(str(key) for key in value if key not in space.spaces)):
        problem = f"{path} has keys that its space lacks: {', '.join(extra)}"
        notices.warn(f"{path} keys", problem, "The policy never sees them; add them to the space if it should.")


def _misfit(source: str, problem: str, space: object) -> EnvContractError:
    return EnvContractError(f"{source} returned an observation that does not fit: {problem}. The space is {space}")


class _Leaf:
    def __init__(self, space: Space, path: str, rows: tuple[int, ...]) -> None:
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
        return _misfit(source, f"{self._path} {problem}", self._space)
