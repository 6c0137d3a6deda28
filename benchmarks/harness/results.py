"""A workload's raw results, in one JSON file, and the medians and ratios that follow from them."""

from __future__ import annotations

import dataclasses
import json
import math
import pathlib
import statistics
from typing import Any

from .field import CONTESTANTS, Settings, Workload
from .figures import Run


@dataclasses.dataclass
class Entry:
    """One contestant on one workload. A probe is a short run, or its settings and an error."""

    probes: list[Run] = dataclasses.field(default_factory=list)
    runs: list[Run] = dataclasses.field(default_factory=list)
    error: str | None = None
    versions: dict[str, str] = dataclasses.field(default_factory=dict)

    def best(self, candidates: list[Settings]) -> Settings:
        """The fastest of the candidates that were probed, or else the first."""
        speeds = {
            candidates.index(probe["settings"]): probe.get("env_steps_per_s", -1)
            for probe in self.probes
            if probe["settings"] in candidates
        }
        return candidates[max(range(len(candidates)), key=lambda index: speeds.get(index, 0))]

    @property
    def figures(self) -> list[float]:
        """Env steps a second, or seconds to the return, which are infinite where the cap came first."""
        return [run.get("env_steps_per_s", run.get("seconds") or math.inf) for run in self.runs]

    @property
    def median(self) -> float | None:
        return statistics.median(self.figures) if self.runs and self.error is None else None

    @property
    def cap_s(self) -> float:
        return float(min(run.get("cap_s", math.inf) for run in self.runs))


class Results:
    """What has been measured of one workload, all on one machine."""

    def __init__(self, workload: Workload, folder: pathlib.Path) -> None:
        self.workload, self._file = workload, folder / f"{workload.name}.json"
        saved = json.loads(self._file.read_text()) if self._file.exists() else {"machine": {}, "contestants": {}}
        self.machine: dict[str, Any] = saved["machine"]
        self.entries = {name: Entry(**saved["contestants"].get(name, {})) for name in workload.candidates}

    def move_to(self, machine: dict[str, Any]) -> None:
        """Another machine's runs and probes do not compare with this one's, so they are dropped."""
        if machine != self.machine:
            self.machine, self.entries = machine, {name: Entry() for name in self.entries}

    def save(self) -> None:
        contestants = {name: dataclasses.asdict(entry) for name, entry in self.entries.items()}
        self._file.parent.mkdir(parents=True, exist_ok=True)
        draft = self._file.with_suffix(".tmp")
        draft.write_text(json.dumps({"machine": self.machine, "contestants": contestants}, indent=1) + "\n")
        draft.replace(self._file)

    @property
    def tried(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self.entries.items() if entry.runs or entry.error}

    def medians(self, role: str) -> dict[str, float]:
        """Of those with this role that ran, the fastest first."""
        medians = {name: entry.median for name, entry in self.entries.items() if CONTESTANTS[name].role == role}
        ran = [(name, median) for name, median in medians.items() if median is not None]
        return dict(sorted(ran, key=lambda pair: pair[1], reverse=self.workload.kind != "start-up"))

    def ratio(self, name: str, other: str) -> float | None:
        """How many times as fast one is as another. Against one that ran into the cap, it is at least this."""
        own, theirs = self.entries[name].median, self.entries[other].median
        if not own or not theirs or math.isinf(own):
            return None
        if self.workload.kind != "start-up":
            return own / theirs
        return (self.entries[other].cap_s if math.isinf(theirs) else theirs) / own

    def lead(self, name: str = "flowrl") -> float | None:
        """The ratio to the fastest peer."""
        fastest = next(iter(self.medians("peer")), None)
        return None if fastest is None or name not in self.entries else self.ratio(name, fastest)

    def verdict(self) -> str:
        """A target is met only if every peer ran, since one that did not might have been the fastest."""
        if self.workload.target is None:
            return ""
        lead, ours = self.lead(), self.entries["flowrl"].median
        if lead is None:
            return "missed" if ours == math.inf else "not judged"
        if lead < self.workload.target:
            return "missed"
        peers = [name for name in self.entries if CONTESTANTS[name].role == "peer"]
        return "met" if len(self.medians("peer")) == len(peers) else "met, of the peers that ran"
