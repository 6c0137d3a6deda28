"""A plan with no JAX in it, whose whole state is one running total."""

import itertools

import numpy as np

import flowrl


class Total(flowrl.Resource):
    def __init__(self):
        super().__init__("total")

    def start(self):
        self.value = np.zeros(1000)

    def get_state(self):
        return {"value": self.value}

    def set_state(self, state):
        self.value = state["value"]


class Add(flowrl.Operator):
    """Counts an update for each item, and finishes an episode whose return follows `returns`."""

    def __init__(self, total, returns=None):
        self.total = total
        self.returns = returns
        self.seen = 0

    def process(self, item):
        self.total.value = self.total.value + 1
        if self.returns is not None:
            self.context.record("episodes", [flowrl.Episode(self.returns[self.seen], 1)] * 100)
        self.seen += 1
        self.context.count("updates")
        yield self.seen

    def get_state(self):
        return {"seen": self.seen}

    def set_state(self, state):
        self.seen = state["seen"]


def plan(*, returns=None):
    """Adds for ever."""
    return flowrl.Stream(itertools.count()) | Add(Total(), returns)


def train(plan, **options):
    return flowrl.train(plan, progress=False, **options)
