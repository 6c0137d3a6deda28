"""Model-agnostic meta-learning (Finn et al., 2017), with a task for each worker: `flowrl train maml:plan`.
It learns weights from which one gradient step solves a new task. Copy its env, `reach.py`, as well."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx

import flowrl

INNER_RATE = 0.3


class MAMLConfig(flowrl.PlanConfig):
    env: str = "reach:Reach"
    num_workers: int = 4
    fragment_length: int = 11  # One episode of 10 steps, and the row of its final observation.
    learning_rate: float = 3e-3


def loss(model: Any, batch: flowrl.Batch, context: flowrl.LossContext) -> Any:
    def policy_loss(model: Any) -> Any:
        return -flowrl.unroll(model, batch).distribution.log_prob(batch.action) * batch.advantage

    inner = nnx.grad(lambda model: context.mean(policy_loss(model), batch.valid & batch.inner))(model)
    graph, params = nnx.split(model)
    adapted = nnx.merge(graph, jax.tree.map(lambda value, slope: value - INNER_RATE * slope, params, inner))
    return policy_loss(adapted) * ~batch.inner, {}, {}  # The learner differentiates through the inner step.


class Adapt(flowrl.Operator[flowrl.Batch, flowrl.Batch]):  # Joins a worker's fragments before and after its step.
    def __init__(self, learner: flowrl.Learner, workers: flowrl.RolloutWorkers) -> None:
        self.learner, self.workers, self.before = learner, workers, dict[int, flowrl.Batch]()

    def process(self, batch: flowrl.Batch) -> Any:
        worker, returns = batch.origins[0].worker, batch.reward[::-1].cumsum(axis=0)[::-1]
        self.context.log("return_after" if worker in self.before else "return_before", returns[0].mean())
        advantage = (returns - returns.mean(axis=1, keepdims=True)) / (returns.std(axis=1, keepdims=True) + 1e-6)
        batch, weights = batch.replace(advantage=advantage, inner=np.zeros_like(batch.valid)), self.learner.weights()
        if worker in self.before:
            yield flowrl.Batch.concatenate([self.before.pop(worker), batch])
            angle = np.random.default_rng([self.context.seed, worker, weights.version]).uniform(0, 2 * np.pi)
            self.workers.set_worker_env_params(worker, goal=(np.cos(angle), np.sin(angle)))
        else:  # With no inner rows, the loss has the plain policy gradient.
            self.before[worker], slopes = batch.replace(inner=batch.valid), self.learner.gradients(weights, batch)
            params = {path: value - INNER_RATE * slopes.values["main"][path] for path, value in weights.params.items()}
            self.workers.set_worker_weights(worker, dataclasses.replace(weights, params=params))


def plan(config: MAMLConfig) -> flowrl.Stream[flowrl.TrainResult]:
    config.refuse_idle("gamma", "normalize_rewards", "eval_every_updates", because="this example does not use it")
    policy = config.make_kind(config.make_network(flowrl.ActorCritic), config.make_env(), name="policy")
    workers, learner = config.make_workers(policy), config.make_learner(policy, loss)
    tasks = flowrl.ParallelRollouts(workers, fragment_length=config.fragment_length) | flowrl.SyncGather()
    gradients = tasks | Adapt(learner, workers) | flowrl.ComputeGradients(learner)
    outer_step = flowrl.AverageGradients(workers.count) | flowrl.ApplyGradients(learner)
    return gradients | outer_step | flowrl.BroadcastWeights(learner, workers)
