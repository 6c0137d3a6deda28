"""Freezes every process of one node, which to the others is a cut link, and notes what becomes of its actor."""

import time

import psutil
import ray

from benchmarks.local_cluster import local_cluster
from flowrl import ActorLostError, Actors, Placement, RayExecutor
from flowrl.runtime import silence
from tests.runtime.apart import write_notes
from tests.runtime.toys import Probe

if __name__ == "__main__":
    nodes = [{"num_cpus": 0}, *[{"num_cpus": 1, "resources": {"learner": 2}}] * 2]
    with (
        local_cluster(nodes) as cluster,
        RayExecutor(cluster.address) as executor,
        Actors(Probe, count=1, executor=executor, placement=Placement(resources={"learner": 1})) as actors,
    ):
        (first,) = actors.call_all("node")
        time.sleep(2 * silence.CHECK_EVERY_S)  # The driver must have reached the node once.
        raylet = psutil.Process(cluster.nodes[first].all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            process.suspend()
        began, notes = time.monotonic(), {}
        try:
            actors.call_all("node")
        except ActorLostError as error:
            notes["reason"] = str(error)
        notes["moved"] = actors.call_all("node") != [first]
        notes["took_s"] = time.monotonic() - began
        notes["alive_to_ray"] = all(node["Alive"] for node in ray.nodes())
    write_notes(notes)
