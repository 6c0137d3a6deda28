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
    """The episodes of one evaluation, and the learner's update count in the weights that played them."""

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
    """What one batch of training gave.

    Attributes:
        policy: The policy that was trained.
        updates: The learner's update count afterwards.
        metrics: The loss's metrics, with `loss` and `gradient_norm`, as means over the batch's updates.
        batch: What was trained on. None after `ApplyGradients`.
        outputs: The loss's outputs for each of the batch's rows, such as `td_error`.
        weights_lag: Updates between the oldest weights that made the batch and its training. None for replay.
        episodes: The episodes that the workers finished since this stage's previous result.
        evaluation: Set by `Evaluate`, on the first result after an evaluation has finished.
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
