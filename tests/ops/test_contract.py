"""Every built-in operator keeps the promises that users' operators are checked for."""

import importlib
import inspect
import pkgutil

import numpy as np
import pytest

import flowrl
import flowrl.ops
from flowrl import Batch, ReplayBuffer, TrainOneStep
from flowrl.dataflow import generic
from flowrl.ops.batches import MixInReplay, SelectPolicies, StandardizeFields
from flowrl.ops.gradients import ApplyGradients, AverageGradients, ComputeGradients
from flowrl.ops.off_policy.joining import Joining
from flowrl.ops.off_policy.sequences import Sequences
from flowrl.ops.train import Trains
from flowrl.testing import FakeLearner, FakeWorkers, check_operator, fake_batches
from tests.datasets import logs
from tests.envs.multi_agent_fakes import make_store

BATCHES = fake_batches(5)
TWO_POLICIES = [b for pair in zip(BATCHES, fake_batches(5, worker=1, policy="other"), strict=True) for b in pair]
RECURRENT = [batch.replace(state={"h": batch.obs[:-1]}) for batch in TWO_POLICIES]
SAMPLES = [Batch(obs=np.zeros((2, 2)), reward=[[1.0, n]], replay_id=np.array([[0, n]])) for n in range(3)]
TRANSITIONS = [Batch(obs=np.zeros((2, 4, 4)), reward=np.full((1, 4), n)) for n in range(3)]
LEARNER = FakeLearner()
WORKERS = FakeWorkers(LEARNER.policy)
TRAIN = TrainOneStep(LEARNER)

# The operator under test is the last of each chain, with its items and how many outputs are due.
CASES = [
    (flowrl.Map(abs), [-1, 2], 2),
    (flowrl.Filter(bool), [0, 1], 1),
    (flowrl.Tap(len), ["a"], 1),
    (flowrl.Flatten(), [[1, 2], []], 2),
    (flowrl.Chunk(2), range(5), 3),
    (flowrl.Shuffle(3), range(7), 7),
    (flowrl.Take(3), range(5), 3),
    (flowrl.Fork(pairs=flowrl.Chunk(2), first=flowrl.Take(1)), range(5), 4),
    (flowrl.ConcatBatches(rows=16), TWO_POLICIES, 6),
    (flowrl.NStepReturns(3, 0.9), TWO_POLICIES, 12),
    (Sequences(burn_in=6), TWO_POLICIES, 10),
    (flowrl.NStepReturns(3, 0.9) | Sequences(burn_in=2), RECURRENT, 12),
    (flowrl.InitialPriorities(LEARNER), BATCHES, 5),
    (flowrl.StoreToReplay(ReplayBuffer(100)), BATCHES, 0),
    (TRAIN | flowrl.UpdatePriorities(ReplayBuffer(100, priority_alpha=0.5)), SAMPLES, 3),
    (flowrl.MixDataset(logs.source(logs.logs_of("CartPole-v1"), batch_size=1)), TRANSITIONS, 3),
    (flowrl.TransferToDevice(), BATCHES, 5),
    (TRAIN, BATCHES, 5),
    (TRAIN | flowrl.UpdateTargetNetwork(LEARNER, every_updates=2), BATCHES, 5),
    (TRAIN | flowrl.BroadcastWeights(LEARNER, WORKERS, every_updates=2), BATCHES, 5),
    (TRAIN | flowrl.Evaluate(LEARNER, WORKERS, every_updates=2, episodes=3), BATCHES, 5),
    (ComputeGradients(LEARNER), BATCHES, 5),
    (ComputeGradients(LEARNER) | AverageGradients(2), BATCHES, 3),
    (ComputeGradients(LEARNER) | ApplyGradients(LEARNER), BATCHES, 5),
    (flowrl.UpdateLeague(flowrl.League(make_store())), range(3), 3),
    (flowrl.WholeEpisodes(5), TWO_POLICIES, 6),
    (SelectPolicies("other"), TWO_POLICIES, 5),
    (StandardizeFields("reward"), BATCHES, 5),
    (MixInReplay(3, replays_per_fragment=1.5), TWO_POLICIES, 24),
]


def under_test(operator):
    return type(([] | operator).stages[-1].step)


@pytest.mark.parametrize(("operator", "items", "outputs"), CASES, ids=[under_test(c[0]).__name__ for c in CASES])
def test_built_in_operator_keeps_the_contract(operator, items, outputs):
    assert len(check_operator(operator, items)) == outputs


def test_every_built_in_operator_has_a_case():
    modules = [importlib.import_module(f"flowrl.ops.{m.name}") for m in pkgutil.iter_modules(flowrl.ops.__path__)]
    candidates = [getattr(flowrl, name) for name in flowrl.__all__]
    candidates += [value for module in (generic, *modules) for value in vars(module).values()]
    operators = {c for c in candidates if inspect.isclass(c) and issubclass(c, flowrl.Operator)}
    bases = {flowrl.Operator, Trains, Joining, generic.Holding}
    missing = operators - bases - {under_test(operator) for operator, _, _ in CASES}
    assert not [kind.__name__ for kind in missing if not kind.__name__.startswith("_")]
