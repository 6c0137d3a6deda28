"""`JAX_PLATFORMS` may leave the CPU out. `tests/gpu` has the same on real GPUs."""

import os
import subprocess
import sys

import jax
import pytest

from flowrl.learning import devices
from flowrl.policies import backend

TRAIN_ON_ANOTHER_PLATFORM = """
import pathlib, sys
import jax, jax.extend.backend
from jaxlib import xla_client
jax.extend.backend.register_backend_factory("other", xla_client.make_cpu_client)
if sys.argv[2] == "started":
    jax.devices()
from flowrl.learning import devices
from tests.gpu import scenarios
devices.is_accelerator = lambda device: device in jax.devices()
scenarios.train_and_save(pathlib.Path(sys.argv[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("jax_is", ["only imported", "started"])
def test_a_run_trains_when_the_listed_platforms_lack_the_cpu(jax_is, tmp_path, pytestconfig):
    command = [sys.executable, "-c", TRAIN_ON_ANOTHER_PLATFORM, str(tmp_path), jax_is]
    subprocess.run(command, env={**os.environ, "JAX_PLATFORMS": "other"}, cwd=pytestconfig.rootpath, check=True)


def test_a_listed_platform_that_jax_passed_over_is_named_once(monkeypatch, caplog, request):
    cpus, before = jax.devices("cpu"), jax.config.values["jax_platforms"]
    request.addfinalizer(lambda: jax.config.update("jax_platforms", before))
    monkeypatch.setattr(jax, "local_devices", lambda: cpus)
    monkeypatch.setattr(backend, "GIVEN_PLATFORMS", "cuda")
    jax.config.update("jax_platforms", "cuda,cpu")
    assert devices.find_devices(None) == devices.find_devices(None) == cpus
    assert caplog.text.count("JAX_PLATFORMS is cuda, but JAX finds no such device") == 1
