"""Light objects for actors. Nothing here loads JAX."""

import contextlib
import logging
import os
import time

import numpy as np
import psutil

from flowrl import Actors, Batch, Placement


class Probe:
    def __init__(self, index):
        self.index = index

    def pid(self):
        return os.getpid()

    def node(self):
        import ray

        return ray.get_runtime_context().get_node_id()

    def run(self, function):
        return function()

    def exit(self):
        os._exit(1)


class Parent(Probe):
    """Has actors of its own."""

    def __init__(self, index, cpus):
        super().__init__(index)
        self.children = Actors(Probe, count=1, name="children", placement=Placement(cpus=cpus, beside="driver"))
        self.children.__enter__()

    def ask(self, method):
        return self.children.call_all(method)

    def close(self):
        self.children.__exit__()


@contextlib.contextmanager
def warnings_logged():
    """Collects flowrl's warnings in a list, instead of letting them print."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("flowrl").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("flowrl").removeHandler(handler)


def survivors(processes, timeout_s=60):
    """Waits for processes to end, and names those that do not. One that only awaits its parent has ended."""
    deadline = time.monotonic() + timeout_s
    while (left := [process for process in processes if _alive(process)]) and time.monotonic() < deadline:
        psutil.wait_procs(left, timeout=0.1)
    return [f"{process.pid} {process.name()}" for process in left]


def _alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Rows(Probe):
    """Makes batches for a replay buffer."""

    ROWS = 8

    def batch(self):
        return Batch(obs=np.zeros((5, 2)), reward=np.ones((4, 2)))


class Closing(Probe):
    """Writes a line when it is closed."""

    def __init__(self, index, path):
        super().__init__(index)
        self.path = path

    def close(self):
        with open(self.path, "a") as file:
            print(os.getpid(), file=file)


class Fragments:
    """Gives these batches in turn, and ends its process in place of the one at `stop_before`."""

    def __init__(self, batches, stop_before=None):
        self.batches, self.stop_before, self.given = batches, stop_before, 0

    def next(self):
        if self.given == self.stop_before:
            os._exit(1)
        self.given += 1
        return self.batches[(self.given - 1) % len(self.batches)]
