"""What the parts of one worker share: its settings, its seeds and its counters."""

from __future__ import annotations

import collections
import dataclasses
import functools

from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.context import derive_seed
from flowrl.envs.factory import EnvFactory
from flowrl.envs.remote.actors import EnvActors, RemoteEnvs
from flowrl.envs.remote.host import Env, Host, Reply
from flowrl.envs.remote.hosted import HostedEnvs, LocalEnvs
from flowrl.envs.restarts import EnvRestarts
from flowrl.policies.exploration import Exploration
from flowrl.policies.policy import Policy
from flowrl.policies.roster import Match, PolicySet
from flowrl.trees import Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """The settings that all workers of a group are made from."""

    group: str
    env: EnvFactory
    policy: Policy | PolicySet
    match: Match | None
    columns: int
    num_workers: int
    num_envs: int
    seed: int
    info_keys: tuple[str, ...]
    clip_rewards: bool
    remote_envs: RemoteEnvs | None
    env_executor: Executor
    restart_on_error: bool
    max_restarts: int
    num_devices: int | None = None
    act_on_gpu: bool = False


class WorkerContext:
    """One life of one worker.

    Attributes:
        restart: How often the worker had been replaced.
        env_steps: The steps of the whole group, which exploration schedules follow.
        resumes: How often the run has been resumed.
        counts: What to add to the run's counters with the next fragments.
    """

    def __init__(self, spec: WorkerSpec, index: int, restart: int) -> None:
        self.spec, self.index, self.restart = spec, index, restart
        self.env_steps = self.resumes = 0
        self.counts: dict[str, int] = collections.defaultdict(int)
        self._label = f"{spec.group}[{index}]"
        self.env_restarts = EnvRestarts(self._label, spec.max_restarts, lambda n: self.env_seed("restarted envs", n))

    def seed(self, *use: str | int) -> int:
        """A seed that no other use, worker, replacement or resumed run gets."""
        resumed = ("resume", self.resumes) if self.resumes else ()
        return derive_seed(self.spec.seed, self.spec.group, self.index, self.restart, *use, *resumed)

    def env_seed(self, *use: str | int) -> int:
        return self.seed(*use) // 4  # Some envs need seed + index to fit an int32.

    def levels(self, exploration: Exploration) -> Array:
        """How much each env explores now: its epsilon, say."""
        return exploration.levels(
            env_steps=self.env_steps, worker=self.index, num_workers=self.spec.num_workers, num_envs=self.spec.num_envs
        )

    def hosted_envs(self, host: type[Host[Env, Reply]]) -> HostedEnvs[Reply]:
        """The worker's envs, each in a `host`: on actors if they are remote, or else here. They are not started."""
        spec, name = self.spec, f"{self._label}.envs"
        make = functools.partial(host, spec.env.singly(), spec.info_keys, name, self.index)
        if spec.remote_envs is None:
            return LocalEnvs(name, make, spec.num_envs, self.env_restarts if spec.restart_on_error else None)
        return EnvActors(
            name,
            make,
            spec.remote_envs,
            count=spec.num_envs,
            executor=spec.env_executor,
            seed=self.seed("arrivals"),
            env_restarts=self.env_restarts,
            restart_on_error=spec.restart_on_error,
            max_restarts=spec.max_restarts,
        )
