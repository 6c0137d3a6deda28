"""Finds NaNs and infinities in what envs and policies give."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from flowrl.trees import Tree, named_leaves


def non_finite(tree: Tree, path: str, limit: float | None = None) -> Iterator[tuple[str, list[int], np.floating]]:
    """The path, index and value of each leaf's first entry that is not finite, or is beyond `limit` in size."""
    for name, leaf in named_leaves(tree, path):
        if (values := np.asarray(leaf)).dtype.kind == "f":
            finite = np.isfinite(values) if limit is None else np.abs(values) <= limit
            if np.count_nonzero(finite) < finite.size:
                yield name, np.argwhere(~finite)[0].tolist(), values[~finite][0]
