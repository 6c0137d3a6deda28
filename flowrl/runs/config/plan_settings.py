"""The settings that most plans share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

from flowrl.limits import MAX_ACTORS, MAX_ENVS, MAX_ROWS, MAX_UNITS
from flowrl.runs.config.base import Config, option


class PlanSettings(Config):
    """The fields of `PlanConfig`, and how they must fit together."""

    env: str | Callable[..., Any] = option("CartPole-v1", "A Gymnasium id, or module:factory.")
    env_kwargs: Mapping[str, Any] = option({}, "Arguments for the env, such as '{g: 9.8}'.")
    native_vector: bool = option(True, "Use the env's own vector form, where it has one.")
    observe_previous: bool = option(False, "Add the previous action and reward to each observation.")
    info_keys: tuple[str, ...] = option((), "Keys of each episode's last info to keep and report.")
    policies: Literal["shared", "separate"] = option(
        "shared", "With many agents: one policy for all those of equal spaces (shared), or one each (separate)."
    )
    policy_cache: int = option(16, "With many agents: policies that the driver and each worker hold.", at_least=1)
    seed: int = option(0, "Seeds the weights, envs, actions and samples.", at_least=0)

    num_workers: int = option(
        0, "Rollout workers. 0 means one in this process, and no Ray.", at_least=0, at_most=MAX_ACTORS
    )
    envs_per_worker: int = option(16, "Envs that each worker steps together.", at_least=1, at_most=MAX_ENVS)
    fragment_length: int = option(
        32, "Rows that a worker makes for each env in one request.", at_least=1, at_most=MAX_ROWS
    )
    executor: Literal["ray", "inline"] = option("ray", "Where actors run: on Ray, or all in this process.")
    address: str | None = option(None, "A Ray cluster to attach to. By default a private Ray is started.")
    timeout_s: float | None = option(600.0, "An actor that is silent this long over a request is replaced.", above=0)
    max_restarts: int = option(100, "Lost actors of one kind that are replaced before the run fails.", at_least=0)
    worker_cpus: float | None = option(
        None, "Cores that each worker needs. By default one, shared if too few.", at_least=0
    )
    worker_gpus: float = option(0.0, "GPUs that each worker needs, for its envs.", at_least=0)
    worker_resources: Mapping[str, float] = option({}, "Custom Ray resources for each worker, such as '{licence: 1}'.")
    strict_placement: bool = option(False, "Fail, rather than spill over, when actors do not fit where they belong.")
    placement_wait_s: float = option(30.0, "How long to wait for a cluster to find room for an actor.", above=0)

    on_env_error: Literal["fail", "restart"] = option("fail", "When an env raises: fail the run, or restart that env.")
    remote_envs: Literal["off", "lockstep", "async"] = option(
        "off", "Put each env on an actor: off, lockstep or async."
    )
    remote_min_batch: int = option(1, "Async remote envs that must be ready before the policy acts.", at_least=1)
    remote_wait_s: float = option(0.01, "How long a ready env waits for the others of that batch.", at_least=0)
    env_cpus: float = option(0.0, "Cores that each remote env needs.", at_least=0)
    env_gpus: float = option(0.0, "GPUs that each remote env needs.", at_least=0)
    env_resources: Mapping[str, float] = option({}, "Custom Ray resources for each remote env.")

    gamma: float = option(0.99, "The discount.", at_least=0, at_most=1)
    hidden_sizes: tuple[int, ...] = option(
        (64, 64), "The built-in network's hidden layers.", at_least=1, at_most=MAX_UNITS
    )
    cnn: Literal["auto", "nature", "impala"] = option("auto", "For images: nature, impala, or auto by their size.")
    normalize_obs: bool = option(False, "Standardize observations by their running mean and variance.")
    normalize_rewards: bool = option(False, "Divide rewards by the running deviation of the discounted return.")
    clip_rewards: bool = option(False, "Train on rewards cut off at -1 and 1. Reported returns stay the env's own.")

    learning_rate: float = option(3e-4, "Adam's step size.", at_least=0)
    decay_updates: int | None = option(None, "Updates over which the step size moves to its final value.", at_least=1)
    final_learning_rate: float = option(0.0, "The step size after decay_updates.", at_least=0)
    max_gradient_norm: float | None = option(0.5, "Larger gradients are scaled down to this norm.", above=0)
    num_devices: int | None = option(None, "Devices that share each update. By default, all.", at_least=1)
    bfloat16: bool = option(False, "For a GPU: train with convolutions and wide layers computing in bfloat16.")

    eval_every_updates: int = option(0, "Updates between greedy evaluations. 0 turns them off.", at_least=0)
    eval_episodes: int = option(10, "Episodes in each evaluation.", at_least=1)
    eval_workers: int = option(
        0, "Workers that evaluate while training goes on. With 0, training waits.", at_least=0, at_most=MAX_ACTORS
    )

    def check(self) -> None:
        if self.executor == "inline":
            self.refuse_idle("address", because="the executor is inline")
        elif not self.num_workers and not self.eval_workers and self.remote_envs == "off":
            self.refuse_idle("address", because="num_workers is 0, so nothing runs on Ray")
        if self.remote_envs == "off":
            self.refuse_idle("env_cpus", "env_gpus", "env_resources", because="remote_envs is off")
        if self.remote_envs != "async":
            self.refuse_idle("remote_min_batch", "remote_wait_s", because="remote_envs is not async")
        elif self.remote_min_batch == 1:
            self.refuse_idle("remote_wait_s", because="remote_min_batch is 1")
        if self.decay_updates is None:
            self.refuse_idle("final_learning_rate", because="decay_updates is not set")
        if not self.eval_every_updates:
            self.refuse_idle("eval_episodes", "eval_workers", because="eval_every_updates is 0")
