"""The settings of plans that learn from a dataset, and the source that is made from them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from flowrl.batch import DEFAULT_POLICY
from flowrl.dataflow.operator import Chain, Operator
from flowrl.datasets.dataset import Dataset
from flowrl.envs.factory import EnvFactory, Spaces
from flowrl.envs.previous import Previous
from flowrl.errors import ConfigError
from flowrl.learning.learner import Learner
from flowrl.limits import MAX_ROWS, MAX_UPDATES
from flowrl.ops.dataset import ReadDataset
from flowrl.ops.results import TrainResult
from flowrl.policies.exploration import Exploration
from flowrl.policies.network import Network
from flowrl.policies.policy import Policy
from flowrl.policies.roster import Match
from flowrl.runs.config.base import Config, config_fields, option
from flowrl.runs.config.parts.evaluation import EvaluationSettings
from flowrl.runs.config.parts.learners import LearnerSettings
from flowrl.runs.config.parts.memory import MemorySettings
from flowrl.runs.config.parts.optimizer import AnyLearner
from flowrl.runs.config.parts.workers import ActorSettings
from flowrl.runs.config.plan_call import SourceConfig

SEQUENCE_LENGTH = 16
"""For a network with memory, unless the config has another."""

_OF_ANY_ACTOR = {"address", "timeout_s", "max_restarts", "strict_placement", "placement_wait_s"}


class OfflineConfig(EvaluationSettings, LearnerSettings, MemorySettings):
    """The settings of a plan that learns from a dataset.

    Such a plan has a learner and no training workers. It needs an env only to evaluate on.
    """

    env: str | Callable[..., Any] | None = option(
        None,
        "An env to evaluate the policy on: a Gymnasium id, or module:name of a class or function that makes the env. "
        "Training itself needs no env.",
    )  # type: ignore[assignment]
    dataset: str | None = option(
        None, "The logged episodes to learn from, given as a Minari id or as the dataset's folder."
    )
    batch_size: int = option(
        256, "The number of rows (logged steps) that each update trains on.", at_least=1, at_most=MAX_ROWS
    )
    updates_per_sample: int = option(
        50,
        "The number of updates whose batches are drawn from the dataset together and trained on in one call. A "
        "higher value lowers the overhead of each update.",
        at_least=1,
        at_most=MAX_UPDATES,
    )
    sequence_length: int | None = option(
        None,
        "Train on sequences of this many consecutive steps. By default a network with memory trains on sequences of "
        f"{SEQUENCE_LENGTH}, and any other on single transitions.",
        at_least=1,
        at_most=MAX_ROWS,
    )
    burn_in: int | None = option(
        None,
        "The number of earlier steps that are replayed before each sequence, only to warm up the network's memory. "
        "By default it equals sequence_length.",
        at_least=0,
        at_most=MAX_ROWS,
    )
    normalize_obs: bool = option(True, "Standardize observations by the dataset's mean and variance.")
    learning_rate: float = 1e-3
    max_gradient_norm: float | None = None
    eval_every_updates: int = option(
        1000,
        "If an env is given, evaluate the policy without exploration at intervals of this many updates. With 0, "
        "there is no evaluation.",
        at_least=0,
    )

    def check(self) -> None:
        super().check()
        self.refuse_idle("policies", "policy_cache", because="a dataset has one agent")
        self.refuse_idle("info_fields", because="only a dataset's action masks are read from its infos")
        several_learners = Config.built_in(self).num_learners > 1
        if self.env is None:
            of_envs = {field.name for field in config_fields(ActorSettings)} - {"seed", "observe_previous", "executor"}
            of_envs -= _OF_ANY_ACTOR if several_learners else set()
            evaluation = ["eval_episodes", "eval_workers", *["eval_every_updates"] * bool(self.eval_every_updates)]
            self.refuse_idle(*of_envs, *evaluation, because="there is no env to evaluate on")
        elif not self.eval_workers and not several_learners and self.remote_envs == "off":
            self.refuse_idle("address", because="eval_workers is 0, so nothing runs on Ray")

    def make_env(self) -> EnvFactory:
        """Returns the `EnvFactory` for evaluation. Without `env`, using that factory raises `ConfigError`."""
        return EnvFactory(_no_env) if self.env is None else super().make_env()

    @property
    def spaces(self) -> Spaces:
        """The policy's observation and action spaces: those of the env if there is one, and otherwise the dataset's.

        Raises:
            ConfigError: `dataset` is not set, or the env has many agents.
        """
        logged = self._dataset.spaces
        if self.env is None:
            return Spaces(Previous(*logged).observation_space, logged.action_space) if self.observe_previous else logged
        if self.make_env().agent_spaces is not None:
            raise ConfigError(f"{self.make_env()!r} has many agents, but a dataset holds the episodes of one")
        return self.make_env().spaces

    def make_policy(self, network: Network, *, exploration: Exploration | None = None) -> Policy:
        """Returns a `Policy` for `spaces`.

        Args:
            network: The policy's network, as `make_network` returns it.
            exploration: How the policy acts when it samples. By default it draws from the network's distribution.
        """
        return self.make_kind(network, self.spaces, name=DEFAULT_POLICY, exploration=exploration)

    def make_source(self, learner: Learner, *, n_step: int = 1) -> ReadDataset:
        """Returns the `ReadDataset` source that draws the learner's batches from the dataset.

        Args:
            learner: The learner that trains on the batches.
            n_step: The number of rewards that each row sums before it bootstraps.

        Raises:
            ConfigError: `dataset` is not set, or `burn_in` is set although the plan trains on single transitions.
        """
        length = self.sequence_length or (SEQUENCE_LENGTH if learner.policy.model.recurrent else None)
        if length is None:
            self.refuse_idle("burn_in", because="the network has no memory and sequence_length is not set")
        source = ReadDataset(
            self._dataset,
            learner.policy,
            batch_size=self.batch_size,
            updates_per_sample=self.updates_per_sample,
            n_step=n_step,
            gamma=self.gamma,
            sequence_length=length,
            burn_in=(length or 0) if self.burn_in is None else self.burn_in,
            clip_rewards=self.clip_rewards,
            seed=self.seed,
        )
        source.reader.source_config = SourceConfig(self)
        return source

    def make_evaluation(self, learner: AnyLearner, *, match: Match | None = None) -> Operator[TrainResult, TrainResult]:
        """Returns an `Evaluate` stage with workers of its own, or an empty chain if there is no env or no evaluation.

        Args:
            learner: The learner whose policy is evaluated.
            match: Assigns policies to agents. A dataset has one agent, so leave it at None.
        """
        return Chain() if self.env is None else super().make_evaluation(learner, match=match)

    @functools.cached_property
    def _dataset(self) -> Dataset:
        if self.dataset is None:
            raise ConfigError("this plan learns from logged episodes; set dataset to a Minari id or a dataset's folder")
        return Dataset(self.dataset)


def _no_env() -> NoReturn:
    raise ConfigError("this plan has no env; set env to a Gymnasium id, or to module:factory")
