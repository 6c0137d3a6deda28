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
        0,
        "The number of worker processes that step envs and collect experience. With 0, the main process collects the "
        "experience itself.",
        at_least=0,
        at_most=MAX_ACTORS,
    )
    envs_per_worker: int = option(
        16,
        "The number of envs in each worker. One call of the policy chooses the actions for all of them.",
        at_least=1,
        at_most=MAX_ENVS,
    )
    fragment_length: int = option(
        32,
        "The number of consecutive steps (rows) that a worker collects from each of its envs before it hands them on "
        "as one fragment.",
        at_least=1,
        at_most=MAX_ROWS,
    )

    @property
    def columns(self) -> int:
        """The number of columns in a fragment: one for each env, or for each of its agents that share a policy."""
        agents = self.make_env().agent_spaces
        sharing = min(map(len, group_agents(agents).values())) if agents and self.policies == "shared" else 1
        return self.envs_per_worker * sharing

    @property
    def fragment_rows(self) -> int:
        """The number of rows in one worker's fragment, which is `columns * fragment_length`."""
        return self.columns * self.fragment_length

    @property
    def round_rows(self) -> int:
        """The number of rows in a round, which is one fragment from every worker."""
        return max(1, self.num_workers) * self.fragment_rows


class ActorSettings(EnvSettings, added=("act_on_gpu", "remote_envs_per_actor")):
    """Where actors run, and what becomes of those that fail. Evaluation needs these too."""

    executor: Literal["ray", "inline"] = option(
        "ray",
        "Where workers and other actors run: in processes of their own (ray), or all in the main process (inline). "
        "An inline run suits a debugger, and its seed repeats it exactly.",
    )
    address: str | None = option(
        None,
        "The address of a running Ray cluster to attach to, or auto to find it. By default flowrl starts a private "
        "Ray on this machine.",
    )
    timeout_s: float | None = option(
        600.0,
        "Replace a worker or other actor that has not answered a request for this many seconds. Set it well above "
        "the time of your slowest fragment or evaluation.",
        above=0,
    )
    max_restarts: int = option(
        100,
        "The number of lost actors of one kind, such as workers, that are replaced before the run fails.",
        at_least=0,
    )
    worker_cpus: float | None = option(
        None,
        "The CPU cores to reserve for each worker. By default each takes one core, and shares it if there are too few.",
        at_least=0,
    )
    worker_gpus: float = option(
        0.0,
        "The GPUs, or the fraction of one, to reserve for each worker. Only its envs use them, unless act_on_gpu is "
        "set.",
        at_least=0,
    )
    act_on_gpu: bool = option(
        False,
        "Run the workers' policy on a GPU rather than on the CPU. Workers on Ray then need worker_gpus, and a worker "
        "in the main process uses that process's first GPU.",
    )
    worker_resources: Mapping[str, float] = option(
        {}, "Custom Ray resources to reserve for each worker, such as '{licence: 1}'."
    )
    strict_placement: bool = option(
        False,
        "Fail if actors do not fit on their preferred nodes and cores, rather than using other nodes or sharing cores.",
    )
    placement_wait_s: float = option(
        30.0,
        "The seconds to wait for the cluster to find room for an actor before the run fails. An autoscaler needs "
        "minutes.",
        above=0,
    )

    on_env_error: Literal["fail", "restart"] = option(
        "fail",
        "What to do when an env raises an exception: end the run (fail), or make that env anew and go on (restart).",
    )
    remote_envs: Literal["off", "lockstep", "async"] = option(
        "off",
        "Run each worker's envs in processes of their own, for envs that are slow or apt to crash. With lockstep, "
        "every step waits for all envs. With async, the policy acts for whichever envs are ready.",
    )
    remote_envs_per_actor: int = option(
        1,
        "The number of remote envs that share one process, in which they step one after another.",
        at_least=1,
        at_most=MAX_ENVS,
    )
    remote_min_batch: int = option(
        1, "The number of envs that must be ready before the policy acts, if remote_envs is async.", at_least=1
    )
    remote_wait_s: float = option(
        0.01,
        "The seconds that a ready remote env waits for remote_min_batch envs to be ready, before the policy acts "
        "anyway.",
        at_least=0,
    )
    env_cpus: float = option(0.0, "The CPU cores to reserve for each process of remote envs.", at_least=0)
    env_gpus: float = option(
        0.0, "The GPUs, or the fraction of one, to reserve for each process of remote envs.", at_least=0
    )
    env_resources: Mapping[str, float] = option({}, "Custom Ray resources to reserve for each process of remote envs.")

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
        """Returns the executor that runs the actors, as `executor` and `address` say."""
        return InlineExecutor() if self.executor == "inline" else RayExecutor(self.address)

    def make_placement(self, **wishes: Value) -> Placement:
        """Returns a `Placement` with this config's `strict_placement` and `placement_wait_s`.

        Args:
            **wishes: The other arguments of `Placement`, such as `cpus` or `beside`.
        """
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
        True,
        "If the env is compiled with JAX, run all actors in the main process, unless you change a setting about "
        "other processes, such as num_workers or address.",
    )

    def check(self) -> None:
        super().check()
        if not Config.built_in(self).compiled_in_driver and not self.make_env().compiled:
            raise ConfigError(f"compiled_in_driver would have no effect, because {self.make_env()!r} is not compiled")

    def make_executor(self) -> Executor:
        """Returns the executor that runs the actors, as `executor` and `address` say.

        With a compiled env the actors stay in this process, unless a setting about other processes has been changed.
        Making a fragment then takes about as long as sending it would, and the fragment is made on the learner's
        device.
        """
        fields = [field for field in config_fields(type(self)) if field.name in _ABOUT_PROCESSES]
        unchanged = all(getattr(self, field.name) == default_of(field) for field in fields)
        if unchanged and Config.built_in(self).compiled_in_driver and self.make_env().compiled:
            return InlineExecutor()
        return super().make_executor()

    def make_workers(self, policy: AnyPolicy) -> RolloutWorkers:
        """Returns the `RolloutWorkers` that collect the plan's experience.

        Workers act on the CPU unless `act_on_gpu` is set. What follows has been run only on CPU devices.

        - With `act_on_gpu`, a worker in the driver acts on the driver's first GPU, and a worker on Ray acts on the GPU
          or the share of one that `worker_gpus` reserves. If JAX finds no GPU there, the run fails at its start. The
          weights stay on the GPU between steps, and so does the recurrent state where envs have one agent.
        - An evaluation worker on Ray acts on a GPU only if `worker_gpus` is set. One in the driver does so only if the
          training worker is in the driver too.
        - By itself, JAX takes three quarters of a GPU's memory in each process. A worker with a share takes memory as
          it needs it, up to that share, and CUDA's own context comes on top. The driver then also takes memory as it
          needs it, unless you have set `XLA_PYTHON_CLIENT_PREALLOCATE` or have used JAX before making the workers.
        - A learner in the driver reserves nothing from Ray, so leave room for it: four workers with `worker_gpus=0.15`
          leave it 40%.
        - Exploration noise is drawn on the CPU either way, so a seed gives the same actions, apart from rounding.

        Args:
            policy: The `Policy` or `PolicyStore` that the workers act with.

        Raises:
            ConfigError: The workers' settings do not fit the env or each other.
        """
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
