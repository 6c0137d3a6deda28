"""Probes each contestant's settings, and then runs the contestants in turn. Every run is saved at once."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from .environments import CannotRunError
from .field import Settings
from .figures import Run
from .results import Entry, Results

Trial: TypeAlias = Callable[[str, Settings, int], Run]
"""Runs a contestant once, with these settings and this seed."""


def probe(results: Results, names: Sequence[str], trial: Trial) -> None:
    """Tries the candidates that have no figure yet."""
    for name in names:
        entry, candidates = results.entries[name], results.workload.candidates[name]
        entry.probes = [done for done in entry.probes if "error" not in done and done["settings"] in candidates]
        for settings in candidates if len(candidates) > 1 else ():
            if all(done["settings"] != settings for done in entry.probes):
                entry.probes.append(_attempt(f"{results.workload.name}, probe", trial, name, settings, 0))
                results.save()


def measure(results: Results, names: Sequence[str], rounds: int, trial: Trial) -> None:
    """Brings everyone up to `rounds` runs, seeded with the round. The order turns round each time, against drift."""
    for index in range(rounds):
        for name in reversed(names) if index % 2 else names:
            entry = results.entries[name]
            if entry.error is None and len(entry.runs) == index and not _over_the_cap(entry, rounds):
                settings = entry.best(list(results.workload.candidates[name]))
                run = _attempt(f"{results.workload.name}, round {index + 1}", trial, name, settings, index)
                entry.error = run.get("error")
                entry.runs += [] if entry.error else [run]
                results.save()


def _over_the_cap(entry: Entry, rounds: int) -> bool:
    """Whether the median is over the cap, whatever the other seeds would do."""
    return entry.figures.count(math.inf) > rounds // 2


def _attempt(title: str, trial: Trial, name: str, settings: Settings, seed: int) -> Run:
    began = time.monotonic()
    try:
        run = trial(name, settings, seed)
    except CannotRunError as error:
        run = {"settings": settings, "error": str(error)}
    shown = ", ".join(f"{key} {value}" for key, value in run.items() if key != "seed" and value != {})
    print(f"{title}: {name} ({time.monotonic() - began:.0f} s): {shown}", flush=True)
    return run
