"""Rejax's PPO on a gymnax env.

Its own `train` is one compiled call that tells nothing until it ends. So this compiles the loop inside that, for
enough iterations that a call's cost is nothing, and leaves out Rejax's evaluation. The work is otherwise its own.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from job import Job

ROWS_PER_CALL = 2**15


def make(work: Any, envs: int, iterations: int) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """What makes the first state of a key, and what trains on from a state."""
    import jax
    import rejax

    algorithm = rejax.PPO.create(
        env=work.env.removeprefix("gymnax/"),
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": work.hidden_sizes},
        num_envs=envs,
        num_steps=work.fragment_length,
        num_epochs=work.epochs,
        num_minibatches=work.minibatches,
        learning_rate=work.learning_rate,
        max_grad_norm=work.max_gradient_norm,
        ent_coef=work.entropy_weight,
    )

    def train(state: Any) -> Any:
        return jax.lax.fori_loop(0, iterations, lambda _, state: algorithm.train_iteration(state), state)

    def first(key: Any) -> Any:
        """With the dtypes that training leaves, so that nothing is compiled twice."""
        return jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, leaf.dtype), as_arrays(key))

    def as_arrays(key: Any) -> Any:
        return jax.tree.map(jax.numpy.asarray, algorithm.init_state(key))

    return jax.jit(first), jax.jit(train)


def main(job: Job) -> None:
    os.environ["PJRT_NPROC"] = str(job.threads)
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    work = job.work
    rows = job.envs * work.fragment_length
    iterations = 1 if job.start_up else max(1, ROWS_PER_CALL // rows)
    first, train = make(work, job.envs, iterations)
    state, made = first(jax.random.PRNGKey(job.seed)), 0
    while True:
        state, made = jax.block_until_ready(train(state)), made + iterations
        job.report(made * rows, made * rows * work.epochs, made * work.epochs * work.minibatches)


if __name__ == "__main__":
    main(Job())
