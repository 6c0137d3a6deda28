import contextlib

import pytest

from tests.hosts.network import separate_hosts, why_no_hosts


@contextlib.contextmanager
def cluster_in(folder, *options):
    if reason := why_no_hosts():
        pytest.skip(reason)
    with separate_hosts(folder) as hosts:
        hosts.start_ray(*options)
        yield hosts


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """A cluster for the tests that leave it whole. Its GPUs are only counted."""
    with cluster_in(tmp_path_factory.mktemp("driver"), "--num-gpus", "1") as made:
        yield made


@pytest.fixture
def hosts_to_cut(tmp_path):
    with cluster_in(tmp_path) as made:
        yield made
