from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

from flowrl import blas


def threads():
    return {library["num_threads"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"}


def test_a_large_product_runs_on_one_thread_and_the_users_threads_come_back_even_after_an_error(monkeypatch):
    during, dot = [], np.dot
    monkeypatch.setattr(np, "dot", lambda *operands: during.append(threads()) or dot(*operands))
    blas._libraries.cache_clear()  # Another test may have loaded a further library since.
    with threadpoolctl.threadpool_limits(2, "blas"):
        assert (blas.dot(np.ones((8, 256)), np.ones((256, 256))) == 256).all()
        with pytest.raises(ValueError, match="not aligned"):
            blas.dot(np.ones((8, 255)), np.ones((256, 256)))
        assert (during, threads()) == ([{1}, {1}], {2})


def test_a_user_can_set_the_threads_from_another_thread_after_a_large_product():
    def under_a_limit(limit):
        with threadpoolctl.threadpool_limits(limit, "blas"):
            return threads()

    blas.dot(np.ones((8, 256)), np.ones((256, 256)))
    with ThreadPoolExecutor(1) as other:
        assert list(other.map(under_a_limit, [1, 3])) == [{1}, {3}]
