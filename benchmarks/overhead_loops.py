"""A workload's plan against the same workers, buffer and learner, called in a plain loop.

The loops keep no counters, metrics, episodes or timings, and survive no failure. Each shares its plan's learner, so
that both sides act with the same weights, and see episodes of the same length.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pathlib
import pickle
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cloudpickle

import flowrl
from flowrl.cli.registry import find_plan
from flowrl.rollout.group import ENV_STEPS_KEY
from flowrl.runs.config.file import read_config_file
from flowrl.runtime.wire import pack, unpack

WORKLOADS = pathlib.Path(__file__).parent / "workloads"
WARM_UP_S = 1.0


def ppo_loop(config: Any, resources: Mapping[str, Any]) -> Iterator[object]:
    learner = resources["learner"]
    with contextlib.closing(resources["workers"].factory()(0, 0)) as worker:
        while True:
            worker.receive(learner.weights_key, learner.weights())
            yield learner.train(worker.sample(config.fragment_length).batch)


def dqn_loop(config: Any, resources: Mapping[str, Any]) -> Iterator[object]:
    learner, buffer = resources["learner"], resources["replay"].factory()(0, 0)
    returns, env_steps, credit = flowrl.NStepReturns(n=config.n_step, gamma=config.gamma), 0, 0.0
    with contextlib.closing(resources["workers"].factory()(0, 0)) as worker:
        while True:
            worker.receive(learner.weights_key, learner.weights())
            worker.receive(ENV_STEPS_KEY, env_steps)
            fragment = worker.sample(config.fragment_length).batch
            for batch in returns.process(fragment):
                buffer.add(batch)
            env_steps += fragment.env_steps
            if env_steps > config.warmup_rows:
                credit += config.rows_per_env_step * fragment.env_steps
            while credit >= config.batch_size * config.updates_per_sample:
                credit -= config.batch_size * config.updates_per_sample
                yield learner.train(buffer.sample(config.batch_size, config.updates_per_sample))


class PlainWorker:
    """A rollout worker as an ordinary Ray actor."""

    def __init__(self, env_vars: Mapping[str, str], factory: bytes, index: int) -> None:
        os.environ.update(env_vars)
        self.worker = pickle.loads(factory)(index, 0)

    def sample(self, key: str, weights: Any, length: int) -> Any:
        self.worker.receive(key, unpack(weights))
        return pack(self.worker.sample(length).batch)


def appo_loop(config: Any, resources: Mapping[str, Any]) -> Iterator[object]:
    import ray  # The plan has started it.

    learner, group = resources["learner"], resources["workers"]
    remote: Any = ray.remote(num_cpus=0, enable_task_events=False)(PlainWorker)  # type: ignore[call-overload]
    factory = cloudpickle.dumps(group.factory())
    workers = [remote.remote(group.env_vars, factory, index) for index in range(group.count)]

    def ask(worker: Any) -> Any:
        return worker.sample.remote(learner.weights_key, pack(learner.weights()), config.fragment_length)

    try:
        asked = {ask(worker): worker for worker in workers * config.max_in_flight}
        ray.get(list(asked))  # Until all have started.
        while True:
            [ready], _ = ray.wait(list(asked))
            result, worker = learner.train(unpack(ray.get(ready))), asked.pop(ready)
            asked[ask(worker)] = worker
            yield result
    finally:
        for worker in workers:
            ray.kill(worker)


LOOPS: dict[str, Callable[[Any, Mapping[str, Any]], Any]] = {
    "ppo": ppo_loop,
    "ppo-jax": ppo_loop,
    "appo": appo_loop,
    "dqn": dqn_loop,
}


def compare(workload: str, seconds: float, slice_s: float) -> dict[str, float]:
    """Gives the two sides short turns, and returns the medians of their speeds and of each pair's ratio."""
    settings = read_config_file(WORKLOADS / f"{workload}.yaml")
    if workload == "ppo":  # In one process, where no wait for a worker hides the runner's share.
        settings["envs_per_worker"] *= settings.pop("num_workers")
    function = find_plan(settings.pop("plan"))
    config = function.make_config({key: value for key, value in settings.items() if not key.startswith("stop_")})
    plan = function.build(config)
    # A turn's first results are not timed: they use up the replies that came in during the other side's turn.
    untimed = 2 + config.num_workers * getattr(config, "max_in_flight", 0) if config.num_workers else 0
    planned: Any = iter(plan)
    with contextlib.closing(planned):
        next(planned)
        with contextlib.closing(LOOPS[workload](config, plan.resources)) as plain:
            for side in (plain, planned):
                _results_per_s(side, WARM_UP_S, untimed)
            pairs, deadline = [], time.monotonic() + seconds
            while time.monotonic() < deadline:
                order = (planned, plain) if len(pairs) % 2 else (plain, planned)
                speeds = {side: _results_per_s(side, slice_s, untimed) for side in order}
                pairs.append((speeds[planned], speeds[plain]))
    low, ratio, high = statistics.quantiles([ours / theirs for ours, theirs in pairs])
    return {
        "plan_ms": 1e3 / statistics.median(ours for ours, _ in pairs),
        "loop_ms": 1e3 / statistics.median(theirs for _, theirs in pairs),
        "ratio": ratio,
        "ratio_lower_quartile": low,
        "ratio_upper_quartile": high,
        "pairs": len(pairs),
    }


def _results_per_s(results: Iterator[object], seconds: float, untimed: int) -> float:
    for _ in itertools.islice(results, untimed):
        pass
    count, started = 0, time.perf_counter()
    while (elapsed_s := time.perf_counter() - started) < seconds:
        next(results)
        count += 1
    return count / elapsed_s
