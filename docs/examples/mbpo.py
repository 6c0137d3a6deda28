"""Model-based policy optimization (Janner et al., 2019), added to SAC by editing: `flowrl train mbpo:plan`.
A second learner fits an ensemble of four networks to each replay sample. `Imagine` lets the agent act in that model
for five steps and fills a second buffer, on whose samples a further branch trains the agent."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

import flowrl
from flowrl_plans import SACConfig, sac

MEMBERS, HORIZON, MODEL_EPOCHS = 4, 5, 4


class Ensemble(nnx.Module):  # Each member is a Gaussian over the observation's change, the reward and the end flag.
    def __init__(self, observation_space: Any, action_space: Any, rngs: nnx.Rngs) -> None:
        sizes = (observation_space.shape[0] + action_space.shape[0], 64, 64, 2 * (observation_space.shape[0] + 2))
        self.members = nnx.List(flowrl.MLP(sizes, rngs, activation=nnx.swish) for _ in range(MEMBERS))

    def predict(self, batch: flowrl.Batch) -> Any:  # Means and log deviations, each [member, column, ...].
        inputs = jnp.concatenate([batch.obs[0], batch.action[0]], axis=-1)
        mean, raw = jnp.split(jnp.stack([member(inputs) for member in self.members]), 2, axis=-1)
        return mean, 4 * nnx.sigmoid(raw + 2) - 4  # Unbounded deviations would make rollouts explode.

    def loss(self, batch: flowrl.Batch, context: flowrl.LossContext) -> Any:
        outcome = jnp.column_stack([batch.obs[1] - batch.obs[0], batch.reward[0], batch.terminated[0]])
        return -flowrl.Gaussian(*self.predict(batch)).log_prob(outcome).mean(axis=0)[None], {}, {}


class Imagine(flowrl.Operator[flowrl.TrainResult, flowrl.Batch]):  # Lets the agent act in the model, from real states.
    def __init__(self, model: flowrl.Learner, agent: flowrl.Learner, gamma: float) -> None:
        self.model, self.agent, self.gamma, self.predict = model, agent, gamma, model.compile(Ensemble.predict)
        self.act = agent.compile(lambda net, rows: flowrl.unroll(net, rows).distribution.from_noise(rows.action))

    def process(self, result: Any) -> Any:
        rows, rng = result.batch, np.random.default_rng([self.context.seed, result.updates])
        for _ in range(HORIZON):
            noise = rows.replace(action=rng.standard_normal(rows.action.shape, np.float32))
            rows = rows.replace(action=self.act(self.agent.weights(), noise))
            member = rng.integers(MEMBERS, size=rows.columns), np.arange(rows.columns)
            mean, log_std = (part[member] for part in self.predict(self.model.weights(), rows))
            outcome = rng.normal(mean, np.exp(log_std)).astype(np.float32)[None]
            obs, end = np.concatenate([rows.obs[:1], rows.obs[:1] + outcome[..., :-2]]), outcome[..., -1] > 0.5
            yield rows.replace(obs=obs, reward=outcome[..., -2], terminated=end, discount=np.float32(self.gamma) * ~end)
            rows = rows.replace(obs=obs[[1, 1]], valid=rows.valid & ~end)


def plan(config: SACConfig) -> flowrl.Stream[flowrl.TrainResult]:
    config.refuse_idle("n_step", "memory", "burn_in", "priority_alpha", because="the model learns from single steps")
    real, imagined = sac(config), flowrl.ReplayBuffer(200_000, seed=config.seed, name="imagined_replay")
    agent, policy = real.resources["learner"], flowrl.Policy(config.make_env(), Ensemble, name="model")
    model = config.make_learner(policy, Ensemble.loss, epochs=MODEL_EPOCHS)
    imagine = flowrl.TrainOneStep(model) | Imagine(model, agent, config.gamma) | flowrl.StoreToReplay(imagined)
    real = real.insert_before("TrainOneStep", flowrl.Fork(agent=flowrl.Map(lambda sample: sample), model=imagine))
    samples = flowrl.Replay(imagined, batch_size=config.batch_size, updates_per_sample=config.updates_per_sample)
    second, ratio = samples | flowrl.SyncGather(), flowrl.ReplayRatio(imagined, rows_per_env_step=1)
    return flowrl.Concurrently(real=real, imagined=second | flowrl.TrainOneStep(agent), schedule=ratio)
