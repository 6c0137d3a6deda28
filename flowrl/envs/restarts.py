"""Decides whether an env that failed may be made again."""

from __future__ import annotations

import logging
from collections.abc import Callable

from flowrl.errors import FlowrlError

logger = logging.getLogger("flowrl")

MAX_RESTARTS_IN_A_ROW = 5
"""How often one env is restarted without a successful step in between."""


class EnvRestarts:
    """Caps, logs and counts the restarts of one worker's envs, and gives each a new seed.

    Args:
        worker: The worker's label, for messages.
        limit: How many errors its envs may have, in all.
        seed: Gives the seed of the n-th restart.

    Attributes:
        count: The restarts so far, for any reason.
    """

    def __init__(self, worker: str, limit: int, seed: Callable[[int], int]) -> None:
        self.count = 0
        self._worker = worker
        self._limit = limit
        self._seed = seed
        self._errors = 0
        self._streaks: dict[str, tuple[int, int]] = {}

    def after_error(self, env: str, step: int, error: Exception) -> int:
        """The seed to restart with, for an env that raised in or after its `step`-th step. Raises past the caps."""
        last_step, streak = self._streaks.get(env, (step, 0))
        streak = streak + 1 if step <= last_step + 1 else 1
        self._streaks[env] = step, streak
        self._errors += 1
        summary = str(error) if isinstance(error, FlowrlError) else f"{type(error).__name__}: {error}"
        if streak > MAX_RESTARTS_IN_A_ROW:
            problem = f"has failed {streak} times in a row without a step, so the fault is unlikely to pass"
        elif self._errors > self._limit:
            problem = f"failed, and that worker has used up its {self._limit} env restarts (max_restarts)"
        else:
            message = "%s of %s failed; restarting it (restart %d of %d)"
            logger.warning(message, env, self._worker, self._errors, self._limit, exc_info=error)
            return self.next_seed()
        # With the error's own traceback, the report still leads with the user's frames.
        raise FlowrlError(f"{env} of {self._worker} {problem}: {summary}").with_traceback(error.__traceback__)

    def next_seed(self) -> int:
        """Counts a restart, and returns its seed."""
        self.count += 1
        return self._seed(self.count)
