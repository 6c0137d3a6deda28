import importlib.metadata
import os
import tempfile

import pytest

import flowrl

# The tests' networks are tiny, so their time goes to compiling. XLA reads this when JAX loads, in subprocesses too.
FAST_COMPILING = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it does not know.
    FAST_COMPILING += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run tests/gpu on real GPUs only, and fail if there is none.")


def pytest_configure(config):
    if config.option.markexpr != "slow" and not config.option.gpu:  # Those test the code that real runs get.
        os.environ.setdefault("XLA_FLAGS", FAST_COMPILING)
    if "FLOWRL_CACHE_DIR" not in os.environ:  # The run's processes share a cache, which starts empty.
        folder = tempfile.TemporaryDirectory(prefix="flowrl-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["FLOWRL_CACHE_DIR"] = folder.name


@pytest.fixture(scope="session")
def ray():
    """Keeps one embedded Ray up for all tests that ask for it. Tests of start-up itself use a subprocess."""
    with flowrl.RayExecutor() as executor:
        yield executor
