"""A plan without JAX, whose actors say where they are."""

import os

import ray

import flowrl
from tests.runs.counting import Add, Total


class Probe:
    def __init__(self, index):
        self.index = index

    def where(self):
        context = ray.get_runtime_context()
        return context.get_placement_group_id(), context.get_assigned_resources().get("CPU", 0), os.getpid()


class Check(flowrl.Operator):
    def __init__(self, config):
        self.config = config

    def process(self, item):
        if self.config.actors:
            group, cpus, _ = item
            self.context.log("inside", group == ray.get_runtime_context().get_placement_group_id())
            self.context.log("actor_cpus", cpus)
        self.context.log("gain", self.config.gain)
        yield item


class ToyConfig(flowrl.Config):
    actors: int = flowrl.option(0, "Actors on Ray.")
    actor_gpus: float = flowrl.option(0.0, "GPUs for each.")
    gain: float = flowrl.option(1.0, "It is only logged.")


def plan(config: ToyConfig):
    source = flowrl.Stream(range(10**9))
    if config.actors:
        actors = flowrl.Actors(Probe, count=config.actors, placement=flowrl.Placement(gpus=config.actor_gpus))
        source = flowrl.ParallelCalls(actors, "where") | flowrl.SyncGather()
    return source | Check(config) | Add(Total())
