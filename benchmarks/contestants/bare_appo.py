"""The `appo` workload as a bare Ray and JAX loop, with no framework and a simplified loss: roughly the ceiling.

It has the same envs, networks, batch size and requests in flight, but no target network, KL term, checks,
episode statistics or profile. Only Ray's start-up is flowrl's, which keeps Ray on loopback.
"""

from __future__ import annotations

import itertools
import os
from typing import Any

import numpy as np
from job import Job

WORKERS, ENVS, STEPS, IN_FLIGHT = 2, 32, 32, 2


def forward(layers: Any, x: Any) -> Any:
    import jax.numpy as jnp

    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def import_jax() -> Any:
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return jax


class Worker:
    def __init__(self, seed: int) -> None:
        os.environ.update(JAX_PLATFORMS="cpu", PJRT_NPROC="1")
        import gymnasium as gym

        jax = import_jax()

        def act(layers: Any, obs: Any, noise: Any) -> Any:
            log_p = jax.nn.log_softmax(forward(layers, obs))
            action = (log_p + noise).argmax(-1)
            return action, jax.numpy.where(action == 1, log_p[:, 1], log_p[:, 0])

        self.act, self.to_device = jax.jit(act), jax.jit(lambda tree: tree)
        self.envs = [gym.make("CartPole-v1", disable_env_checker=True) for _ in range(ENVS)]
        self.obs = np.stack([env.reset(seed=seed * ENVS + index)[0] for index, env in enumerate(self.envs)])
        self.rng = np.random.default_rng(seed)

    def sample(self, layers: Any) -> tuple[Any, ...]:
        layers = self.to_device(layers)
        noise = self.rng.gumbel(size=(STEPS, ENVS, 2)).astype(np.float32)
        obs = np.zeros((STEPS + 1, ENVS, 4), np.float32)
        actions = np.zeros((STEPS, ENVS), np.int64)
        log_probs, rewards, goes_on = np.ones((3, STEPS, ENVS), np.float32)
        obs[0] = self.obs
        for t in range(STEPS):
            action, log_prob = self.act(layers, obs[t], noise[t])
            actions[t], log_probs[t] = np.asarray(action), np.asarray(log_prob)
            next_obs, reward = obs[t + 1], rewards[t]
            for index, (env, chosen) in enumerate(zip(self.envs, actions[t], strict=True)):
                next_obs[index], reward[index], terminated, truncated, _ = env.step(chosen)
                if terminated or truncated:
                    next_obs[index], goes_on[t, index] = env.reset()[0], 0
        self.obs = obs[-1]
        return obs, actions, log_probs, rewards, goes_on


def make_learner() -> tuple[Any, Any, Any]:
    jax = import_jax()
    import jax.numpy as jnp
    import optax

    rng = np.random.default_rng(0)

    def layers(outputs: int) -> Any:
        shapes = itertools.pairwise((4, 64, 64, outputs))
        return [(rng.normal(0, n**-0.5, (n, m)).astype(np.float32), np.zeros(m, np.float32)) for n, m in shapes]

    def loss(params: Any, obs: Any, actions: Any, log_probs: Any, rewards: Any, goes_on: Any) -> Any:
        values = forward(params["value"], obs.reshape(-1, 4)).reshape(STEPS + 1, ENVS)
        log_p = jax.nn.log_softmax(forward(params["policy"], obs[:-1].reshape(-1, 4))).reshape(STEPS, ENVS, 2)
        ratio = jnp.exp(jnp.where(actions == 1, log_p[..., 1], log_p[..., 0]) - log_probs)
        rho, frozen = jax.lax.stop_gradient((jnp.minimum(ratio, 1), values))
        rows = rho * (rewards + 0.99 * goes_on * frozen[1:] - frozen[:-1]), 0.99 * goes_on * rho
        _, advantages = jax.lax.scan(
            lambda later, row: (row[0] + row[1] * later,) * 2, jnp.zeros(ENVS), rows, reverse=True
        )
        surrogate = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.7, 1.3) * advantages)
        return (0.25 * (values[:-1] - frozen[:-1] - advantages) ** 2 - surrogate).mean()

    optimizer = optax.flatten(optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-3)))

    def update(params: Any, state: Any, batch: Any) -> Any:
        changes, state = optimizer.update(jax.grad(loss)(params, *batch), state)
        return optax.apply_updates(params, changes), state

    params = {"policy": layers(2), "value": layers(1)}
    return params, optimizer.init(params), jax.jit(update)


def run(job: Job) -> None:
    import ray

    if (job.work.num_workers, job.work.envs_per_worker, job.work.fragment_length) != (WORKERS, ENVS, STEPS):
        raise SystemExit("the workload's sizes are no longer those of bare_appo.py")
    remote: Any = ray.remote(Worker)
    workers = [remote.remote(job.seed * WORKERS + index) for index in range(WORKERS)]
    params, state, update = make_learner()
    pending = {worker.sample.remote(params["policy"]): worker for worker in workers * IN_FLIGHT}
    ray.wait(list(pending), num_returns=len(pending))
    for updates in itertools.count(1):
        (ready,), _ = ray.wait(list(pending))
        worker = pending.pop(ready)
        params, state = update(params, state, ray.get(ready))
        pending[worker.sample.remote([tuple(map(np.asarray, layer)) for layer in params["policy"]])] = worker
        job.report(updates * ENVS * STEPS, updates * ENVS * STEPS, updates)


if __name__ == "__main__":
    import flowrl

    with flowrl.RayExecutor():
        run(Job())
