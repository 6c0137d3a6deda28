"""The `ppo` workloads as a bare JAX loop, with no framework: roughly the ceiling.

It has the same envs, networks, batch sizes and updates, but no checks, episode statistics, metrics or profile, and
it treats a time limit as an end.
"""

from __future__ import annotations

import itertools
import os
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from job import Job

GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def forward(layers: Any, x: Any) -> Any:
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def log_prob(params: Any, obs: Any, action: Any) -> Any:
    """Of a Gaussian but for a constant, or of a categorical."""
    outputs = forward(params["policy"], obs)
    if "log_std" in params:
        return (-0.5 * ((action - outputs) / jnp.exp(params["log_std"])) ** 2 - params["log_std"]).sum(-1)
    return (jax.nn.log_softmax(outputs) * jax.nn.one_hot(action, outputs.shape[-1])).sum(-1)


@jax.jit
def act(params: Any, obs: Any, noise: Any) -> Any:
    outputs = forward(params["policy"], obs)
    return outputs + jnp.exp(params["log_std"]) * noise if "log_std" in params else (outputs + noise).argmax(-1)


def loss(params: Any, obs: Any, action: Any, old_log_prob: Any, advantage: Any, target: Any) -> Any:
    ratio = jnp.exp(log_prob(params, obs, action) - old_log_prob)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    surrogate = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    return (0.5 * (forward(params["value"], obs)[:, 0] - target) ** 2 - surrogate).mean()


def make_train(optimizer: Any) -> Any:
    def train(params: Any, state: Any, obs: Any, actions: Any, rewards: Any, goes_on: Any, picks: Any) -> Any:
        values = forward(params["value"], obs.reshape(-1, obs.shape[-1])).reshape(obs.shape[:2])
        steps = rewards + GAMMA * goes_on * values[1:] - values[:-1], GAMMA * LAMBDA * goes_on
        _, advantages = jax.lax.scan(
            lambda later, step: (step[0] + step[1] * later,) * 2, jnp.zeros_like(values[0]), steps, reverse=True
        )
        obs, actions, advantages, targets = (
            field.reshape(-1, *field.shape[2:]) for field in (obs[:-1], actions, advantages, advantages + values[:-1])
        )
        rows = obs, actions, log_prob(params, obs, actions), advantages, targets

        def update(carry: Any, pick: Any) -> Any:
            changes, state = optimizer.update(jax.grad(loss)(carry[0], *(field[pick] for field in rows)), carry[1])
            return (optax.apply_updates(carry[0], changes), state), None

        return jax.lax.scan(update, (params, state), picks)[0]

    return jax.jit(train)


def main(job: Job) -> None:
    os.environ["PJRT_NPROC"] = str(job.threads)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    work, rng = job.work, np.random.default_rng(job.seed)
    envs = [gym.make(work.env, disable_env_checker=True) for _ in range(job.envs)]
    space, inputs, shape = envs[0].action_space, envs[0].observation_space.shape[0], (work.fragment_length, job.envs)
    discrete = isinstance(space, gym.spaces.Discrete)
    outputs = int(space.n) if discrete else space.shape[0]

    def layers(last: int) -> Any:
        shapes = itertools.pairwise((inputs, *work.hidden_sizes, last))
        return [(jnp.float32(rng.normal(0, n**-0.5, (n, m))), jnp.zeros(m)) for n, m in shapes]

    params = {"policy": layers(outputs), "value": layers(1)} | ({} if discrete else {"log_std": jnp.zeros(outputs)})
    optimizer = optax.flatten(optax.chain(optax.clip_by_global_norm(0.5), optax.adam(work.learning_rate)))
    state, train, rows = optimizer.init(params), make_train(optimizer), shape[0] * shape[1]
    last_obs = np.stack([env.reset(seed=job.seed * job.envs + index)[0] for index, env in enumerate(envs)])
    for iteration in itertools.count(1):
        noise = (rng.gumbel if discrete else rng.normal)(size=(*shape, outputs)).astype(np.float32)
        obs = np.empty((shape[0] + 1, job.envs, inputs), np.float32)
        actions = np.empty(shape, np.int32) if discrete else np.empty_like(noise)
        rewards, goes_on = np.ones((2, *shape), np.float32)
        obs[0], acting = last_obs, {name: part for name, part in params.items() if name != "value"}
        for t in range(shape[0]):
            actions[t] = act(acting, obs[t], noise[t])
            chosen = actions[t].tolist() if discrete else actions[t].clip(space.low, space.high)
            next_obs, reward = obs[t + 1], rewards[t]
            for index, (env, action) in enumerate(zip(envs, chosen, strict=True)):
                next_obs[index], reward[index], terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    next_obs[index], goes_on[t, index] = env.reset()[0], 0
        last_obs = obs[-1]
        picks = np.int32([rng.permutation(rows) for _ in range(work.epochs)]).reshape(-1, rows // work.minibatches)
        params, state = jax.block_until_ready(train(params, state, obs, actions, rewards, goes_on, picks))
        job.report(iteration * rows, iteration * picks.size, iteration * len(picks))


if __name__ == "__main__":
    main(Job())
