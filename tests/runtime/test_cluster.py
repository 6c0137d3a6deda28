import subprocess
import sys

import pytest

from tests.runtime.apart import ROOT, environment, observe

pytestmark = [pytest.mark.slow, pytest.mark.timeout(700)]  # Each starts a cluster, and waits for nodes to die.


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return observe("cluster_scenario", tmp_path_factory.mktemp("cluster"))


def test_shards_fill_the_learners_node_and_then_spill_over(seen):
    assert [node == "head" for node in seen["large_shards"]] == [True, False]


def test_the_learners_node_gets_one_shard_for_each_core(seen):
    assert [node == "head" for node in seen["small_shards"]] == [True, True, False]


def test_strict_placement_fails_instead_of_spilling(seen):
    assert "actors needs 1 x (1 CPU + 2 GB memory), on the node of driver" in seen["strict"]
    assert "of 1 GB memory free" in seen["strict"]
    assert "actors needs 4 x (1 CPU), all on one node" in seen["too_many_together"]


def test_what_no_node_can_hold_is_refused_with_what_there_is(seen):
    assert "found no room for actors[0] within 0.5 s: actors needs 1 x (4 CPU)" in seen["too_large"]
    assert "The cluster has 3 nodes" in seen["too_large"]
    assert "of 3 CPU free" in seen["too_large"]


def test_what_others_hold_is_refused_too(seen):
    assert "0 of 1 licence free" in seen["held_by_others"]


def test_a_mix_of_groups_goes_to_the_node_that_holds_them_all(seen):
    assert seen["mix"] == ["gpu", "gpu"]


def test_an_actor_sees_the_gpu_that_it_asked_for(seen):
    assert seen["visible_gpus"] in ("0", "1")


def test_an_actor_can_start_actors_beside_itself_and_their_room_is_freed_with_it(seen):
    assert seen["nested"] == ["gpu"]
    assert seen["reservations_left"] == 0


def test_local_modules_reach_a_node_that_cannot_see_them(seen):
    assert seen["local_module"] == [42]


def test_a_replacement_that_no_longer_fits_fails_the_run(seen):
    assert "found no room for licensed[0]" in seen["replacement"]


def test_replacements_share_cores_when_none_is_left(seen):
    assert seen["pair_before"] == ["large", "large"]
    assert seen["pair_after"] == ["head", "head"]
    assert sum("so they share" in message for message in seen["sharing"]) == 1


def test_flowrl_ends_its_own_connection_and_leaves_the_users_up(seen):
    assert not seen["connected_after_detaching"]
    assert seen["users_ray_is_up"]


def benchmark(home, name, flags):
    command = [sys.executable, str(ROOT / "benchmarks" / name), *flags.split()]
    done = subprocess.run(command, env=environment(home), capture_output=True, text=True, timeout=650)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_apex_goes_on_learning_without_a_worker_a_shard_and_a_node(tmp_path):
    flags = "--plans apex --mark 60 --kill-every-env-steps 3000 --quick-health-checks"
    assert "apex: passed" in benchmark(tmp_path, "cluster_faults.py", flags)


def test_a_short_soak_replaces_each_killed_worker_and_keeps_memory_flat(tmp_path):
    flags = "--minutes 0.25 --kill-every-s 6 --mark 0 --capacity 10000 --noise-mb 20"
    assert "soak: passed" in benchmark(tmp_path, "soak.py", flags)
