"""The settings of a run, as opposed to those of its plan."""

from __future__ import annotations

from typing import Self

from flowrl.errors import ConfigError
from flowrl.runs.config.base import Config, field_types, option
from flowrl.runs.config.scalars import Settings
from flowrl.runs.paths import local_path

STOP_CONDITIONS = ("stop_return", "stop_env_steps", "stop_updates", "stop_seconds")
NOT_STORED = ("run_dir", "resume", "address", "trace", "progress")
"""Settings of one start of a run, which a resume or a repeat must not inherit."""


class RunOptions(Config):
    """When a run stops, and what it reads and writes."""

    run_dir: str | None = option(None, "A new folder for reports and checkpoints. With none, one under runs/.")
    resume: bool = option(False, "Go on from the folder's newest checkpoint, or start afresh if it has none.")
    init_from: str | None = option(None, "A run or checkpoint to take the first weights and normalizers from.")
    stop_env_steps: int | None = option(None, "Stop at this many env steps.", at_least=0)
    stop_updates: int | None = option(None, "Stop at this many updates.", at_least=0)
    stop_return: float | None = option(None, "Stop at this mean return: the evaluation's, if that is on.")
    stop_seconds: float | None = option(None, "Stop after this long, not counting start-up.", at_least=0)
    checkpoint_every_s: float | None = option(300.0, "Time between checkpoints. One is also saved at the end.", above=0)
    keep_checkpoints: int = option(3, "How many of the newest checkpoints to keep, beside the best.", at_least=1)
    checkpoint_replay: bool = option(False, "Also save replay buffers, with their priorities.")
    report_every_s: float = option(1.0, "Time between reports. One is also made at the end.", at_least=0)
    trace: str | None = option(None, "A file to write a timeline to, for Perfetto.")
    progress: bool = option(True, "Show the run's progress.")

    def check(self) -> None:
        for name, path in (("run_dir", self.run_dir), ("init_from", self.init_from), ("trace", self.trace)):
            if path is not None:
                local_path(name, path)

    @classmethod
    def among(cls, arguments: Settings) -> Self:
        """The options among a function's arguments."""
        return cls(**{name: arguments[name] for name in field_types(cls) if name in arguments})

    def require_folder(self) -> None:
        """Refuses the options that mean nothing without a folder."""
        if self.run_dir is None:
            if self.resume:
                raise ConfigError("resume needs run_dir, the folder to go on from")
            self.refuse_idle(
                "checkpoint_every_s", "keep_checkpoints", "checkpoint_replay", because="there is no run_dir"
            )
