"""Batches of experience: read-only trees of arrays, laid out as [time, column]."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn, Self

import numpy as np

from flowrl.errors import suggest
from flowrl.trees import Array, Tree, map_leaves, named_leaves
from flowrl.visibility import internal

DEFAULT_POLICY = "policy"


class Origin(NamedTuple):
    """Says which worker and which weights produced some adjacent columns of a batch.

    Attributes:
        worker: The worker's index.
        restart: How often that worker had been replaced.
        envs: The indices of the worker's envs, one for each column.
        first_row: How many rows of each column the worker had made before the batch's first row.
        weights_version: The learner's update count in the weights that the worker acted with.
    """

    worker: int
    restart: int
    envs: range
    first_row: int
    weights_version: int


class Batch:
    """The experience of one policy, as read-only NumPy arrays of the shape [T, B, ...].

    Each of the B columns holds T consecutive steps of one env, or with many agents T consecutive turns of one agent.
    One step of one column is a row. A sample from replay has T = 1, unless the buffer holds sequences.

    `obs` has T + 1 entries, and for a valid row `obs[t + 1]` is always the true next observation. The row after an
    episode's end therefore holds the final observation and has `valid=False`. Such a row is filler, and must be left
    out of every statistic. Filler also pads a column that has fewer steps than the others.

    Read a field as `batch.reward` or `batch["reward"]`, and test for one with `"reward" in batch`. The fields are:

    - `obs` [T + 1, B, ...]: an array or a tree of arrays, in the env's own dtypes and not normalized.
    - `action` [T, B, ...]: as the policy drew it, before clipping and scaling.
    - `reward`, `terminated`, `truncated` and `valid`, each [T, B].
    - `is_first` [T + 1, B]: whether the observation begins an episode.
    - `stepped` [T, B]: whether the env stepped from this row, even if the row is not valid here, as in a burn-in. Where
      this field is absent, it equals `valid`.
    - Any field that a policy or an operator adds, such as `log_prob`. Its first axis has the size T, T + 1 or 1. A size
      of 1 means one value for each column, which follows that column's rows into minibatches and replay.

    >>> batch = Batch(obs=np.zeros((3, 4, 8)), reward=np.ones((2, 4)))
    >>> batch.rows, batch.replace(reward=2 * batch.reward).reward.sum().item()
    (8, 16.0)

    Args:
        obs: The observations, [T + 1, B, ...].
        reward: The rewards, [T, B].
        policy: The name of the policy that acted.
        origins: Where the columns came from, in order. Samples from replay have no origins.
        blocks: How many updates the batch is for. Each update takes an equal, consecutive part of the columns.
        env_steps: The number of real `step()` calls behind the batch. By default, the number of valid rows.
        **fields: The other fields. By default `valid` is all true, and the other flags are all false.

    Raises:
        ValueError: A field has the wrong shape or a reserved name, or `blocks` does not divide B.
    """

    __slots__ = ("_fields", "blocks", "env_steps", "origins", "policy")

    _fields: dict[str, Tree]
    policy: str
    """The name of the policy that acted."""
    origins: tuple[Origin, ...]
    """Where the columns came from, in order. Samples from replay have no origins."""
    blocks: int
    """How many updates the batch is for."""
    env_steps: int
    """The number of real `step()` calls behind the batch."""

    def __init__(
        self,
        *,
        obs: Tree,
        reward: Tree,
        policy: str = DEFAULT_POLICY,
        origins: Sequence[Origin] = (),
        blocks: int = 1,
        env_steps: int | None = None,
        **fields: Tree,
    ) -> None:
        reward = np.asarray(reward)
        if reward.ndim != 2:
            raise ValueError(f"Batch: reward must have the shape [T, B], not {list(reward.shape)}")
        length, columns = reward.shape
        given = {"obs": obs, "reward": reward, **fields}
        for name, fill, extra in (("terminated", 0, 0), ("truncated", 0, 0), ("valid", 1, 0), ("is_first", 0, 1)):
            if name not in given:
                given[name] = np.full((length + extra, columns), fill, bool)
        checked = {name: _checked(name, tree, length, columns, _to_numpy) for name, tree in given.items()}
        if blocks < 1 or columns % blocks:
            raise ValueError(f"Batch: {columns} columns cannot be split into {blocks} blocks")
        steps = int(np.count_nonzero(checked["valid"])) if env_steps is None else env_steps
        _freeze(checked)
        self._set(checked, policy, tuple(origins), blocks, steps)

    @classmethod
    @internal
    def unchecked(
        cls,
        fields: dict[str, Tree],
        policy: str = DEFAULT_POLICY,
        origins: tuple[Origin, ...] = (),
        blocks: int = 1,
        env_steps: int = 0,
    ) -> Self:
        """A batch of complete fields, which it takes over. They may be JAX arrays, as inside a loss."""
        if type(fields["valid"]) is np.ndarray:
            _freeze(fields)
        batch = object.__new__(cls)
        batch._set(fields, policy, origins, blocks, env_steps)
        return batch

    @classmethod
    def concatenate(cls, batches: Sequence[Batch]) -> Batch:
        """Joins batches side by side, along the axis of columns.

        Args:
            batches: One or more batches that agree in policy, length T and fields.

        Returns:
            A batch of length T with all the columns, in order.

        Raises:
            ValueError: The batches do not agree.
        """
        first = batches[0]
        if len(batches) == 1:
            return first
        for other in batches:
            if (other.policy, other.length, other._fields.keys()) != (first.policy, first.length, first._fields.keys()):
                raise ValueError(f"batches must agree in policy, length and fields to be joined: {first!r}, {other!r}")
        known = all(batch.origins for batch in batches)
        origins = tuple(origin for batch in batches for origin in batch.origins) if known else ()
        blocks = first.blocks if all(batch.blocks == first.blocks for batch in batches) else 1
        return first._joined(batches, origins, blocks, sum(batch.env_steps for batch in batches))

    def replace(self, **fields: Tree) -> Batch:
        """Returns a new batch with some fields changed, added or removed.

        Args:
            **fields: The new arrays by field name, each [T, B, ...], [T + 1, B, ...] or [1, B, ...]. None removes a
                field.

        Raises:
            ValueError: A field has the wrong shape or a reserved name, or a field that every batch has is removed.
        """
        convert = _to_numpy if isinstance(self.valid, np.ndarray) else lambda leaf: leaf
        changed = dict(self._fields)
        for name, tree in fields.items():
            if tree is not None:
                changed[name] = _checked(name, tree, self.length, self.columns, convert)
            elif name in _ROWS_BEYOND_T and name != "stepped":
                raise ValueError(f"Batch: every batch has {name!r}, so it cannot be removed")
            else:
                changed.pop(name, None)
        return Batch.unchecked(changed, self.policy, self.origins, self.blocks, self.env_steps)

    @property
    def fields(self) -> Mapping[str, Tree]:
        """All fields, by name."""
        return dict(self._fields)

    @property
    def length(self) -> int:
        """T, the number of rows in each column."""
        return int(self._fields["valid"].shape[0])

    @property
    def columns(self) -> int:
        """B, the number of columns."""
        return int(self._fields["valid"].shape[1])

    @property
    def rows(self) -> int:
        """The number of rows, T times B, including filler."""
        return int(self._fields["valid"].size)

    @property
    def valid_rows(self) -> int:
        """The number of rows that are real transitions."""
        return int(np.count_nonzero(self._fields["valid"]))

    @property
    def weights_version(self) -> int | None:
        """The learner's update count in the oldest weights that acted, or None if the batch has no origins."""
        return min((origin.weights_version for origin in self.origins), default=None)

    def __getitem__(self, name: str) -> Tree:
        if name not in self._fields:
            raise KeyError(f"the batch has no field {name!r}; it has {', '.join(self._fields)}")
        return self._fields[name]

    def __getattr__(self, name: str) -> Tree:
        if not name.startswith("_") and name in self._fields:
            return self._fields[name]
        if name.startswith("_") or name == "block_until_ready":  # The runner asks every item for that.
            raise AttributeError(name)
        raise AttributeError(f"the batch has no field {name!r}; {suggest(name, self._fields)}")

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[NoReturn]:
        raise TypeError("a Batch is one item, not an iterable; read its fields, or put it in a list")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a Batch is read-only; use batch.replace({name}=...)")

    def __reduce__(self) -> tuple[object, ...]:
        return Batch.unchecked, (self._fields, self.policy, self.origins, self.blocks, self.env_steps)

    def __repr__(self) -> str:
        return f"Batch({self.policy!r}, T={self.length}, B={self.columns}, fields: {', '.join(self._fields)})"

    def _joined(self, batches: Sequence[Batch], origins: tuple[Origin, ...], blocks: int, steps: int) -> Batch:
        """The arrays' part of `concatenate`. It is called on the first batch."""
        fields = map_leaves(lambda *parts: _side_by_side(parts, self.length), *[batch.fields for batch in batches])
        return Batch.unchecked(fields, self.policy, origins, blocks, steps)

    def _set(
        self, fields: dict[str, Tree], policy: str, origins: tuple[Origin, ...], blocks: int, env_steps: int
    ) -> None:
        put = object.__setattr__
        put(self, "_fields", fields)
        put(self, "policy", policy)
        put(self, "origins", origins)
        put(self, "blocks", blocks)
        put(self, "env_steps", env_steps)


_ROWS_BEYOND_T = {"obs": 1, "is_first": 1, "reward": 0, "terminated": 0, "truncated": 0, "valid": 0, "stepped": 0}
_RESERVED = frozenset([*dir(Batch), *dir(type)])
_FLAGS = ("is_first", "terminated", "truncated", "valid", "stepped")


def _side_by_side(parts: Sequence[Array], length: int) -> Array:
    if len({len(part) for part in parts}) > 1:  # Some have a value for each column, and others for each row.
        parts = [part.repeat(length, axis=0) if len(part) == 1 else part for part in parts]
    return np.concatenate(parts, axis=1)


def _freeze(fields: dict[str, Tree]) -> None:
    for tree in fields.values():
        if type(tree) is np.ndarray:
            tree.setflags(write=False)
        else:
            map_leaves(lambda leaf: leaf.setflags(write=False), tree)


def _to_numpy(leaf: Tree) -> Array:
    return np.asarray(leaf).view()  # A view, so that the caller's own array stays writable.


def _checked(name: str, tree: Tree, length: int, columns: int, convert: Callable[[Tree], Tree]) -> Tree:
    if name in _RESERVED:
        raise ValueError(f"Batch: {name!r} is an attribute of every batch, and cannot name a field")
    tree = convert(tree) if isinstance(tree, list) else map_leaves(convert, tree)
    if name in _FLAGS and tree.dtype != bool:
        tree = tree.astype(bool)  # As integers they would index rows instead of masking them.
    lengths = (length + _ROWS_BEYOND_T[name],) if name in _ROWS_BEYOND_T else (length, length + 1, 1)
    allowed = [(rows, columns) for rows in dict.fromkeys(lengths)]
    for path, leaf in named_leaves(tree, name):
        if leaf.shape[:2] not in allowed:
            wanted = " or ".join(f"[{rows}, {width}, ...]" for rows, width in allowed)
            raise ValueError(f"Batch: {path} must have the shape {wanted}, not {list(leaf.shape)}")
    return tree
