"""Gives these tests the machine's GPUs, or else a stand-in for two: a second CPU client as the default backend.

Like a GPU, the stand-in has memory of its own, whose arrays JAX will not combine with the CPU's, and its updates
donate their state. It has neither a GPU's kernels nor its rounding.
"""

import contextlib
import functools
import os
import subprocess
import sys

import pytest

# The tests start other processes that use the GPU too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
from jaxlib import xla_client

from flowrl.learning import devices


def pytest_configure(config):
    if config.option.gpu and not has_gpu():
        pytest.exit(
            f"no GPU: JAX {jax.__version__} in {sys.executable} finds only {jax.local_devices()}, so nothing was "
            "tested. Install JAX's GPU build, or leave out --gpu to run these tests on a stand-in",
            returncode=pytest.ExitCode.NO_TESTS_COLLECTED,
        )


def pytest_report_header(config):
    return f"GPUs: {[device.device_kind for device in jax.local_devices()]}" if config.option.gpu else []


def has_gpu():
    return jax.default_backend() != "cpu"


@functools.cache
def stand_ins():
    return xla_client.make_cpu_client(asynchronous=True, num_devices=2).devices()


@contextlib.contextmanager
def training_on(chosen):
    """Makes these devices JAX's default ones, in every thread."""
    before = jax.config.values["jax_default_device"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda *args, **kwargs: list(chosen))
        if not has_gpu():
            patch.setattr(devices, "is_accelerator", lambda device: device in stand_ins())
        jax.config.update("jax_default_device", chosen[0])
        try:
            yield
        finally:
            jax.config.update("jax_default_device", before)


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    """The devices that learners find. Any import of Ray fails."""
    monkeypatch.setitem(sys.modules, "ray", None)
    if has_gpu():
        yield jax.local_devices()
        return
    with training_on(stand_ins()):
        yield stand_ins()


@pytest.fixture
def on_cpu():
    """Makes a context in which learners find only the CPU."""
    return functools.partial(training_on, jax.devices("cpu")[:1])


@pytest.fixture
def with_platforms(on_cpu, pytestconfig):
    """Calls a function of `scenarios` in a process with `JAX_PLATFORMS` set to `cuda` or `cpu`.

    The stand-in stays in this process, and for `cuda` takes the CPU out of JAX's list.
    """

    def call(platforms, function, folder):
        if has_gpu():
            command = [sys.executable, "-m", function.__module__, function.__name__, str(folder)]
            env = {**os.environ, "JAX_PLATFORMS": platforms}
            subprocess.run(command, env=env, cwd=pytestconfig.rootpath, check=True, timeout=150)
            return
        with on_cpu() if platforms == "cpu" else without_cpu_backend():
            function(folder)

    return call


@contextlib.contextmanager
def without_cpu_backend():
    def listed(platform=None):
        if platform == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return stand_ins()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", listed)
        yield
