"""Old names, until `Evaluate` uses `flowrl.learning.single_trainer`."""

from typing import Any, TypeAlias

from flowrl.learning.single_trainer import as_trainer, check_trainer

Trainable: TypeAlias = Any


def as_local_learner(step: object, learner: Any) -> Any:
    check_trainer(step, learner)
    return learner


def send_weights(learner: Any, workers: Any) -> None:
    as_trainer(learner).send_weights(workers)
