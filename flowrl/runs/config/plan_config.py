"""Makes a plan's resources from the settings that most plans share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias, overload

import optax

from flowrl.batch import DEFAULT_POLICY
from flowrl.dataflow.actors.executor import Executor
from flowrl.dataflow.actors.inline import InlineExecutor
from flowrl.dataflow.actors.placement import Placement
from flowrl.dataflow.operator import Chain, Operator
from flowrl.envs.factory import EnvFactory, Spaces
from flowrl.envs.remote.actors import RemoteEnvs
from flowrl.learning.learner import Learner
from flowrl.learning.store.policy_store import PolicyStore
from flowrl.learning.updates.objective import LearningStep
from flowrl.limits import MAX_UNITS
from flowrl.losses.context import Loss
from flowrl.ops.evaluation import Evaluate
from flowrl.ops.results import TrainResult
from flowrl.policies.exploration import Exploration
from flowrl.policies.network import Network
from flowrl.policies.policy import Policy
from flowrl.policies.roster import Match
from flowrl.rollout.workers import RolloutWorkers
from flowrl.runs.config.agents import group_agents, make_store
from flowrl.runs.config.base import option
from flowrl.runs.config.plan_settings import PlanSettings
from flowrl.runs.origin import remember
from flowrl.runtime.executor import RayExecutor

AnyPolicy: TypeAlias = Policy | PolicyStore
Losses: TypeAlias = Loss | Mapping[str, Loss]
Optimizer: TypeAlias = optax.GradientTransformation | None
AnyLearner: TypeAlias = Learner | PolicyStore


class PlanConfig(PlanSettings):
    """Settings for a plan with an env, workers and a learner. Its `make_` methods build those."""

    def check(self) -> None:
        self.make_env()
        super().check()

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

    def make_env(self) -> EnvFactory:
        """The env's description, with `env_kwargs`. It is the same object on every call."""
        return self._env

    def make_executor(self) -> Executor:
        """Where the actors run, as `executor` and `address` say."""
        return InlineExecutor() if self.executor == "inline" else RayExecutor(self.address)

    def make_placement(self, **wishes: Any) -> Placement:
        """A `Placement` with these wishes, and this config's strictness and patience."""
        return Placement(strict=self.strict_placement, wait_s=self.placement_wait_s, **wishes)

    def make_network(self, built_in: Callable[..., Any], own: Network | None = None, *fields: str) -> Network:
        """The user's own network, or else the built-in one with `hidden_sizes` and the named fields."""
        fields = ("hidden_sizes", *self._torso_fields(), *fields)
        if own is None:
            return functools.partial(built_in, **{name: getattr(self, name) for name in fields})
        self.refuse_idle(*fields, because="the plan was given a network of your own")
        return own

    def make_loss(self, built_in: Callable[..., Loss], own: Loss | None = None, *fields: str) -> Loss:
        """The user's own loss, or else the built-in one with the named fields."""
        if own is None:
            return built_in(**{name: getattr(self, name) for name in fields})
        # The discount also serves n-step returns, GAE and reward normalization.
        self.refuse_idle(*set(fields) - {"gamma"}, because="the plan was given a loss of your own")
        return own

    def make_policy(self, network: Network, *, exploration: Exploration | None = None) -> AnyPolicy:
        """A `Policy`, or for an env with many agents, a `PolicyStore`."""
        make = functools.partial(self.make_kind, network, exploration=exploration)
        if (agents := self.make_env().agent_spaces) is None:
            self.refuse_idle("policies", "policy_cache", because="the env has one agent")
            return make(self.make_env(), name=DEFAULT_POLICY)
        return make_store(agents, make, shared=self.policies == "shared", cache_size=self.policy_cache, seed=self.seed)

    def make_kind(
        self, network: Network, spaces: EnvFactory | Spaces, *, name: str, exploration: Exploration | None = None
    ) -> Policy:
        """One `Policy` with this config's normalizers, for a `PolicyStore` that the plan puts together itself."""
        return Policy(
            spaces,
            network,
            exploration=exploration,
            normalize_obs=self.normalize_obs,
            normalize_rewards_gamma=self.gamma if self.normalize_rewards else None,
            name=name,
        )

    def make_workers(self, policy: AnyPolicy) -> RolloutWorkers:
        """The training workers, which act with this policy or store."""
        workers = self._workers(policy, "workers", self.num_workers, self.envs_per_worker, columns=self.columns)
        remember(workers, self)
        return workers

    def make_optimizer(self, *, every_updates: int = 1) -> optax.GradientTransformation:
        """Adam with this step size, decay and gradient clipping, for a step that runs that often."""
        final = self.learning_rate if self.decay_updates is None else self.final_learning_rate
        # Always a schedule, so that the optimizer's state has one structure whatever the settings.
        step_size = optax.linear_schedule(self.learning_rate, final, self.decay_updates or 1)
        adam = optax.adam(lambda count: step_size((count + 1) * every_updates - 1), eps=1e-5)
        clip = optax.identity() if self.max_gradient_norm is None else optax.clip_by_global_norm(self.max_gradient_norm)
        return optax.flatten(optax.chain(clip, adam))

    @overload
    def make_learner(self, policy: Policy, loss: Losses, optimizer: Optimizer = None, **options: Any) -> Learner: ...
    @overload
    def make_learner(
        self, policy: AnyPolicy, loss: Losses, optimizer: Optimizer = None, **options: Any
    ) -> AnyLearner: ...
    def make_learner(
        self,
        policy: AnyPolicy,
        loss: Loss | Mapping[str, Loss],
        optimizer: optax.GradientTransformation | None = None,
        *,
        every_updates: Mapping[str, int] | None = None,
        **options: Any,
    ) -> AnyLearner:
        """A `Learner` with these options, and the user's own optimizer or else `make_optimizer()`.

        Several losses are steps, in order, and each trains the part of the network that its key names.
        `every_updates` then says which of them run less often. A store gets a learner for each of its kinds,
        and is returned itself.
        """
        if isinstance(policy, PolicyStore):
            for kind in policy.kinds.values():
                policy._teach(self._learner(kind, loss, optimizer, every_updates or {}, options))
            return policy
        return self._learner(policy, loss, optimizer, every_updates or {}, options)

    def _learner(
        self,
        policy: Policy,
        loss: Loss | Mapping[str, Loss],
        optimizer: optax.GradientTransformation | None,
        every_updates: Mapping[str, int],
        options: dict[str, Any],
    ) -> Learner:
        if optimizer is not None:
            idle = ("learning_rate", "decay_updates", "final_learning_rate", "max_gradient_norm")
            self.refuse_idle(*idle, because="the plan was given an optimizer of your own")
        options = {"num_devices": self.num_devices, "bfloat16": self.bfloat16, "seed": self.seed, **options}
        if not isinstance(loss, Mapping):
            return Learner(policy, loss, optimizer or self.make_optimizer(), **options)
        periods = {part: every_updates.get(part, 1) for part in loss}
        steps = {
            part: LearningStep(
                loss[part], optimizer or self.make_optimizer(every_updates=every), params=(part,), every_updates=every
            )
            for part, every in periods.items()
        }
        return Learner(policy, steps=steps, **options)

    def make_evaluation(self, learner: AnyLearner, *, match: Match | None = None) -> Operator[TrainResult, TrainResult]:
        """An `Evaluate` stage with workers of its own, or no stage at all if evaluation is off."""
        if not self.eval_every_updates:
            return Chain()
        envs = min(32, -(-self.eval_episodes // max(1, self.eval_workers)))
        workers = self._workers(learner.policy, "eval_workers", self.eval_workers, envs, match=match)
        parallel = self.eval_workers > 0
        return Evaluate(
            learner, workers, every_updates=self.eval_every_updates, episodes=self.eval_episodes, parallel=parallel
        )

    @functools.cached_property
    def _env(self) -> EnvFactory:
        return EnvFactory(
            self.env,
            kwargs=self.env_kwargs,
            native_vector=self.native_vector,
            observe_previous=self.observe_previous,
            global_state=getattr(self, "global_state", False),  # Only plans whose critic can use it have the field.
        )

    def _torso_fields(self) -> tuple[str, ...]:
        """Only those in use, so that `make_network` also serves a network without a `Torso`."""
        return () if self.cnn == "auto" else ("cnn",)

    def _remote_envs(self, count: int) -> RemoteEnvs | None:
        if self.remote_envs == "off":
            return None
        return RemoteEnvs(
            asynchronous=self.remote_envs == "async",
            min_batch=self.remote_min_batch if count == self.envs_per_worker else min(self.remote_min_batch, count),
            wait_s=self.remote_wait_s,
            placement=self.make_placement(cpus=self.env_cpus or None, gpus=self.env_gpus, resources=self.env_resources),
            timeout_s=None if self.timeout_s is None else self.timeout_s / 2,  # So that the env goes, not its worker.
        )

    def _workers(self, policy: AnyPolicy, name: str, count: int, envs: int, **options: Any) -> RolloutWorkers:
        # Evaluation is idle most of the time, so it reserves no core unless that was asked for.
        cpus = 0.0 if self.worker_cpus is None and name != "workers" else self.worker_cpus
        return RolloutWorkers(
            self.make_env(),
            policy,
            num_workers=count,
            envs_per_worker=envs,
            seed=self.seed,
            executor=self.make_executor(),
            info_keys=self.info_keys,
            clip_rewards=self.clip_rewards,
            on_env_error=self.on_env_error,
            remote_envs=self._remote_envs(envs),
            name=name,
            placement=self.make_placement(cpus=cpus, gpus=self.worker_gpus, resources=self.worker_resources),
            timeout_s=self.timeout_s,
            max_restarts=self.max_restarts,
            **options,
        )


class MemoryConfig(PlanConfig):
    """Settings for a plan whose built-in network can be recurrent."""

    memory: Literal["none", "lstm", "gru"] = option("none", "The built-in network's memory: none, lstm or gru.")
    memory_size: int = option(64, "The memory's units.", at_least=1, at_most=MAX_UNITS)

    def check(self) -> None:
        super().check()
        if self.memory == "none":
            self.refuse_idle("memory_size", because="memory is none")

    def _torso_fields(self) -> tuple[str, ...]:
        return (*super()._torso_fields(), *(() if self.memory == "none" else ("memory", "memory_size")))
