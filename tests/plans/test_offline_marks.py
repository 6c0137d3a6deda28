"""The offline plans' defaults learn from scripted datasets, on three seeds."""

import functools

import pytest

from benchmarks.offline import logs
from benchmarks.offline.learning import LINES, SEEDS, reached, train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    write = functools.cache(logs.write)

    @functools.cache
    def once(line, seed, mark):
        write(line.dataset)
        return train(line, seed, mark)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("datasets")))
        yield once


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("line", [line for line in LINES if line.score is not None], ids=lambda line: line.key)
def test_a_line_of_the_learning_table_holds(run, line, seed):
    mark = line.mark([run(line.baseline, other, None) for other in SEEDS] if line.times_baseline else [])
    assert reached(run(line, seed, mark), mark)
