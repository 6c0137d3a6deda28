"""The resource that holds a group of rollout workers."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Literal

import numpy as np

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.actors.placement import Placement
from flowrl.envs.factory import EnvLike, Spaces, as_factory
from flowrl.envs.remote.actors import RemoteEnvs
from flowrl.envs.spaces import LEAF_KINDS, Space, leaf_spaces
from flowrl.errors import ConfigError, check_count
from flowrl.limits import (
    ACTOR_BYTES,
    INLINE_WORKER_BYTES,
    JAX_ACTOR_BYTES,
    MAX_ACTORS,
    MAX_ENVS,
    MAX_ROWS,
    check_memory,
    check_processes,
)
from flowrl.policies.backend import WORKER_ENV_VARS, gpu_worker_env_vars, leave_gpu_memory_to_actors
from flowrl.policies.inference.accelerator import find_accelerator
from flowrl.policies.policy import Policy
from flowrl.policies.roster import LISTING_PREFIX, Listing, Match, Policies
from flowrl.policies.weights import Weights
from flowrl.rollout.context import WorkerSpec
from flowrl.rollout.group import ENV_STEPS_KEY, RESUMES_KEY, WorkerGroup, snapshot_of
from flowrl.rollout.samplers.built_in import built_in_sampler
from flowrl.rollout.worker import SamplerFactory, Worker
from flowrl.runtime.executor import as_executor
from flowrl.runtime.locality import on_this_machine
from flowrl.trees import State
from flowrl.visibility import internal, internal_attributes


@internal_attributes("masked_policies", "num_devices")
class RolloutWorkers(WorkerGroup):
    """A group of workers, each of which steps its own copies of an env with a policy.

    `ParallelRollouts` asks the workers for fragments, and `BroadcastWeights` sends them new weights. They act on the
    CPU by default. A `JaxEnv` on a worker in the driver's process runs on that process's devices.

    Each env gets a seed at its first reset. The seed differs for each env and worker, after each restart and after
    each resume, and all seeds follow from `seed`.

    Args:
        env: A Gymnasium id, `"module:factory"`, a class or function that returns an env, or an `EnvFactory`.
        policy: The `Policy` that the workers act with, or a `PolicyStore` for an env with many agents.
        num_workers: The number of workers. 0 means one worker in this process, and no Ray unless its envs are remote.
        envs_per_worker: How many envs each worker steps together. With one agent, each is a column of its fragments.
        columns: With many agents, the columns of each policy's fragments, and how many agents of parallel envs one
            call of a policy acts for. By default `envs_per_worker`. Such a fragment is made only of full columns.
            Where agents do not all act at every step, rows therefore wait on the worker for a later request, and
            even a synchronous plan sees a `weights_lag` above 0.
        match: With many agents, a match function to use in place of the store's own, as for evaluation.
        seed: The seed from which every env and worker derives its own.
        executor: Where the workers run: `"ray"`, `"inline"` or an executor.
        info_keys: The keys of an episode's last `info` to keep in its `Episode`.
        clip_rewards: Whether batches hold rewards clipped to -1..1. Episodes still report the env's own rewards.
        remote_envs: Settings that put the envs on actors of their own.
        on_env_error: With `"fail"`, an exception in an env's `step()` or `reset()` fails the run. With `"restart"`,
            that env is made again, as described below.
        name: The name of this resource in the plan.
        placement: What each worker reserves on a cluster, and where it goes. By default one core, on any node.
        timeout_s: A worker that is silent for longer over one request counts as hung.
        max_restarts: How many lost or hung workers are replaced, in all, before the run fails. Each worker
            may also restart its envs this often after errors, and replace this many actors of remote envs.
        act_on_gpu: Whether the policy acts on a GPU. A Ray worker uses the GPU, or the share of one, that `placement`
            reserves, and a worker in this process uses the first GPU. A run fails at its start if there is none.

    Attributes:
        env_steps: The steps that all the workers have made, which exploration schedules follow. After `init_from` an
            offline run, the count begins at the end of the random warm-up.

    Raises:
        ConfigError: An argument has the wrong type or is out of range. When a run starts, also if the policy's spaces
            are not the env's, or if the workers would not fit in memory.

    **Lost workers.** A worker that dies or hangs is replaced, and so is an inline worker whose env calls `sys.exit()`.
    A killed worker cannot close its envs, and the stages on its replacement start with no state.

    **Restarted envs.** The env is closed and made again, with a new seed and the current env params. A Gymnasium vector
    env is made again as a whole. The failed step becomes filler, the steps before it bootstrap from the last good
    observation, and the broken episode is not reported. Each restart is logged, and on training workers adds to
    `env_restarts`. The run still fails when:

    - one env fails 6 times in a row without a successful step;
    - one worker's envs have had more than `max_restarts` errors;
    - an env cannot be made at the start of the run;
    - an env returns a NaN, an infinity, or a mask that allows no action;
    - an ordinary env in the worker's own process shows a discrete value out of range.
    """

    policy: Policy | Policies
    has_envs = True
    _on_driver = False  # A handle has none of the instance's attributes.

    num_devices: int | None = None
    """How many of a worker's devices its compiled envs are spread over. By default, all."""

    masked_policies: set[str]
    """The policies that got masks from infos. Their exported files need one."""

    def __init__(
        self,
        env: EnvLike,
        policy: Policy | Policies,
        *,
        num_workers: int = 0,
        envs_per_worker: int = 1,
        columns: int | None = None,
        match: Match | None = None,
        seed: int = 0,
        executor: str | Executor = "ray",
        info_keys: Sequence[str] = (),
        clip_rewards: bool = False,
        remote_envs: RemoteEnvs | None = None,
        on_env_error: Literal["fail", "restart"] = "fail",
        name: str = "workers",
        placement: Placement | None = None,
        timeout_s: float | None = None,
        max_restarts: int = 100,
        act_on_gpu: bool = False,
    ) -> None:
        if not isinstance(policy, Policy | Policies):
            raise ConfigError(f"RolloutWorkers(env, policy) takes a Policy or a store, not {type(policy).__name__}")
        super().__init__(
            name,
            count=max(1, check_count(name, "num_workers", num_workers, minimum=0, maximum=MAX_ACTORS)),
            executor=as_executor(executor if num_workers else "inline"),
            placement=placement,
            env_vars=WORKER_ENV_VARS,
            timeout_s=timeout_s,
            max_restarts=max_restarts,
        )
        self.env = as_factory(env)
        self.policy = policy
        self.envs_per_worker = check_count(name, "envs_per_worker", envs_per_worker, maximum=MAX_ENVS)
        self.columns = check_count(name, "columns", envs_per_worker if columns is None else columns, maximum=MAX_ROWS)
        self.match = match
        if isinstance(policy, Policy) and (match is not None or self.columns != envs_per_worker):
            raise ConfigError(f"{name}: columns and match are for envs with many agents, and need a PolicyStore")
        self.seed: int = check_count(name, "seed", seed, minimum=0)
        self.info_keys = (info_keys,) if isinstance(info_keys, str) else tuple(info_keys)
        if not isinstance(remote_envs, RemoteEnvs | None):
            raise ConfigError(f"{name}: remote_envs must be None or RemoteEnvs(...), not {remote_envs!r}")
        if remote_envs is not None:
            remote_envs.check_sizes(name, workers=self.count, envs_per_worker=self.envs_per_worker)
        if on_env_error not in ("fail", "restart"):
            raise ConfigError(f"{name}: on_env_error must be 'fail' or 'restart', not {on_env_error!r}")
        self.clip_rewards = clip_rewards
        self.remote_envs = remote_envs
        self.on_env_error = on_env_error
        self.act_on_gpu = act_on_gpu
        if act_on_gpu and num_workers:
            self.env_vars = gpu_worker_env_vars(self.placement.gpus)
            leave_gpu_memory_to_actors()
        self.env_steps = 0
        self.env_params: dict[str, object] = {}
        self._first_env_params: dict[str, object] = {}
        self._env_executor = self._own_env_executor = as_executor(executor)
        self._resumes = 0
        self._on_driver = True
        self.masked_policies = set()

    @property
    def policy_names(self) -> Collection[str]:
        return self.policy.roster.names if isinstance(self.policy, Policies) else {self.policy.name}

    @property
    def kinds(self) -> Collection[Policy]:
        return self.policy.kinds.values() if isinstance(self.policy, Policies) else [self.policy]

    def info_fields(self) -> list[str]:
        shapes = sorted(self.env.info_fields.shapes.items())
        return [f"{key}:{'x'.join(map(str, shape))}" if shape else key for key, shape in shapes]

    @property
    def level_name(self) -> str | None:
        return self.policy.exploration.level_name

    @property
    def spaces(self) -> Spaces | None:
        return self.policy.spaces if isinstance(self.policy, Policy) else None

    @property
    def remote_envs_in_processes(self) -> RemoteEnvs | None:
        return None if self._own_env_executor.inline else self.remote_envs

    def set_env_params(self, **params: object) -> None:
        """Sets attributes of every env, from each worker's next request on, as a curriculum needs.

        A request usually begins in the middle of an episode. Restarted envs, replacement workers and resumed runs
        get the current values. Values that are set while no run is going hold from the first reset of every later run,
        and values that are set during a run end with that run.

        Args:
            **params: The new values, by attribute. The env or one of its wrappers must already have each attribute, or
                else the run fails. On an id's own vector env, the attribute is the vector env's. Each env gets a copy.

        Raises:
            ConfigError: It is called on a worker. Call it from a stage after the gather, or from your own loop.
        """
        if not self._on_driver:
            raise ConfigError(f"{self.name}: call set_env_params on the driver, from a stage after the gather")
        params = copy.deepcopy(params)
        self.env_params = {**self.env_params, **params}
        if self.running:
            self._publish_env_params(params)
        else:
            self._first_env_params.update(params)

    def _publish_own_weights(self, worker: int, policy: str, weights: Weights) -> None:
        if isinstance(self.policy, Policy):
            super()._publish_own_weights(worker, policy, _fitted(weights, self.policy))
            return
        listing: Listing = self.publications.common(LISTING_PREFIX + policy)
        if listing.kind is None:
            raise ConfigError(f"{self.name}: {policy!r} is scripted, so it has no weights")
        stashed = self.executor.stash(_fitted(weights, self.policy.kinds[listing.kind]))
        self.publish(LISTING_PREFIX + policy, dataclasses.replace(listing, weights_ref=stashed), index=worker)

    def check(self) -> None:
        self._check_memory()
        self._check_gpu()
        if isinstance(self.policy, Policies):
            if self.env.agent_spaces is None:
                raise ConfigError(f"{self.name}: {self.env!r} has one agent, so it takes a Policy, not a PolicyStore")
            for kind in self.policy.kinds.values():
                if kind.spaces not in self.env.agent_spaces.values():
                    raise ConfigError(f"{self.name}: {kind!r} has {kind.spaces}, and no agent of {self.env!r} does")
                kind.check_acting()
            return
        if self.env.spaces != self.policy.spaces:
            raise ConfigError(
                f"{self.name}: {self.env!r} has {self.env.spaces}, but the policy has {self.policy.spaces}"
            )
        self.policy.check_acting()

    def _check_gpu(self) -> None:
        if self.act_on_gpu and self.executor.inline:
            find_accelerator()
        elif self.act_on_gpu and not self.placement.gpus:
            raise ConfigError(
                f"{self.name}: act_on_gpu needs a GPU, or a share of one, for each worker; "
                "set worker_gpus, such as 0.25, or give a Placement(gpus=...)"
            )

    def _check_memory(self) -> None:
        local, setting = on_this_machine(self.executor), "num_workers" if self.name == "workers" else "their number"
        own_bytes = 0 if self.executor.inline else JAX_ACTOR_BYTES
        if self.remote_envs is not None and not self._env_executor.inline and on_this_machine(self._env_executor):
            actors = self.remote_envs.actors_for(self.envs_per_worker)
            check_processes(f"{self.name}' remote envs", self.count * actors, setting="num_workers x envs_per_worker")
            own_bytes += actors * ACTOR_BYTES
        if local:
            check_processes(self.name, self.count, each_bytes=own_bytes + INLINE_WORKER_BYTES, setting=setting)
        envs = self.envs_per_worker * (self.count if local else 1)
        check_memory(
            f"{self.name}: {envs:,} envs",
            envs * row_bytes(self),
            "lower envs_per_worker or num_workers",
            on_this_machine=local,
        )

    def prefer_executor(self, executor: Executor | None) -> None:
        super().prefer_executor(executor)
        self._env_executor = executor or self._own_env_executor

    def start(self) -> None:
        self.env_steps, self.env_params, self._resumes = 0, {}, 0
        self.masked_policies = set()
        if isinstance(self.policy, Policies):
            self.policy.forget(self)  # A with block can keep the store going from one run to the next.
        super().start()
        if self._first_env_params:
            self.set_env_params(**self._first_env_params)

    def wait_until_ready(self) -> None:
        super().wait_until_ready()
        if isinstance(self.policy, Policies):
            self.policy.publish(self)

    @internal
    def sampler_factory(self) -> SamplerFactory:
        """What each worker makes its sampler with. It is sent there."""
        return built_in_sampler

    def factory(self) -> Callable[[int, int], Worker]:
        spec = WorkerSpec(
            group=self.name,
            env=self.env,
            policy=self.policy.handle(),
            match=self.match,
            columns=self.columns,
            num_workers=self.count,
            num_envs=self.envs_per_worker,
            seed=self.seed,
            info_keys=self.info_keys,
            clip_rewards=self.clip_rewards,
            remote_envs=self.remote_envs,
            env_executor=self._env_executor,
            restart_on_error=self.on_env_error == "restart",
            max_restarts=self.max_restarts,
            num_devices=self.num_devices,
            act_on_gpu=self.act_on_gpu,
        )
        return functools.partial(Worker, spec, self.sampler_factory())

    def receive(self, message: int | set[str]) -> None:
        if isinstance(message, set):
            self.masked_policies |= message
            return
        self.env_steps += message
        if self.level_name is not None:
            self.publish(ENV_STEPS_KEY, self.env_steps)

    def get_state(self) -> State:
        state = {"env_steps": self.env_steps, "env_params": self.env_params, "resumes": self._resumes}
        return state | {"masked": sorted(self.masked_policies)} | self._own_env_params_state()

    def set_state(self, state: State) -> None:
        self.env_steps, self.masked_policies = 0, set(state.get("masked", ()))
        self.receive(state["env_steps"])
        self.set_env_params(**state["env_params"])
        self._restore_own_env_params(state)
        self._resumes = int(state.get("resumes", 0)) + 1  # It goes into every seed, so that none is used again.
        self.publish(RESUMES_KEY, self._resumes)


def _fitted(weights: Weights, policy: Policy) -> Weights:
    """The weights in the network's dtypes. Raises `ConfigError` unless they have its arrays and its normalizers."""
    shapes = policy.model.shapes
    for given, wanted in ((weights.params, shapes), (weights.scales, policy.scales())):
        if unmatched := (given.keys() ^ wanted.keys()) - policy.model.plain_constants:
            path = min(unmatched)
            raise ConfigError(f"a worker's own weights {'lack' if path in wanted else 'have an unknown'} {path!r}")
        for path, array in given.items():
            if array.shape != wanted[path].shape:
                raise ConfigError(
                    f"a worker's own {path!r} has the shape {array.shape}, but {policy!r} needs {wanted[path].shape}"
                )
    with np.errstate(over="ignore"):  # The snapshot refuses what becomes infinite.
        params = {path: array.astype(shapes[path].dtype) for path, array in weights.params.items()}
    return dataclasses.replace(weights, params=snapshot_of(params))


def row_bytes(workers: RolloutWorkers) -> int:
    """The least that a row of the workers' fragments takes: an observation, an action, a reward and three flags."""
    return min((_least_bytes(kind.spaces.observation_space) for kind in workers.kinds), default=0) + 4 + 4 + 3


def _least_bytes(space: Space) -> int:
    """Batches may hold 64-bit numbers in 32 bits. Spaces of other kinds are refused elsewhere, by name."""
    leaves = [leaf for _, leaf in leaf_spaces(space) if isinstance(leaf, LEAF_KINDS)]
    return sum(math.prod(leaf.shape or ()) * min(4, np.dtype(leaf.dtype).itemsize) for leaf in leaves)
