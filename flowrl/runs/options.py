"""The settings of a run, as opposed to those of its plan."""

from __future__ import annotations

from flowrl.runs.config import Config, option


class RunOptions(Config):
    """When a run stops, and what it writes."""

    run_dir: str | None = option(None, "A new folder for the reports. By default, one under runs/.")
    stop_env_steps: int | None = option(None, "Stop after this many env steps.", at_least=0)
    stop_updates: int | None = option(None, "Stop after this many updates.", at_least=0)
    stop_return: float | None = option(None, "Stop at this mean return: the evaluation's, if that is on.")
    stop_seconds: float | None = option(None, "Stop after this long, not counting start-up.", at_least=0)
    progress: bool = option(True, "Show the run's progress.")
