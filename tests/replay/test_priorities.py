import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flowrl.replay.priorities import PriorityTree


@pytest.mark.parametrize("capacity", [1, 17, 2048, 2049, 40_000])
def test_the_tree_agrees_with_a_plain_running_sum(capacity):
    rng, tree, plain = np.random.default_rng(capacity), PriorityTree(capacity), np.zeros(capacity)
    for _ in range(20):
        slots = np.append(rng.integers(capacity, size=300), capacity - 1)
        values = np.append(rng.integers(0, 5, size=300), 7).astype(float)  # Whole numbers sum exactly.
        tree.set(slots, values)
        for slot, value in zip(slots, values, strict=True):
            plain[slot] = value
        fractions = rng.random(200)
        assert (tree.total, tree.smallest) == (plain.sum(), plain[plain > 0].min())
        assert_array_equal(tree.get(np.arange(capacity)), plain)
        assert_array_equal(tree.find(fractions), np.searchsorted(np.cumsum(plain), fractions * plain.sum(), "right"))


def test_rounding_never_leads_to_an_empty_slot():
    rng, tree = np.random.default_rng(0), PriorityTree(40_000)
    slots = np.sort(rng.choice(np.arange(100, 39_000), 500, replace=False))
    values = 10.0 ** rng.uniform(-12, 6, size=500)
    tree.set(slots, values)
    edges = np.minimum(np.cumsum(values) / values.sum(), 1)
    found = tree.find(np.concatenate([[0, 1], edges, np.nextafter(edges, 0)]))
    assert np.isin(found, slots).all()


def test_a_huge_priority_leaves_no_trace_once_it_is_replaced():
    tree = PriorityTree(5000)
    tree.set(np.array([0, 1]), np.array([1e-6, 1e18]))
    tree.set(np.array([1]), np.array([0.0]))
    tree.set(np.array([], np.int64), np.array([]))
    assert_allclose([tree.total, tree.smallest], 1e-6, rtol=1e-12)
