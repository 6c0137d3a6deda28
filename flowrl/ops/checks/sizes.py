"""Checks, before anything starts, that a plan's fragments, batches and updates can fit in memory."""

from __future__ import annotations

from collections.abc import Iterator

from flowrl.dataflow.plan.gathers import Gather, SyncGather
from flowrl.dataflow.plan.step import Site
from flowrl.dataflow.resource import with_dependencies
from flowrl.errors import check_count
from flowrl.learning.devices import finds_accelerator
from flowrl.learning.learner import Learner
from flowrl.learning.single_trainer import as_trainer
from flowrl.learning.trainer import Trainer
from flowrl.limits import MAX_ACTORS, MAX_ROWS, MAX_UPDATES, check_memory, machine_bytes
from flowrl.losses.ppo import GAE
from flowrl.ops.fragments import ConcatBatches, FragmentSource, known_shape
from flowrl.ops.gradients import ComputeGradients
from flowrl.ops.off_policy.nstep import NStepReturns
from flowrl.ops.off_policy.replay import Replay
from flowrl.ops.off_policy.sequences import Sequences
from flowrl.ops.results import naming
from flowrl.ops.train import TrainOneStep
from flowrl.rollout.workers import RolloutWorkers, row_bytes
from flowrl.runtime.locality import on_this_machine


def check_sizes(source: Site) -> None:
    """Raises `WiringError` if the rows of this `ParallelRollouts` cannot fit at some stage of its plan."""
    rollouts, workers = source.step, source.actors
    if not isinstance(rollouts, FragmentSource) or not isinstance(workers, RolloutWorkers):
        return
    each_bytes = row_bytes(workers)
    for site in source.plan:
        with naming(site):
            if isinstance(site.step, Gather):
                check_count(None, "max_in_flight", site.step.max_in_flight, maximum=MAX_ACTORS)
            if site is source or source in site.upstream():
                _check_fragments(site, source, rollouts, each_bytes)
            elif isinstance(site.step, Replay):
                _check_samples(site, site.step, each_bytes)
        if isinstance(site.step, TrainOneStep | ComputeGradients):
            for learner in _learners(site):
                widest = _widest_layer(learner)  # An error in making the network is not this stage's.
                with naming(site):
                    _check_updates(site, learner, widest)


def _check_fragments(site: Site, source: Site, rollouts: FragmentSource, each_bytes: int) -> None:
    step, columns = site.step, rollouts.columns
    rows = columns * check_count(None, "fragment_length", rollouts.fragment_length, maximum=MAX_ROWS)
    remedy = "lower fragment_length or envs_per_worker"
    if isinstance(step, ConcatBatches):
        rows, remedy = check_count(None, "rows", step.rows, maximum=MAX_ROWS), "lower rows (batch_rows), or " + remedy
    elif isinstance(step, NStepReturns):
        rows, remedy = columns * check_count(None, "n", step.n, maximum=MAX_ROWS), "lower n (n_step)"
    elif isinstance(step, Sequences):
        rows, remedy = columns * check_count(None, "burn_in", step.burn_in, 0, maximum=MAX_ROWS), "lower burn_in"
    elif isinstance(step, SyncGather) and site.inputs == (source,):
        rows, remedy = rows * rollouts.actors.count, "lower num_workers, or " + remedy
    elif site is not source and not (isinstance(step, Gather) and site.inputs == (source,)):
        return
    _check_rows(site, rows, each_bytes, remedy)


def _check_samples(site: Site, replay: Replay, each_bytes: int) -> None:
    rows = check_count(None, "batch_size", replay.batch_size, maximum=MAX_ROWS)
    rows *= check_count(None, "updates_per_sample", replay.updates_per_sample, maximum=MAX_UPDATES)
    for holder in site.plan:
        if holder is site or (isinstance(holder.step, Gather) and holder.inputs == (site,)):
            _check_rows(holder, rows, each_bytes, "lower batch_size or updates_per_sample")


def _check_rows(site: Site, rows: int, each_bytes: int, remedy: str) -> None:
    what = f"{rows:,} rows of {each_bytes:,} bytes"
    check_memory(what, rows * each_bytes, remedy, on_this_machine=_is_local(site))


def _check_updates(site: Site, learner: Learner, widest: int) -> None:
    replay = next((earlier.step for earlier in site.upstream() if isinstance(earlier.step, Replay)), None)
    length, columns = known_shape(site) or (1, 0 if replay is None else replay.batch_size)
    rows, blocks = length * columns, 1 if replay is None else replay.updates_per_sample
    name = "epochs x minibatches" + " x updates_per_sample" * (blocks > 1)
    check_count(None, name, blocks * learner.epochs * learner.minibatches, maximum=MAX_UPDATES)
    if learner.minibatches > 1 and learner.shuffle == "rows" and not learner.policy.model.recurrent:
        what = f"the shuffles of {learner.epochs:,} epochs over {rows:,} rows"
        needed = 2 * 4 * blocks * learner.epochs * rows  # Indices of 4 bytes, in order and shuffled.
        check_memory(what, needed, "lower epochs, or use smaller batches", on_this_machine=_is_local(site))
    # An update holds a layer's output and its gradient for a minibatch. GAE runs the network on the whole batch.
    needed = 4 * widest * max(2 * rows // learner.minibatches, rows * isinstance(learner.prepare, GAE))
    if needed > machine_bytes():
        check_memory(
            f"updates on a batch of {rows:,} rows, with a layer of {widest:,} units,",
            needed,
            "use smaller batches or narrower layers",
            on_this_machine=_is_local(site) and not finds_accelerator(),
        )


def _widest_layer(learner: Learner) -> int:
    kernels = [like for path, like in learner.policy.model.shapes.items() if path.endswith("kernel") and like.ndim > 1]
    return max((int(like.shape[-1]) for like in kernels), default=0)


def _learners(site: Site) -> Iterator[Learner]:
    for resource in with_dependencies(site.step.uses()):
        if isinstance(resource, Trainer):
            yield from (one for one in as_trainer(resource).update_settings() if isinstance(one, Learner))


def _is_local(site: Site) -> bool:
    return site.actors is None or on_this_machine(site.actors.executor)
