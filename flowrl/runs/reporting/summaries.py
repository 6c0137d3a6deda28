"""Turns episodes into figures, in the same way for training, the `Evaluate` stage and `flowrl eval`."""

from __future__ import annotations

import contextlib
import logging
import math
import numbers
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from flowrl.errors import quoted
from flowrl.rollout.episodes import Episode

logger = logging.getLogger("flowrl")

Figures: TypeAlias = dict[str, float | None]


class Summarizer:
    """Sums episodes up, and warns once of each info key whose figure is missing or may mislead.

    Attributes:
        flags: The info keys that have held True or False. An episode that lacks one counts as False, because many
            envs set such a key only on success, and an episode that is cut off has no info.
    """

    def __init__(self, flags: Iterable[str] = ()) -> None:
        self.flags = set(flags)
        self._found = set(self.flags)
        self._warned: set[tuple[str, str]] = set()

    def numeric(self, episode: Episode) -> Episode:
        """The episode with only numbers and flags in its info, so that it can be summed up and stored."""
        info = {}
        for key, value in episode.info.items():
            self._found.add(key)
            if (number := _as_number(value)) is None:
                self._warn(key, "other", f"is {quoted(value)} in an episode; reports leave out all but finite numbers")
                continue
            info[key] = number
            if isinstance(number, bool):
                self.flags.add(key)
        return episode._replace(total_reward=float(episode.total_reward), length=int(episode.length), info=info)

    def summarize(self, prefix: str, episodes: Sequence[Episode], info_keys: Iterable[str]) -> Figures:
        """The returns, lengths and info of `numeric` episodes, under names that begin with `prefix`."""
        returns = [episode.total_reward for episode in episodes]
        summary = {
            f"{prefix}_return_mean": mean(returns),
            f"{prefix}_return_min": min(returns, default=None),
            f"{prefix}_return_max": max(returns, default=None),
            f"{prefix}_length_mean": mean(episode.length for episode in episodes),
        }
        if episodes:
            infos = [episode.info for episode in episodes]
            for key in sorted({*info_keys, *(key for info in infos for key in info)}):
                if (figure := self._info_mean(key, infos)) is not None:
                    summary[f"{prefix}_info/{key}"] = figure
        by_policy: dict[str, list[float]] = {}
        for _, policy, total_reward in (agent for episode in episodes for agent in episode.seats):
            by_policy.setdefault(policy, []).append(total_reward)
        return summary | {f"{policy}/{prefix}_return_mean": mean(own) for policy, own in sorted(by_policy.items())}

    def _info_mean(self, key: str, infos: Sequence[Mapping[str, float]]) -> float | None:
        values = [info[key] for info in infos if key in info]
        lack = f"is missing at the end of {len(infos) - len(values)} of {len(infos)} episodes"
        if key in self.flags:
            if len(values) < len(infos):
                self._warn(key, "lack", f"{lack}, which count as false")
            return sum(values) / len(infos)
        if values:
            self._found.add(key)
        if key not in self._found:
            self._warn(key, "unknown", "was in no episode's last info so far, so it has no figure; check info_keys")
        elif 0 < len(values) < len(infos):
            self._warn(key, "lack", f"{lack}, so its mean covers only the others; for a rate, always give it a value")
        return mean(values)

    def _warn(self, key: str, kind: str, problem: str) -> None:
        if (key, kind) not in self._warned:
            self._warned.add((key, kind))
            logger.warning("the info key %r %s", key, problem)


def mean(values: Iterable[float]) -> float | None:
    """None if there are no values."""
    values = list(values)
    return statistics.fmean(values) if values else None


def _as_number(value: object) -> float | None:
    """A finite float or a bool, also from an array that holds one."""
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if hasattr(value, "__array__"):
            value = np.asarray(value).item()
        if isinstance(value, numbers.Real) and math.isfinite(value):
            return value if isinstance(value, bool) else float(value)
    return None
