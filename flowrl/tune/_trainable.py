"""Makes the class that Tune runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from flowrl.dataflow.actors.placement import Placement
from flowrl.dataflow.stream import AnyStream
from flowrl.errors import ConfigError, check_count, check_positive
from flowrl.runs.extras import import_extra

C = TypeVar("C")


def trainable(
    plan: Callable[[C], AnyStream],
    config: C,
    *,
    report_every_s: float = 1.0,
    report_every_env_steps: int | None = None,
    driver_cpus: float | None = None,
    driver_gpus: float = 0.0,
    checkpoint_replay: bool = False,
) -> type:
    """Makes a plan into a trainable for Ray Tune.

    Each trial runs `plan(config)`, with the trial's parameters in place of the config's fields of the same names. A
    parameter that is a mapping, such as `env_kwargs`, adds its keys to the config's own. A trial's results are flowrl's
    reports, with NaN for a figure that is not known yet. Stop trials with Tune's `RunConfig(stop=...)`, which is
    checked once in each iteration.

    A trial's checkpoints are run folders. Tune saves one when the trial ends, when a scheduler pauses or clones it, and
    as often as `CheckpointConfig(checkpoint_frequency=...)` says.

    Ray must be running: call this function, and `Tuner.fit`, inside `with flowrl.RayExecutor():`.

    A trial reserves all that it needs at once, as a placement group, and its actors and their replacements run inside
    that group. The bundles come from each trial's own plan, so do not use `tune.with_resources`.

    - The driver, with the learner, has the first bundle.
    - An actor that reserves anything, as a worker does, has a bundle of its own. With a strict `beside` or `together`,
      it joins the bundle of those that it must share a node with, and that bundle grows.
    - An actor that reserves nothing, as replay shards, evaluation workers and remote envs do by default, goes into the
      bundle that it is `beside`, or else into each bundle in turn.

    By default the driver and each worker take one core, and share cores if the cluster has too few for even one trial.
    What you ask for by number, as with `worker_cpus`, is never cut, so ask that way on a cluster that scales up. If a
    private Ray can never grant such a request, the sweep fails at once.

    Args:
        plan: A function from a config to a plan, such as `flowrl_plans.ppo`.
        config: The settings that all trials share.
        report_every_s: The seconds that one of Tune's iterations trains for.
        report_every_env_steps: If given, an iteration ends at each multiple of this many env steps instead, so that
            trials are compared and stopped at equal experience.
        driver_cpus: The cores for the trial's own process, where its learner is. By default it takes one, and shares it
            if there are too few.
        driver_gpus: The GPUs for the trial's own process. It sees no others, so with 0 its learner trains on the CPU. A
            fraction such as 0.25 lets trials share a GPU. They take its memory as they need it, unless you set
            `XLA_PYTHON_CLIENT_PREALLOCATE`.
        checkpoint_replay: Whether checkpoints include replay buffers. Without them, a paused trial warms up again.

    Returns:
        A subclass of `ray.tune.Trainable`, to pass to `tune.Tuner`.

    Raises:
        ConfigError: An argument is wrong, Ray is not running, or the `tune` extra is not installed.
    """
    if not callable(plan):
        raise ConfigError("trainable takes the function that makes the plan, as in trainable(ppo, PPOConfig())")
    if not dataclasses.is_dataclass(config) or isinstance(config, type):
        raise ConfigError(f"trainable takes the config that trials share, such as PPOConfig(), not {config!r}")
    check_positive("trainable", "report_every_s", report_every_s)
    if report_every_env_steps is not None:
        check_count("trainable", "report_every_env_steps", report_every_env_steps)
    driver = Placement(cpus=driver_cpus, gpus=driver_gpus)
    import_extra("ray.tune", extra="tune", purpose="flowrl.tune")
    from flowrl.tune._trial import Sweep, Trial

    sweep = Sweep(plan, config, driver, report_every_s, report_every_env_steps, checkpoint_replay)
    return type(getattr(plan, "__name__", "plan"), (Trial,), {"sweep": sweep})
