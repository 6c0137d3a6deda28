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

    run_dir: str | None = option(
        None,
        "The folder for the run's settings, metrics and checkpoints. Unless the run resumes, the folder must be new "
        "or empty. If none is given, a new folder is made under runs/.",
    )
    resume: bool = option(
        False, "Continue from the newest checkpoint in run_dir, or start from scratch if there is none."
    )
    init_from: str | None = option(
        None,
        "Start from the weights and normalizers in this run folder or checkpoint folder. This is ignored once the "
        "run has a checkpoint of its own to resume from.",
    )
    stop_env_steps: int | None = option(
        None,
        "Stop once the training envs have taken this many steps in total. The run may pass the limit by one batch.",
        at_least=0,
    )
    stop_updates: int | None = option(
        None, "Stop once the learner has made this many updates. Each minibatch is one update.", at_least=0
    )
    stop_return: float | None = option(
        None,
        "Stop once the mean return reaches this value. It is the return of the last evaluation if the plan "
        "evaluates, and otherwise that of the last 100 training episodes.",
    )
    stop_seconds: float | None = option(
        None, "Stop after this many seconds of running, not counting start-up.", at_least=0
    )
    checkpoint_every_s: float | None = option(
        300.0,
        "Save a checkpoint at intervals of this many seconds. A checkpoint is also saved when the run stops.",
        above=0,
    )
    keep_checkpoints: int = option(
        3, "Keep this many of the newest checkpoints, in addition to the one with the best return.", at_least=1
    )
    checkpoint_replay: bool = option(
        False,
        "Include replay buffers and their priorities in checkpoints, so that a resumed run need not warm up again.",
    )
    report_every_s: float = option(
        1.0,
        "Report the metrics at intervals of this many seconds, and once more at the end. Lower it to plot a short run.",
        at_least=0,
    )
    trace: str | None = option(
        None, "Write a timeline of every stage's work to this JSON file, which ui.perfetto.dev opens."
    )
    progress: bool = option(
        True, "Show the run's progress: a live panel on a terminal, and otherwise one line every 5 seconds."
    )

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
