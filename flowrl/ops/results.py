"""The items that training yields, and how stages word their refusals."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from flowrl.batch import DEFAULT_POLICY, Batch
from flowrl.dataflow.plan.step import Site
from flowrl.errors import ConfigError
from flowrl.rollout.episodes import Episode
from flowrl.trees import Tree

EPISODES = "episodes"
"""The topic under which a run records finished training episodes."""

EVALUATIONS = "evaluations"
"""The topic under which a run records finished evaluations."""


def evaluations_of(stage: str) -> str:
    """The topic that has only one stage's evaluations."""
    return f"{EVALUATIONS}/{stage}"


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The outcome of one evaluation by `Evaluate`.

    Attributes:
        episodes: The episodes that were played.
        updates: The learner's update count in the weights that played them.
    """

    episodes: tuple[Episode, ...]
    updates: int

    @property
    def return_mean(self) -> float:
        """The episodes' mean return."""
        return sum(episode.total_reward for episode in self.episodes) / len(self.episodes)

    @property
    def length_mean(self) -> float:
        """The episodes' mean length, in env steps."""
        return sum(episode.length for episode in self.episodes) / len(self.episodes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainResult:
    """The outcome of training on one batch, which `TrainOneStep` and `ApplyGradients` yield.

    Attributes:
        policy: The name of the policy that was trained.
        updates: The learner's update count after this batch.
        metrics: The loss's metrics, with `loss` and `gradient_norm`, as means over the batch's updates.
        batch: The batch that was trained on, or None after `ApplyGradients` and with `LearnerActors`.
        outputs: The loss's outputs for each row of the batch, such as `td_error`, each [T, B, ...].
        weights_lag: The number of updates between the oldest weights that collected the batch and the training on it,
            or None for a sample from replay.
        episodes: The episodes that the workers have finished since this stage's previous result.
        evaluation: An evaluation that has just finished, which `Evaluate` sets, or else None.
    """

    policy: str = DEFAULT_POLICY
    updates: int = 0
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    batch: Batch | None = dataclasses.field(default=None, repr=False)
    outputs: Mapping[str, Tree] = dataclasses.field(default_factory=dict, repr=False)
    weights_lag: int | None = None
    episodes: tuple[Episode, ...] = dataclasses.field(default=(), repr=False)
    evaluation: Evaluation | None = dataclasses.field(default=None, repr=False)


def expect(item: object, kind: type, remedy: str) -> None:
    """Raises unless a stage was handed the kind of item that it takes."""
    if not isinstance(item, kind):
        raise TypeError(f"it takes a {kind.__name__}, but got a {type(item).__name__}; {remedy}")


@contextlib.contextmanager
def naming(site: Site) -> Iterator[None]:
    """Turns a `ConfigError` into the `WiringError` of this stage."""
    try:
        yield
    except ConfigError as error:
        raise site.error(str(error)) from error
