"""Statistics and dropout masks do not depend on the number of devices."""

import os
import pickle
import subprocess
import sys

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.policies.modes.on_devices import COUNTS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    path = tmp_path_factory.mktemp("devices") / "results.pickle"
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.policies.modes.on_devices", str(path)]
    subprocess.run(command, env=env, cwd=pytestconfig.rootpath, check=True)
    return pickle.loads(path.read_bytes())


def test_statistics_are_those_of_the_valid_rows_of_all_devices(results):
    for count in COUNTS:
        result = results["Normalized", count]
        assert result["devices"] == {count}
        assert_allclose(result["statistics"], [5, 25], rtol=1e-6)
        assert_allclose(result["extra"], [[-1], [1]], rtol=1e-6)


def test_each_row_gets_the_same_mask_on_any_number_of_devices(results):
    first, second = results["Dropping", 1]["extra"]
    assert (first != second).any()
    for count in COUNTS[1:]:
        assert_array_equal(results["Dropping", count]["extra"], [first, second])
