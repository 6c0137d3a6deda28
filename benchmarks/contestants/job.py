"""What the harness asks of a contestant, and how it answers. Every peer's environment imports this.

A contestant trains until the harness ends it. It appends reports to a file, in the form of flowrl's metrics.jsonl.
"""

from __future__ import annotations

import json
import os
import pathlib
import sys
import time
from types import SimpleNamespace

REPORT_EVERY_S = 0.2


class Job:
    """The job in the folder that the command line names.

    Attributes:
        work: Every field of flowrl's config for the workload, defaults included.
        settings: The process and thread settings to run with.
        start_up: Whether start-up is timed. In a race to a return, the contestant then takes its own tuned settings.
    """

    def __init__(self) -> None:
        self.folder = pathlib.Path(sys.argv[1])
        fields = json.loads((self.folder / "job.json").read_text())
        self.work = SimpleNamespace(**fields["work"])
        self.settings = SimpleNamespace(**fields["settings"])
        self.seed: int = fields["seed"]
        self.start_up: bool = fields["start_up"]
        self.envs: int = max(1, self.work.num_workers) * self.work.envs_per_worker
        self._began = time.monotonic()
        self._reported_s = -REPORT_EVERY_S

    @property
    def threads(self) -> int:
        return len(os.sched_getaffinity(0)) if self.settings.threads == "all" else int(self.settings.threads)

    def report(self, env_steps: int, trained_rows: int, updates: int, mean_return: float | None = None) -> None:
        """Call it after an update, so that the time between two reports holds whole iterations."""
        elapsed_s = time.monotonic() - self._began
        if elapsed_s - self._reported_s < REPORT_EVERY_S and mean_return is None:
            return
        self._reported_s = elapsed_s
        counts = {"env_steps": int(env_steps), "trained_rows": int(trained_rows), "updates": int(updates)}
        with (self.folder / "metrics.jsonl").open("a") as file:
            print(json.dumps({"elapsed_s": elapsed_s, **counts, "episode_return_mean": mean_return}), file=file)
