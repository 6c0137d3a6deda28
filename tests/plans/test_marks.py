"""Each plan's defaults solve the classic tasks, on three seeds."""

import pytest

from benchmarks.learning import train
from benchmarks.marks import MARKS


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("mark", [mark for mark in MARKS if mark.preset is None], ids=lambda mark: mark.key)
def test_the_defaults_reach_the_mark(mark, seed):
    assert mark.reached(train(mark, seed))
