import gc
import importlib.metadata
import os
import tempfile

import pytest

import flowrl
from tests.resuming import Resuming

# The tests' networks are tiny, so their time goes to compiling. XLA reads this when JAX loads, in subprocesses too.
FAST_COMPILING = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it does not know.
    FAST_COMPILING += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run tests/gpu on real GPUs only, and fail if there is none.")
    parser.addoption("--resume", action="store_true", help="Leave out the tests that passed in an unfinished run.")


def pytest_configure(config):
    if config.option.resume:
        config.pluginmanager.register(Resuming(config))
    if config.option.markexpr != "slow" and not config.option.gpu:  # Those test the code that real runs get.
        os.environ.setdefault("XLA_FLAGS", FAST_COMPILING)
        # Many tests compile the same small functions, which a real run would not bother to cache.
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        gc.set_threshold(100_000, 50, 100)  # Tracing makes many objects, and each full collection walks all of JAX.
    if "FLOWRL_CACHE_DIR" not in os.environ:  # The run's processes share a cache, which starts empty.
        folder = tempfile.TemporaryDirectory(prefix="flowrl-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["FLOWRL_CACHE_DIR"] = folder.name


def pytest_collection_modifyitems(items):
    """Puts the files that start processes first, so that the short ones even out the two workers' ends."""
    tests = [item for item in items if isinstance(item, pytest.Function)]
    starting = {test.path for test in tests if "ray" in test.fixturenames or "subprocess" in vars(test.module)}
    items.sort(key=lambda item: item.path not in starting)


@pytest.fixture(scope="session")
def ray():
    """Keeps one embedded Ray up for all tests that ask for it. Tests of start-up itself use a subprocess."""
    with flowrl.RayExecutor() as executor:
        yield executor
