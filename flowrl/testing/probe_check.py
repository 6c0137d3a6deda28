"""Trains a plan on a probe env, and compares what it has learned with the known answer."""

from __future__ import annotations

import contextlib
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from flowrl.dataflow.actors.inline import InlineExecutor
from flowrl.dataflow.runner.run import Run
from flowrl.dataflow.stream import Stream
from flowrl.errors import ConfigError, check_count, check_fraction, check_positive
from flowrl.learning.learner import Learner
from flowrl.policies.functions import PolicyFunctions, RecurrentState
from flowrl.rollout.workers import RolloutWorkers
from flowrl.testing.probes import Probe
from flowrl.trees import Array

T = TypeVar("T")


def check_probe(plan: Stream[T], *, gamma: float, updates: int = 500, tolerance: float = 0.1) -> None:
    """Trains a plan on a probe env in this process, and checks that it has learned the known values and actions.

    The learned value is the network's `value`, or else its highest `q`. The learned action is the greedy one.

    Args:
        plan: A plan whose env is one of `PROBES`. It must not normalize rewards.
        gamma: The plan's discount factor. A low one, such as 0.5, is learned soonest.
        updates: The number of updates to train for. Only the values at the end count, because a wrong value can pass
            through the right one on its way.
        tolerance: The largest allowed difference between a learned value and the true one.

    Raises:
        AssertionError: A value or an action is wrong. The message says which part of the algorithm to look at.
        ConfigError: The plan has no `Learner` on a probe env, it normalizes rewards, its network gives no values, or
            `gamma` is not below 1.
    """
    if check_fraction("check_probe", "gamma", gamma) == 1:
        raise ConfigError("check_probe: gamma must be below 1, or a time limit's value is infinite")
    check_count("check_probe", "updates", updates)
    check_positive("check_probe", "tolerance", tolerance)
    probe, learner = _parts(plan)
    with contextlib.closing(Run(plan.stages, executor=InlineExecutor()).results()) as running:
        any(learner.updates >= updates for _ in running)
    expected = probe.values(gamma)
    values, actions = _learned(learner, np.stack([probe.observe(state) for state in expected]))
    wrong = []
    for (state, value), learned, action in zip(expected.items(), values.tolist(), actions.tolist(), strict=True):
        obs = probe.observe(state).tolist()
        if not abs(learned - value) <= tolerance:
            wrong.append(f"the value of {obs} is {learned:.3f} instead of {value:.3f}")
        if action != probe.best_actions.get(state, action):
            wrong.append(f"the action for {obs} is {action} instead of {probe.best_actions[state]}")
    if wrong:
        raise AssertionError(
            f"{probe.__name__}, after {learner.updates} updates: {'; '.join(wrong)}.\n"
            f"The env: {probe.__doc__}\nIf more updates do not help, look at {probe.suspect}."
        )


def _parts(plan: Stream[T]) -> tuple[type[Probe], Learner]:
    resources = list(plan.resources.values())
    for workers in (resource for resource in resources if isinstance(resource, RolloutWorkers)):
        env = workers.env.maker
        learners = [r for r in resources if isinstance(r, Learner) and r.policy is workers.policy]
        if isinstance(env, type) and issubclass(env, Probe) and learners:
            if learners[0].policy.normalize_rewards_gamma is not None:
                raise ConfigError("check_probe: normalized rewards change the values; set normalize_rewards=False")
            return env, learners[0]
    raise ConfigError("check_probe needs a plan with a Learner, and RolloutWorkers whose env is one of PROBES")


def _learned(learner: Learner, obs: Array) -> tuple[jax.Array, jax.Array]:
    model, weights = learner.policy.model, learner.weights()
    first = RecurrentState(model.initial_state(weights.params, len(obs)), jnp.ones(len(obs), bool))
    functions = PolicyFunctions(model, learner.policy.exploration)
    outputs, _ = functions.forward(weights.arrays(), jnp.asarray(obs), first if model.recurrent else None, None)
    if outputs.value is None and outputs.q is None:
        raise ConfigError("check_probe needs a network that returns Outputs(value=...) or Outputs(q=...)")
    values = outputs.q.max(axis=-1) if outputs.value is None else outputs.value
    return values, learner.policy.exploration.greedy(outputs)
