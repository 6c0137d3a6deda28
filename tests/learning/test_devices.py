"""What every `Devices` must do: `Jit` with one device, and `Pmap` with two and four."""

import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flowrl import ConfigError
from tests.learning.on_devices import CASES, COUNTS, make_batch
from tests.plans.toys import PLANS, make_plan


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    path = tmp_path_factory.mktemp("devices") / "results.pickle"
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.learning.on_devices", str(path)]
    subprocess.run(command, env=env, cwd=pytestconfig.rootpath, check=True)
    return pickle.loads(path.read_bytes())


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("count", COUNTS[1:])
def test_weights_metrics_and_outputs_do_not_depend_on_the_number_of_devices(results, case, count):
    one, several = results[case, 1]["values"], results[case, count]["values"]
    assert results[case, count]["devices"] == count
    assert np.abs(one["state"]["params"]["actor"]).max() > 0.01
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5, rtol=0, equal_nan=False), one, several)


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_trains_the_same_on_four_devices_as_on_one(results, name):
    one, four = results[name, 1], results[name, 4]
    assert four["devices"] == 4
    assert np.abs(one["values"][1]["actor"]).max() > 0
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5, rtol=1e-5), one["values"], four["values"])


@pytest.mark.parametrize("count", COUNTS)
def test_outputs_come_back_in_row_order(results, count):
    outputs = results["row_minibatches", count]["values"]["outputs"]
    assert_array_equal(outputs["reward"], np.nan_to_num(make_batch(1).reward))


@pytest.mark.parametrize("count", COUNTS)
def test_each_device_gets_the_whole_state_and_the_host_a_read_only_copy(results, count):
    moved = results["arrays", count]
    assert moved["kind"] == ("Jit" if count == 1 else "Pmap")
    assert (moved["state_copies"], moved["writeable"]) == ([[0, 1, 2]] * count, False)


@pytest.mark.parametrize("count", COUNTS)
def test_a_transferred_batch_brings_its_copies_until_it_is_changed(results, count):
    moved = results["arrays", count]
    assert moved["batch_devices"] == count
    assert_array_equal(moved["transferred"], moved["arranged"])
    real = moved["arranged"] != 0  # The rest is padding.
    assert_array_equal(moved["changed"][real], moved["arranged"][real] + 1)


def test_only_the_first_call_compiles(results):
    counts = {key: result["compilations"] for key, result in results.items() if key[0] in CASES}
    assert all(first > 0 and second == 0 for first, second in counts.values()), counts


def test_asking_for_more_devices_than_there_are_is_refused():
    with pytest.raises(ConfigError, match="num_devices is 64, but JAX finds"):
        next(iter(make_plan("ppo", num_devices=64)))
