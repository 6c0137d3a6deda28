"""Which cases of a test `make test` runs, and which it leaves to `make test-slow`."""

import pytest


def quick_only(cases, *quick):
    """All the cases, with the `slow` marker on each that is not among the quick ones."""
    assert set(quick) <= set(cases), quick
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
