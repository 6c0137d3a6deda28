"""Places actors on a cluster of three nodes, and notes where they went. `test_cluster.py` judges the notes."""

import contextlib
import importlib
import os
import pathlib
import shutil
import sys

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group

from benchmarks.local_cluster import local_cluster
from flowrl import Actors, Placement, RayExecutor, ReplayBuffer, Resource
from flowrl.dataflow.actors.group import ReplacedError
from flowrl.dataflow.actors.placement import PlacementError
from tests.runtime.apart import write_notes
from tests.runtime.toys import Parent, Probe, warnings_logged

GB = 10**9
NODES = {
    "head": {"num_cpus": 2, "memory": GB},
    "large": {"num_cpus": 3, "memory": 4 * GB},
    "gpu": {"num_cpus": 2, "memory": 4 * GB, "num_gpus": 2, "resources": {"licence": 1}},
}


def probes(count, name="actors", **wishes):
    return Actors(Probe, count=count, name=name, placement=Placement(**wishes))


def refusal(group):
    try:
        with group:
            return "it was placed"
    except PlacementError as error:
        return str(error)


def ask_again(group, index, method):
    """Asks until a replacement answers."""
    while True:
        with contextlib.suppress(ReplacedError):
            return group.call(index, method).result()


def reservations():
    return sum(row["state"] != "REMOVED" for row in placement_group_table().values())


def place(notes, names):
    def reserved(group):
        return [names[member.ref.node] for member in group.members]

    learner = Resource("learner")
    with ReplayBuffer(100, num_shards=2, placement=Placement(beside=learner, memory_bytes=0.6 * GB)) as replay:
        notes["large_shards"] = reserved(replay)
    with ReplayBuffer(100, num_shards=3, placement=Placement(beside="driver", memory_bytes=1000)) as replay:
        notes["small_shards"] = reserved(replay)
    notes["strict"] = refusal(probes(1, beside="driver", memory_bytes=2 * GB, strict=True))
    notes["too_large"] = refusal(probes(1, cpus=4, wait_s=0.5))
    notes["too_many_together"] = refusal(probes(4, together=True, strict=True, wait_s=0.5))

    first = probes(1, "first", together=True, strict=True)
    with probes(1, "second", beside=first, gpus=1, resources={"licence": 1}, strict=True) as second:
        notes["mix"] = [names[node] for group in (first, second) for node in group.call_all("node")]
        notes["visible_gpus"] = second.call(0, "run", lambda: os.environ["CUDA_VISIBLE_DEVICES"]).result()

    with Actors(lambda index: Parent(index, cpus=1), count=1, placement=Placement(gpus=0.5)) as parent:
        notes["nested"] = [names[node] for node in parent.call(0, "ask", "node").result()]
        parent.members[0].ref.kill()
    notes["reservations_left"] = reservations()


def carry_modules(notes):
    folder = pathlib.Path("project").resolve()
    folder.mkdir()
    (folder / "mine.py").write_text(
        "import os\nclass Mine:\n    def __init__(self, index): pass\n    def exit(self): os._exit(1)\n"
        "    def answer(self):\n        import mine_too\n        return mine_too.ANSWER\n"
    )
    (folder / "mine_too.py").write_text("ANSWER = 42")
    sys.path.insert(0, str(folder))
    with Actors(importlib.import_module("mine").Mine, count=1) as actors:
        shutil.rmtree(folder)  # Now no node can see it.
        with contextlib.suppress(ReplacedError):
            actors.call(0, "exit").result()
        notes["local_module"] = actors.call_all("answer")


def lose_nodes(notes, names, cluster):
    ids = {name: node for node, name in names.items()}
    held = placement_group([{"licence": 1}])
    held.wait()
    notes["held_by_others"] = refusal(probes(1, resources={"licence": 1}, wait_s=0.5))
    remove_placement_group(held)

    licensed = probes(1, "licensed", cpus=0, resources={"licence": 1}, wait_s=4)
    with licensed, probes(2, "pair", together=True) as pair:
        notes["pair_before"] = [names[node] for node in pair.call_all("node")]
        held = placement_group([{"CPU": 1}] * 2, bundle_label_selector=[{"ray.io/node-id": ids["head"]}] * 2)
        held.wait()
        cluster.kill_node(ids["gpu"])
        try:
            notes["replacement"] = ask_again(licensed, 0, "node")
        except PlacementError as error:
            notes["replacement"] = str(error)
        with warnings_logged() as notes["sharing"]:
            cluster.kill_node(ids["large"])
            notes["pair_after"] = [names[ask_again(pair, index, "node")] for index in range(2)]


def main():
    notes = {}
    with local_cluster(list(NODES.values()), quick_health_checks=True) as cluster:
        names = dict(zip(cluster.nodes, NODES, strict=True))
        with RayExecutor(cluster.address):
            place(notes, names)
            carry_modules(notes)
        notes["connected_after_detaching"] = ray.is_initialized()
        ray.init(address=cluster.address)
        lose_nodes(notes, names, cluster)
        notes["users_ray_is_up"] = ray.is_initialized() and ray.get(ray.put(7)) == 7
        ray.shutdown()
    write_notes(notes)


if __name__ == "__main__":
    main()
