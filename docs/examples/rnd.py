"""Random network distillation (Burda et al., 2018), added to Ape-X by editing: `flowrl train rnd:plan`.

A predictor learns to imitate a fixed random network, and its error on a state is the bonus for reaching that state.
`AddBonus` runs on the workers before `NStepReturns`, so the n-step sums include the bonus.
"""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import jax
from flax import nnx

import flowrl
from flowrl_plans import ApexConfig, apex


class RNDConfig(ApexConfig):
    bonus_weight: float = flowrl.option(0.1, "The reward for each unit of prediction error.", at_least=0)


class Novelty(nnx.Module):  # Its value is how badly a predictor imitates a fixed random network.
    def __init__(self, observation_space: gym.Space[Any], action_space: gym.Space[Any], rngs: nnx.Rngs) -> None:
        sizes = (gym.spaces.flatdim(observation_space), 64, 16)
        self.fixed, self.predictor = flowrl.MLP(sizes, rngs), flowrl.MLP(sizes, rngs)

    def __call__(self, inputs: flowrl.Inputs) -> flowrl.Outputs:
        error = self.predictor(inputs.obs) - jax.lax.stop_gradient(self.fixed(inputs.obs))
        return flowrl.Outputs(value=(error**2).mean(axis=-1))


def novelty(model: Novelty, batch: flowrl.Batch) -> Any:
    return flowrl.unroll(model, batch, slice(1, None)).value  # Of the state that each row led to.


class AddBonus(flowrl.Operator[flowrl.Batch, flowrl.Batch]):
    def __init__(self, learner: flowrl.Learner, weight: float) -> None:
        self.learner, self.weight = learner, weight

    def setup(self, context: flowrl.Context) -> None:
        self.novelty = self.learner.compile(novelty)

    def process(self, batch: flowrl.Batch) -> Iterator[flowrl.Batch]:
        bonus = self.weight * self.novelty(self.context.weights(self.learner), batch) * batch.valid
        self.context.log("bonus", bonus.sum() / max(1, batch.valid_rows))
        yield batch.replace(reward=batch.reward + bonus)


def plan(config: RNDConfig) -> flowrl.Stream[flowrl.TrainResult]:
    """Ape-X with a reward for reaching unfamiliar states."""
    base = apex(config)
    policy = flowrl.Policy(config.make_env(), Novelty, name="rnd")
    learner = config.make_learner(policy, lambda model, batch, context: (novelty(model, batch), {}, {}))
    workers, every = base.resources["workers"], config.broadcast_every_updates
    distil = flowrl.TrainOneStep(learner) | flowrl.BroadcastWeights(learner, workers, every_updates=every)
    # Both learners get each replay sample, but only the agent's results may reach UpdatePriorities.
    both = flowrl.Fork(agent=flowrl.Map(lambda sample: sample), rnd=distil | flowrl.Filter(lambda result: False))
    rewarded = base.insert_before("NStepReturns", AddBonus(learner, config.bonus_weight))
    return rewarded.insert_before("TrainOneStep", both)
