"""Runs a learner's losses on a made-up batch, and says what is wrong with them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import jax
import numpy as np

from flowrl.batch import Batch
from flowrl.errors import ConfigError, check_count, suggest
from flowrl.learning.learner import Learner
from flowrl.learning.trainer import Trainer
from flowrl.learning.updates.minibatches import Fields
from flowrl.learning.updates.objective import Evaluated, Objective, Snapshot
from flowrl.losses.context import LossResult
from flowrl.testing.losses.broadcasts import first_broadcast
from flowrl.testing.losses.made_up import LAYOUT, made_up_batch, with_log_prob, with_more_filler, with_other_filler
from flowrl.trees import Array, map_leaves, named_leaves

PRIMES = (11, 13, 17, 19, 23, 29, 31, 37)
"""Numbers of columns, by which an axis of rows can be told from any other."""

MAX_LENGTH = 1000
TOLERANCE = 1e-4


def check_loss(
    learner: Trainer,
    *,
    length: int = 5,
    edit: Callable[[Batch], Batch] | None = None,
    untrained: Sequence[str] = (),
    pairs_rows: bool = False,
) -> None:
    """Checks each of a learner's losses on a made-up batch, without starting anything or changing the learner.

    The check finds these mistakes, but cannot tell whether a formula is the right one; use `check_probe` for that.

    - A wrong shape or an exception, such as a mean in place of a number for each row, or NumPy on a traced array.
    - Rows that are broadcast against each other, as in `[1, B, 1] - [1, B]`, which has the shape `[1, B, B]`.
    - Parameters that get no gradient, as when a term is forgotten or `context.target` stands in place of the model.
    - A NaN or an infinity in a loss, gradient, metric or output of valid rows, as from the square root of 0, or from
      `arctanh` of an action on its bound.
    - A result that changes with the values or the number of filler rows, as `x.mean()` does. A loss that draws random
      numbers is not tried with more filler rows, because its draws could change with the batch's size.

    The batch fits the policy's spaces, and has terminated episodes, truncated episodes and padding. Besides the fields
    of every batch, it has `discount`, `importance_weight` and `return_to_go`, and also `log_prob` and `state` if the
    network gives them.

    Args:
        learner: A `Learner`, such as `plan.resources["learner"]`, or a `PolicyStore`. Its `prepare` is checked too.
        length: The batch's T. Use 1 for a loss that takes only single transitions from replay.
        edit: Adds any other fields that the loss reads, as the stages of the plan would. An example is `lambda batch:
            batch.replace(cost=batch.reward**2)`.
        untrained: The parts of the network that are meant to get no gradient, by attribute path, such as `["critic"]`.
        pairs_rows: Whether the loss is meant to compare every row with every other, as a contrastive loss does.

    Raises:
        AssertionError: A loss has one of the mistakes. The message says what to change.
        ConfigError: An argument is wrong, or the learner could not start.
    """
    found = learner.update_settings() if isinstance(learner, Trainer) else ()
    if not (learners := [one for one in found if isinstance(one, Learner)]):
        raise ConfigError(
            f"check_loss takes a Learner, not a {type(learner).__name__}; "
            "use plan.resources['learner'], or Learner(policy, loss, optax.sgd(0.1))"
        )
    length = check_count("check_loss", "length", length, maximum=MAX_LENGTH)
    untrained = (untrained,) if isinstance(untrained, str) else tuple(untrained)
    paths = [path for one in learners for path in one.policy.model.shapes]
    for part in untrained:
        if not any(_within(path, part) for path in paths):
            known = {path.split("/")[0] for path in paths}
            raise ConfigError(f"check_loss: the network has no parameters under {part!r}; {suggest(part, known)}")
    for one in learners:
        one.check()
        trial = _Trial(one, length, edit)
        for name in one.steps:
            check = _StepCheck(trial, name)
            if not pairs_rows:
                check.broadcasting()
            check.gradients(untrained)
            check.filler()


class _Trial:
    """What all of a learner's losses are tried on.

    Attributes:
        first: The state before the first update, in which the target and the workers have the network's weights.
        later: One in which all three differ, and no layer is 0.
    """

    def __init__(self, learner: Learner, length: int, edit: Callable[[Batch], Batch] | None) -> None:
        self._policy, self._edit, model = learner.policy, edit, learner.policy.model
        self.objective = Objective(model, learner.steps, learner.prepare, learner.schedules)
        params, rng = model.initial_params(0), np.random.default_rng(0)
        variables, key = self.objective.initial_variables(), np.zeros(2, np.uint32)
        self.first = Snapshot(params, params, {}, variables, key, jax.device_put(np.int32(0)))
        moved = {path: params[path] + rng.normal(0, 0.02, params[path].shape) for path in model.trainable}
        moved = {path: moved.get(path, array).astype(array.dtype) for path, array in params.items()}
        self.later = self.first._replace(params=moved, updates=jax.device_put(np.int32(1000)))
        sizes = {size for like in model.shapes.values() for size in like.shape} | {length, length + 1}
        self.widths = sorted(PRIMES, key=lambda prime: any(size % prime == 0 for size in sizes))[:2]
        plain = made_up_batch(self._policy, params, length, self.widths[0])
        self._plain = with_log_prob(plain, self._policy, params)
        self.batch = self._edited(self._plain)

    def shaped(self, length: int, columns: int) -> Batch:
        """A batch that is good only for tracing."""
        batch = made_up_batch(self._policy, self.first.params, length, columns)
        return self._edited(batch.replace(log_prob=batch.reward if "log_prob" in self._plain else None))

    def _edited(self, batch: Batch) -> Batch:
        edited = batch if self._edit is None else self._edit(batch)
        if not isinstance(edited, Batch) or edited.valid.shape != batch.valid.shape:
            raise ConfigError(f"check_loss: edit must return a Batch of the shape that it was given, not {edited!r}")
        return self.objective.model.narrowing.batch(edited)


class _StepCheck:
    """The checks of one loss."""

    def __init__(self, trial: _Trial, name: str) -> None:
        self._trial, self._name, loss = trial, name, trial.objective.steps[name].loss
        self._label = getattr(loss, "__qualname__", type(loss).__name__).rpartition("<locals>.")[2]
        self._label += "" if len(trial.objective.steps) == 1 else f", in the step {name!r},"
        # Optimizing takes longer than it saves, unless there are convolutions.
        quick = {} if trial.objective.model.has_convolutions() else {"xla_backend_optimization_level": 0}
        self._compiled = jax.jit(self._evaluate, static_argnums=0, compiler_options=quick)

    def broadcasting(self) -> None:
        trial = self._trial
        for length in sorted({1, trial.batch.length}):  # Where T is 1, more shapes broadcast instead of failing.
            # A size of the loss's own may happen to be a multiple of one width, but hardly of both.
            found = self._broadcast(length, trial.widths[0])
            if found is not None and self._broadcast(length, trial.widths[1]) is not None:
                self._fail(
                    f"combines every row with every other: {found}, on a batch with T={length} and B={trial.widths[0]}",
                    "give both sides the same shape, such as by dropping a last axis of size 1 with x[..., 0]. "
                    "If it is meant, pass pairs_rows=True",
                )

    def gradients(self, untrained: Sequence[str]) -> None:
        trial, reached = self._trial, set[str]()
        for at, when in ((trial.first, "before the first update"), (trial.later, "once the weights have moved")):
            results = self._results(at, trial.batch)
            if faults := [what for what, values in results.items() if not np.isfinite(values).all()]:
                self._fail(
                    f"gives a NaN or an infinity in {faults[0]}, on valid rows, {when}",
                    "keep the arguments of log, sqrt, norms and divisions away from 0, and those of arctanh away from "
                    "1. A jnp.where around the result does not protect the gradient; put one around the argument too",
                )
            reached |= {what for what, values in results.items() if values.any()}
        paths = trial.objective.steps[self._name].paths(trial.objective.model)
        # A normalization after a layer cancels its bias, so the layer's kernel answers for both.
        missing = [
            path
            for path in paths
            if not {_gradient_of(path), _gradient_of(path.removesuffix("bias") + "kernel")} & reached
            and not any(_within(path, part) for part in untrained)
        ]
        if missing:
            self._fail(
                f"gives no gradient to {', '.join(map(repr, _parts(missing, paths)))}",
                "look for a term that is left out, a stop_gradient, an argmax or a draw that cuts the path, or "
                "context.target in the place of the model. If it is meant, name those parts in untrained=, or leave "
                "them out of the LearningStep's params",
            )

    def filler(self) -> None:
        batch, at = self._trial.batch, self._trial.later
        expected = self._results(at, batch)
        for how, other in self._other_fillers(expected):
            if (what := _differing(expected, self._results(at, other))) is not None:
                self._fail(
                    f"depends on filler: {what} changes with {how}",
                    "take any statistic across rows with context.mean(x, batch.valid) or context.standardize, "
                    "return metrics for each row, and stop any sum along time where batch.valid is False",
                )

    def _other_fillers(self, expected: dict[str, Array]) -> Iterator[tuple[str, Batch]]:
        batch, at = self._trial.batch, self._trial.later
        for name in batch.fields:
            if name not in LAYOUT:
                yield f"the filler rows' {name!r}", with_other_filler(batch, name)
        # In a wider batch, a loss that draws random numbers may get other ones for the same rows.
        if _differing(expected, self._results(at._replace(key=np.ones(2, np.uint32)), batch)) is None:
            yield "the number of filler rows", with_more_filler(batch)

    def _broadcast(self, length: int, columns: int) -> str | None:
        fields = self._trial.shaped(length, columns).fields
        with contextlib.suppress(Exception):  # It may need a longer batch. Any other fault shows when it is run.
            return first_broadcast(jax.make_jaxpr(self._forward)(self._trial.first, fields), columns)
        return None

    def _results(self, at: Snapshot, batch: Batch) -> dict[str, Array]:
        """All that a learner takes from the loss, under the words that errors use for it."""
        for guards_filler in (False, True):  # As a learner does, since a loss may be NaN in filler.
            try:
                step: Evaluated = jax.device_get(self._compiled(guards_filler, at, batch.fields))
            except Exception as error:
                self._fail_to_run(error, batch)
            if np.isfinite(step.metrics["gradient_norm"]):
                break
        metrics = {name: value for name, value in step.metrics.items() if name != "gradient_norm"}
        outputs = map_leaves(lambda leaf: leaf[batch.valid], step.outputs)
        return {
            "the loss": np.asarray(metrics.pop("loss")),
            **{_gradient_of(path): values for path, values in step.gradients.items()},
            **{f"the metric {name!r}": np.asarray(value) for name, value in metrics.items()},
            **{f"the output {name!r}": values for name, values in named_leaves(outputs)},
            **{f"the running statistic {path!r}": values for path, values in step.statistics.items()},
        }

    def _evaluate(self, guards_filler: bool, at: Snapshot, fields: Fields) -> Evaluated:
        objective = dataclasses.replace(self._trial.objective, guards_filler=guards_filler)
        return objective.evaluate(self._name, at, objective.prepared(at, Batch.unchecked(dict(fields))))

    def _forward(self, at: Snapshot, fields: Fields) -> LossResult:
        objective = self._trial.objective
        observed = objective.model.with_observations(objective.prepared(at, Batch.unchecked(dict(fields))), {})
        return objective.run_loss(self._name, at.params, observed, objective.context(at, 0, None))[0]

    def _fail_to_run(self, error: Exception, batch: Batch) -> NoReturn:
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            advice = "use jnp in the place of NumPy, and jnp.where in the place of `if` and of indexing with a mask"
        elif isinstance(error, AttributeError | KeyError):
            advice = "add a field that stages of the plan would add with edit=lambda batch: batch.replace(...)"
        else:
            advice = (
                "keep one number for each row, [T, B], and leave the mean to the learner; obs has T + 1 rows, and "
                "unroll(model, batch) gives T. If the loss takes only single transitions, pass length=1"
            )
        problem = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
        self._fail(f"fails on a batch with T={batch.length} and B={batch.columns}: {problem}", advice, error)

    def _fail(self, problem: str, advice: str, cause: Exception | None = None) -> NoReturn:
        raise AssertionError(f"{self._label} {problem}.\nTo fix it, {advice}.") from cause


def _gradient_of(path: str) -> str:
    return f"the gradient of {path!r}"


def _within(path: str, part: str) -> bool:
    return f"{path}/".startswith(f"{part}/")


def _parts(missing: Sequence[str], paths: Sequence[str]) -> list[str]:
    """The largest parts of the network whose arrays are all among the missing."""

    @functools.cache
    def is_missing(part: str) -> bool:
        return all(path in missing for path in paths if _within(path, part))

    def largest(keys: list[str]) -> str:
        return next(filter(is_missing, ("/".join(keys[: depth + 1]) for depth in range(len(keys)))))

    return list(dict.fromkeys(largest(path.split("/")) for path in missing))


def _differing(expected: dict[str, Array], found: dict[str, Array]) -> str | None:
    """The first result that differs by more than rounding explains."""
    for what, values in expected.items():
        tolerance = TOLERANCE * max(0.1, float(np.abs(values).max(initial=0)))
        if not np.allclose(found[what], values, rtol=0, atol=tolerance):
            return what
    return None
