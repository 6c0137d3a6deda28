"""Trains networks with state on 1, 2 and 4 devices, in a process of its own, and pickles the results."""

import pathlib
import pickle
import sys

from tests.policies.modes.nets import WITH_FILLER, Dropping, Normalized, learner_of, statistics

COUNTS = (1, 2, 4)


def run(network, count):
    with learner_of(network, num_devices=count) as learner:
        _, outputs = learner.train(WITH_FILLER)
        return {
            "statistics": statistics(learner.weights().params),
            "extra": outputs["extra"][WITH_FILLER.valid],
            "devices": {len(array.devices()) for array in learner.state.params.values()},
        }


if __name__ == "__main__":
    results = {(network.__name__, n): run(network, n) for network in (Normalized, Dropping) for n in COUNTS}
    pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(results))
