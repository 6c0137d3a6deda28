"""Matrix products in NumPy that leave the other cores alone.

After a product that BLAS has shared among threads, those threads spin for a while, and take cores from the next
compiled update. flowrl's products are too small to gain from them. Users' own NumPy code keeps its threads.

BLAS has one number of threads for the whole process, which is 1 for the length of such a product. A threadpoolctl
limit that another thread enters just then takes 1 for the original number, and goes back to it at its end.
"""

from __future__ import annotations

import functools
import threading

import numpy as np
import threadpoolctl

from flowrl.trees import Array

_SHARED_FROM = 2**18
"""OpenBLAS keeps a product of fewer multiplications on one thread."""

_lock = threading.Lock()


def dot(left: Array, right: Array) -> Array:
    """`np.dot` on one thread, for a matrix and a matrix or a vector."""
    if len(left) * right.size < _SHARED_FROM:
        return np.asarray(np.dot(left, right))
    with _lock, _libraries().limit(limits=1):  # The number of threads is the whole process's.
        return np.asarray(np.dot(left, right))


@functools.cache
def _libraries() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
