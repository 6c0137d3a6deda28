"""Each plan's defaults solve the classic tasks on three seeds, and so do its switches their own."""

import pytest

from benchmarks.learning import train
from benchmarks.marks import MARKS

# The presets for other envs take hours, and are left to benchmarks/learning.py.
TESTED = [mark for mark in MARKS if mark.preset is None or mark.success_key or mark.env == "CartPole-v1"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("mark", "seed"), [pytest.param(mark, seed, id=f"{mark.key}-{seed}") for mark in TESTED for seed in mark.seeds]
)
def test_a_line_of_the_learning_table_holds(mark, seed):
    if mark.needs:
        pytest.importorskip(mark.needs)
    assert mark.holds([train(mark, seed)])
