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
    """Returns a Tune trainable that runs `plan(config)`, with each trial's parameters in place of those fields.

    A trial asks for a bundle for its driver and one for each actor that reserves anything, and its actors run
    in them. Its results are flowrl's reports, and its checkpoints are run folders.

    Ray must be running: call this, and `Tuner.fit`, inside `with flowrl.RayExecutor():`.

    Args:
        plan: A function from a config to a plan, such as `flowrl_plans.ppo`.
        config: The settings that all trials share.
        report_every_s: How long one of Tune's iterations trains.
        report_every_env_steps: Ends an iteration at each multiple of this instead, so that trials are compared and
            stopped at equal experience.
        driver_cpus: Cores for the trial's own process, where its learner is. By default one, shared if too few.
        driver_gpus: GPUs for that process. It sees no others, so with none its learner trains on the CPU.
        checkpoint_replay: Whether checkpoints include replay buffers, so that a paused trial keeps its rows.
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
