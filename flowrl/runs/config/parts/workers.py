"""The settings of a plan's rollout workers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.actors.inline import InlineExecutor
from flowrl.dataflow.actors.placement import Placement
from flowrl.envs.remote.actors import RemoteEnvs
from flowrl.errors import ConfigError
from flowrl.limits import MAX_ACTORS, MAX_ENVS, MAX_ROWS
from flowrl.rollout.workers import RolloutWorkers
from flowrl.runs.config.agents import group_agents
from flowrl.runs.config.base import Config, config_fields, default_of, option
from flowrl.runs.config.parts.env import EnvSettings
from flowrl.runs.config.parts.network import AnyPolicy, NetworkSettings
from flowrl.runs.config.parts.optimizer import OptimizerSettings
from flowrl.runs.config.plan_call import SourceConfig
from flowrl.runs.config.scalars import Value
from flowrl.runtime.executor import RayExecutor

_ABOUT_PROCESSES = (
    *("num_workers", "eval_workers", "num_learners", "address", "remote_envs"),
    *("worker_cpus", "worker_gpus", "worker_resources"),
)


class RoundSettings(EnvSettings):
    """How many workers train, and how many rows each makes at a time."""

    num_workers: int = option(
        0, "Rollout workers. 0 means one in this process, and no Ray.", at_least=0, at_most=MAX_ACTORS
    )
    envs_per_worker: int = option(16, "Envs that each worker steps together.", at_least=1, at_most=MAX_ENVS)
    fragment_length: int = option(
        32, "Rows that a worker makes for each env in one request.", at_least=1, at_most=MAX_ROWS
    )

    @property
    def columns(self) -> int:
        """The columns of a fragment: one for each env, or for each agent in them that shares a policy."""
        agents = self.make_env().agent_spaces
        sharing = min(map(len, group_agents(agents).values())) if agents and self.policies == "shared" else 1
        return self.envs_per_worker * sharing

    @property
    def fragment_rows(self) -> int:
        """The rows in one worker's fragment."""
        return self.columns * self.fragment_length

    @property
    def round_rows(self) -> int:
        """The rows in one fragment from every worker."""
        return max(1, self.num_workers) * self.fragment_rows


class ActorSettings(EnvSettings, added=("act_on_gpu", "remote_envs_per_actor")):
    """Where actors run, and what becomes of those that fail. Evaluation needs these too."""

    executor: Literal["ray", "inline"] = option("ray", "Where actors run: on Ray, or all in this process.")
    address: str | None = option(None, "A Ray cluster to attach to. By default a private Ray is started.")
    timeout_s: float | None = option(600.0, "An actor that is silent this long over a request is replaced.", above=0)
    max_restarts: int = option(100, "Lost actors of one kind that are replaced before the run fails.", at_least=0)
    worker_cpus: float | None = option(
        None, "Cores that each worker needs. By default one, shared if too few.", at_least=0
    )
    worker_gpus: float = option(0.0, "GPUs that each worker needs, for its envs or for act_on_gpu.", at_least=0)
    act_on_gpu: bool = option(False, "Run the workers' policy on a GPU: their worker_gpus, or this process's.")
    worker_resources: Mapping[str, float] = option({}, "Custom Ray resources for each worker, such as '{licence: 1}'.")
    strict_placement: bool = option(False, "Fail, rather than spill over, when actors do not fit where they belong.")
    placement_wait_s: float = option(30.0, "How long to wait for a cluster to find room for an actor.", above=0)

    on_env_error: Literal["fail", "restart"] = option("fail", "When an env raises: fail the run, or restart that env.")
    remote_envs: Literal["off", "lockstep", "async"] = option(
        "off", "Put the envs on actors of their own: off, lockstep or async."
    )
    remote_envs_per_actor: int = option(
        1, "Remote envs that share an actor, and each call.", at_least=1, at_most=MAX_ENVS
    )
    remote_min_batch: int = option(1, "Async remote envs that must be ready before the policy acts.", at_least=1)
    remote_wait_s: float = option(0.01, "How long a ready env waits for the others of that batch.", at_least=0)
    env_cpus: float = option(0.0, "Cores that each actor of remote envs needs.", at_least=0)
    env_gpus: float = option(0.0, "GPUs that each actor of remote envs needs.", at_least=0)
    env_resources: Mapping[str, float] = option({}, "Custom Ray resources for each actor of remote envs.")

    def check(self) -> None:
        super().check()
        if self.executor == "inline":
            self.refuse_idle("address", because="the executor is inline")
        if self.remote_envs == "off":
            self.refuse_idle("env_cpus", "env_gpus", "env_resources", because="remote_envs is off")
            Config.built_in(self).refuse_idle("remote_envs_per_actor", because="remote_envs is off")
        if self.remote_envs != "async":
            self.refuse_idle("remote_min_batch", "remote_wait_s", because="remote_envs is not async")
        elif self.remote_min_batch == 1:
            self.refuse_idle("remote_wait_s", because="remote_min_batch is 1")

    def make_executor(self) -> Executor:
        """Where the actors run, as `executor` and `address` say."""
        return InlineExecutor() if self.executor == "inline" else RayExecutor(self.address)

    def make_placement(self, **wishes: Value) -> Placement:
        """A `Placement` with these wishes, and this config's strictness and patience."""
        return Placement(strict=self.strict_placement, wait_s=self.placement_wait_s, **wishes)

    def _workers(
        self, policy: AnyPolicy, *, cpus: float | None, most_envs: int = MAX_ENVS, **options: Value
    ) -> RolloutWorkers:
        """`most_envs` caps the settings that count a worker's remote envs, for workers that have few."""
        if self.on_env_error == "restart" and self.remote_envs == "off" and self.make_env().compiled:
            self.refuse_idle(
                "on_env_error", because=f"{self.make_env()!r} is compiled, and so raises no error in a step"
            )
        workers = RolloutWorkers(
            self.make_env(),
            policy,
            seed=self.seed,
            executor=self.make_executor(),
            info_keys=self.info_keys,
            on_env_error=self.on_env_error,
            remote_envs=None if self.remote_envs == "off" else self._remote_envs(most_envs),
            placement=self.make_placement(cpus=cpus, gpus=self.worker_gpus, resources=self.worker_resources),
            timeout_s=self.timeout_s,
            max_restarts=self.max_restarts,
            **options,
        )
        if isinstance(self, OptimizerSettings):  # Compiled envs in the driver go where the learner is.
            workers.num_devices = self.num_devices
        return workers

    def _remote_envs(self, most_envs: int) -> RemoteEnvs:
        return RemoteEnvs(
            asynchronous=self.remote_envs == "async",
            min_batch=min(self.remote_min_batch, most_envs),
            envs_per_actor=min(Config.built_in(self).remote_envs_per_actor, most_envs),
            wait_s=self.remote_wait_s,
            placement=self.make_placement(cpus=self.env_cpus or None, gpus=self.env_gpus, resources=self.env_resources),
            timeout_s=None if self.timeout_s is None else self.timeout_s / 2,  # So that the env goes, not its worker.
        )


class WorkerSettings(NetworkSettings, ActorSettings, RoundSettings, added=("compiled_in_driver",)):
    """The workers that collect a plan's experience."""

    compiled_in_driver: bool = option(
        True, "With a compiled env, keep the actors in this process unless num_workers or address is changed."
    )

    def check(self) -> None:
        super().check()
        if not Config.built_in(self).compiled_in_driver and not self.make_env().compiled:
            raise ConfigError(f"compiled_in_driver would have no effect, because {self.make_env()!r} is not compiled")

    def make_executor(self) -> Executor:
        """Where the actors run, as `executor` and `address` say.

        With a compiled env they stay in this process, unless a setting that is about other processes has been changed.
        A fragment then takes about as long as sending it would, and on a GPU it is made where the learner is.
        """
        fields = [field for field in config_fields(type(self)) if field.name in _ABOUT_PROCESSES]
        unchanged = all(getattr(self, field.name) == default_of(field) for field in fields)
        if unchanged and Config.built_in(self).compiled_in_driver and self.make_env().compiled:
            return InlineExecutor()
        return super().make_executor()

    def make_workers(self, policy: AnyPolicy) -> RolloutWorkers:
        """The training workers, which act with this policy or store."""
        workers = self._workers(
            policy,
            num_workers=self.num_workers,
            envs_per_worker=self.envs_per_worker,
            columns=self.columns,
            clip_rewards=self.clip_rewards,
            cpus=self.worker_cpus,
            act_on_gpu=Config.built_in(self).act_on_gpu,
        )
        workers.source_config = SourceConfig(self)
        return workers
