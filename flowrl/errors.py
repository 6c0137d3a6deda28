"""The errors that flowrl raises, and the checks that word them."""

from __future__ import annotations

import difflib
import math
import numbers
import re
from collections.abc import Iterable


class FlowrlError(Exception):
    """The base of every error that flowrl raises on purpose."""


class ConfigError(FlowrlError, ValueError):
    """A setting, a name or an argument is wrong. Wherever possible, this is raised before a run starts."""


class WiringError(ConfigError):
    """A plan's stages do not fit together. This is raised before anything starts; `Stream.check` lists the cases."""


class StageError(FlowrlError):
    """Code in a stage of a running plan raised an exception, on the driver or on an actor.

    The `message` names the stage and the actor, and shows the frames of your own code. The full traceback is in
    `__cause__`.

    Attributes:
        stage: The stage's name, as `print(plan)` shows it.
        actor: The actor that the stage ran on, such as `workers[1]`, or None on the driver.
        error: The original exception, or None if that exception could not be sent back from the actor.
    """

    def __init__(
        self, message: str, stage: str = "", actor: str | None = None, error: BaseException | None = None
    ) -> None:
        super().__init__(message)
        self.stage = stage
        self.actor = actor
        self.error = error


class ActorLostError(FlowrlError):
    """An actor did not start, or actors died or hung more often than `max_restarts` allows."""


class StallError(FlowrlError):
    """A plan cannot go on, because no source may be asked for items and no work in progress could change that.

    The message says what each source is waiting for.
    """


class NonFiniteError(FlowrlError, FloatingPointError):
    """A NaN or an infinity came from an env, a policy or a loss."""


def printable(text: object) -> str:
    """The text with escapes for the characters that would steer a terminal. Line ends and tabs stay."""
    steering = "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(steering, lambda found: ascii(found[0])[1:-1], str(text))


def quoted(value: object) -> str:
    """A value for a message, cut short if it is long."""
    try:
        text = repr(value)
    except ValueError:  # Python refuses to write out thousands of digits.
        return "a huge number"
    return text if len(text) <= 80 else f"{text[:77]}..."


def suggest(name: str, valid: Iterable[str]) -> str:
    """Ends a message about an unknown name with the nearest valid one."""
    by_folded = {candidate.casefold(): candidate for candidate in sorted(valid)}
    if not by_folded:
        return "there are none"
    near = difflib.get_close_matches(name[:200].casefold(), by_folded, n=1, cutoff=0.5)
    if near:
        return f"did you mean {by_folded[near[0]]!r}?"
    if len(by_folded) <= 12:
        return f"choose from {', '.join(by_folded.values())}"
    nearest = difflib.get_close_matches(name[:200].casefold(), by_folded, n=1, cutoff=0)[0]
    return f"the nearest is {by_folded[nearest]!r}"


def check_count(owner: str | None, name: str, value: int, minimum: int = 1, *, maximum: int | None = None) -> int:
    """Returns `value` if it is a whole number from `minimum` to `maximum`."""
    where = name if owner is None else f"{owner}: {name}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < minimum:
        raise ConfigError(f"{where} must be a whole number of at least {minimum}, not {quoted(value)}")
    if maximum is not None and value > maximum:
        raise ConfigError(f"{where} must be at most {maximum:,}, not {quoted(value)}")
    return int(value)


def check_positive(owner: str, name: str, value: float) -> float:
    """Returns `value` if it is a finite number above zero."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ConfigError(f"{owner}: {name} must be a number above 0, not {value!r}")
    return float(value)


def check_fraction(owner: str, name: str, value: float) -> float:
    """Returns `value` if it lies between 0 and 1, both included."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ConfigError(f"{owner}: {name} must be between 0 and 1, not {value!r}")
    return float(value)
