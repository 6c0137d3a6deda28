"""Gives the steps of an env that resets at once the layout of one that resets on the next step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flowrl.rollout.samplers.rows import Rows
from flowrl.trees import Array, Tree, map_leaves


class Seen(NamedTuple):
    """Observations, and their action masks if the env's infos have them."""

    obs: Array
    mask: Array | None


def insert_final_rows(rows: Rows, steps: int, owed: Array, before: Seen, finals: Sequence[Seen]) -> None:
    """Puts a filler row, with the final observation, after each episode's end.

    Columns with more ends fill up sooner, and stepping stops when the first is full. The others are padded
    with filler that repeats their current observation.

    Args:
        rows: One row for each step. Its arrays are replaced by the laid out ones.
        steps: How many steps were taken.
        owed: The columns whose episode ended on the previous fragment's last row, and so begin with filler.
        before: The previous fragment's last observations.
        finals: The final observations, by step and then by column.
    """
    length, count = rows.reward.shape
    columns = np.arange(count)
    ended = (rows.terminated | rows.truncated)[:steps]
    row = owed + np.arange(steps)[:, None] + np.cumsum(ended, axis=0) - ended

    def spread(values: Array) -> Array:
        laid_out = np.zeros((length, *values.shape[1:]), values.dtype)
        laid_out[row, columns] = values[:steps]
        return laid_out

    def spread_with_successor(values: Array, at_final_rows: Tree, at_owed_rows: Tree) -> Array:
        laid_out = np.repeat(values[steps][None], length + 1, axis=0)
        laid_out[row, columns] = values[:steps]
        laid_out[0, owed] = at_owed_rows
        if ended.any():
            laid_out[row[ended] + 1, np.nonzero(ended)[1]] = at_final_rows
        return laid_out

    rows.obs = spread_with_successor(rows.obs, np.array([final.obs for final in finals]), before.obs[owed])
    if rows.mask is not None and before.mask is not None:
        rows.mask = spread_with_successor(rows.mask, [final.mask for final in finals], before.mask[owed])
    rows.is_first = spread_with_successor(rows.is_first, False, False)
    rows.info = spread(rows.info)
    rows.reward, rows.terminated, rows.truncated, rows.valid, rows.restarted, rows.chosen = map_leaves(
        spread, (rows.reward, rows.terminated, rows.truncated, ~rows.restarted, rows.restarted, rows.chosen)
    )
