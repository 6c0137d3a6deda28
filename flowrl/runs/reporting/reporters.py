"""Hands a run's reports to the user's own functions."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from flowrl.dataflow.failure import describe
from flowrl.errors import ConfigError
from flowrl.runs.reporting.reports import Report

logger = logging.getLogger("flowrl")

Reporter: TypeAlias = Callable[[Report], object]
"""Gets a copy of each report. It may return True, to stop the run."""


class Reporters:
    """Calls each in turn. What one raises is held back, so that the run can be saved first.

    Attributes:
        stop: Whether one has returned True, or raised.
    """

    def __init__(self, reporters: Iterable[Reporter]) -> None:
        if not isinstance(reporters, Iterable) or isinstance(reporters, str):
            raise ConfigError(f"reporters takes a list of functions, as in reporters=[print], not {reporters!r}")
        self._reporters = list(reporters)
        for reporter in self._reporters:
            if not callable(reporter):
                raise ConfigError(f"a reporter is a function that takes a report, not {reporter!r}")
        self.stop = False
        self._error: Exception | None = None

    def __bool__(self) -> bool:
        return bool(self._reporters)

    def tell(self, report: Report) -> None:
        for reporter in list(self._reporters):
            try:
                answer = reporter(dict(report))
            except Exception as error:
                self._reporters.remove(reporter)
                if self._error is not None:  # Only the first is raised.
                    logger.warning("another reporter raised %s", describe(error))
                self._error, answer = self._error or error, True
            # Not just any true value: `lambda report: file.write(...)` returns a count.
            self.stop |= answer is True or answer is np.True_

    def raise_held(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error
