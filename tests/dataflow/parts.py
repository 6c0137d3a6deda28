"""Small sources and resources for testing the core. They are sent to Ray actors by value."""

import itertools
import sys

import cloudpickle

from flowrl import Actors, Operator, ParallelSource, Resource

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def group(count=2, executor="inline", **options):
    """Actors whose object is their index."""
    return Actors(int, count=count, executor=executor, **options)


class Numbered(ParallelSource):
    """Yields (shard, n) for request n, and ends each shard after its length, if it has one."""

    def __init__(self, actors, lengths=None):
        super().__init__(actors)
        self.lengths = lengths
        self.made = 0

    def produce(self, actor):
        if self.lengths is None or self.made < self.lengths[actor]:
            self.made += 1
            yield actor, self.made - 1
        self.finished = self.lengths is not None and self.made >= self.lengths[actor]


class Gated(Numbered):
    """May be asked only while `is_open()`."""

    def __init__(self, actors, is_open, lengths=None):
        super().__init__(actors, lengths)
        self.is_open = is_open

    def not_ready(self, shard):
        return None if self.is_open() else "the gate to open"


class Logged(Resource):
    """Notes its starts and closes in a list."""

    def __init__(self, name, log, *, holds=None, fails_in=None):
        super().__init__(name)
        self.log, self.holds, self.fails_in = log, holds, fails_in

    def start(self):
        self._note("start")

    def close(self):
        self._note("close")

    def _note(self, event):
        self.log.append(f"{event} {self.name}")
        if event == self.fails_in:
            raise OSError(f"{self.name} cannot {event}")


class Uses(Operator):
    """Declares resources, and passes items on."""

    def __init__(self, *resources):
        self.resources = resources

    def process(self, item):
        yield item


class Endless:
    """0, 1, 2 and so on, afresh for each run."""

    def __iter__(self):
        return itertools.count()
