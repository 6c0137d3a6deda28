"""Runs on three separate hosts whose links hold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.hosts import network
from tests.hosts.network import ADDRESSES, HEAD, NAMES, OTHERS, ROOT

pytestmark = pytest.mark.timeout(900)
slow = pytest.mark.slow


def test_the_hosts_start_ray_as_the_manual_says():
    lines = [line.partition("#")[0].strip() for line in (ROOT / "docs" / "cluster.md").read_text().splitlines()]
    assert {network.START_HEAD, network.START_OTHER} <= set(lines)


def test_a_machine_that_cannot_make_hosts_says_why(monkeypatch, tmp_path):
    monkeypatch.setattr(network, "PATH", str(tmp_path))
    assert "unshare, nsenter, mount, ip, tc is not installed" in network.why_no_hosts()


@slow
def test_each_host_has_its_own_address_no_route_out_and_no_sight_of_the_drivers_files(hosts):
    (hosts.driver_folder / "secret").touch()
    for name in NAMES:
        (route,) = hosts.run(name, "ip", "-4", "route").splitlines()
        assert (route.split()[0], route.split()[-1]) == ("10.77.0.0/24", ADDRESSES[name])
        seen = [hosts.run(name, "ls", "-A", str(folder)) for folder in (hosts.driver_folder, ROOT / "tests")]
        assert list(map(bool, seen)) == [name == HEAD] * 2
    assert network.on_switch("ip -4 route", hosts.switch) == ""


@slow
def test_learners_on_two_hosts_normalize_by_the_workers_of_both(hosts):
    notes = hosts.observe("normalizers")
    assert list(map(sorted, notes["hosts"])) == [OTHERS, OTHERS]
    assert notes["moments"] == [4, 6, 26]
    # Each member's loss sees one worker's column, and its two values show the mean and the variance that it used.
    by_member = np.sort(np.sort(notes["obs"], axis=0).T, axis=0)
    assert_allclose(by_member, (np.array([[0, 2], [10, 12]]) - 6) / 26**0.5, atol=1e-5)
    assert len(set(notes["seeds"])) == 2


@slow
def test_a_slow_link_loses_nobody_and_changes_no_update(hosts):
    notes = hosts.observe("slow_link")
    assert notes["delayed"] > 100
    assert (notes["restarts"], [line for line in notes["warnings"] if "gpus_per_learner" not in line]) == (0, [])
    for alone, apart in zip(notes["alone"], notes["apart"], strict=True):
        assert apart == pytest.approx(alone, rel=1e-3, abs=1e-4)


@slow
def test_remote_envs_share_actors_on_other_hosts(hosts):
    places = [(info["host"], info["pid"]) for info in hosts.observe("remote_envs")]
    assert places == [places[0]] * 3 + [places[3]] * 3
    assert sorted([places[0][0], places[3][0]]) == OTHERS


@slow
def test_workers_act_on_their_shares_of_another_hosts_gpu_or_say_that_jax_finds_none(hosts):
    notes = hosts.observe("shared_gpu")
    assert notes["updates"] > 0
    assert notes["workers"] == [[True, "0", False, 0.5]] * 2
    assert "act_on_gpu is set, but JAX finds no GPU" in notes["without"]
