"""Turns an exception in a stage into an error that names the stage and leads with the user's frames."""

from __future__ import annotations

import dataclasses
import pathlib
import pickle
import sysconfig
import traceback

import cloudpickle

from flowrl.errors import ActorLostError, ConfigError, FlowrlError, StageError
from flowrl.trees import State

_PATHS = sysconfig.get_paths()
_FLOWRL = f"{pathlib.Path(__file__).parents[1]}/"
_NOT_THE_USERS = (
    _FLOWRL,
    *(f"{_PATHS[key]}/" for key in ("stdlib", "purelib", "platlib")),
    "<frozen",
)


def is_users(filename: str) -> bool:
    """Whether a source file is neither flowrl's nor an installed library's."""
    return not filename.startswith(_NOT_THE_USERS)


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames of the user's code that led to an error, or else the last ones of an installed library's."""
    frames = list(traceback.extract_tb(error.__traceback__))
    # Libraries raise anew what their callers' code raised, as `gymnasium.make` does for a constructor's TypeError.
    if error.__cause__ is not None and not isinstance(error, FlowrlError):
        frames += traceback.extract_tb(error.__cause__.__traceback__)[1:]
    own = [frame for frame in frames if is_users(frame.filename)]
    if own or isinstance(error, FlowrlError):
        return own
    installed = [frame for frame in frames if not frame.filename.startswith(_FLOWRL)]  # Such as an env's.
    return installed[-3:] or frames[-1:]


def describe(error: BaseException) -> str:
    """An exception and the line of the user's code that raised it, for an error message of one line."""
    summary = f"{type(error).__name__}: {error}".removesuffix(": ")
    if not (frames := user_frames(error)):
        return summary
    last = frames[-1]
    return f"{summary}, in {last.filename}, line {last.lineno}, in {last.name}: {last.line or ''}".removesuffix(": ")


@dataclasses.dataclass
class Failure:
    """An exception, in a form that can be sent from an actor to the driver."""

    stage: str
    actor: str | None
    summary: str
    user_frames: str
    full_traceback: str
    error: BaseException | None

    @classmethod
    def of(cls, error: BaseException, stage: str, actor: str | None = None) -> Failure:
        if isinstance(error, RuntimeError) and isinstance(error.__cause__, StopIteration):
            error = error.__cause__  # Python wraps one that escapes a generator.
        own = user_frames(error)
        kind = "" if isinstance(error, FlowrlError) else f"{type(error).__name__}: "
        summary = "\n".join([f"{kind}{error}".removesuffix(": "), *getattr(error, "__notes__", ())])
        full = "".join(traceback.format_exception(error))
        return cls(stage, actor, summary, "".join(traceback.format_list(own)), full, error)

    def to_error(self) -> StageError:
        if isinstance(self.error, StageError) and isinstance(self.error, ConfigError):
            return self.error  # It names its own place, and must still count as a wrong setting.
        place = self.stage if self.actor is None else f"{self.stage} on {self.actor}"
        message = f"{place} failed: {self.summary}"
        if isinstance(inner := self.error, StageError):  # From an inner run or a direct call, with the user's frames.
            error = StageError(message, self.stage, self.actor or inner.actor, inner.error)
        else:
            error = StageError(f"{message}\n{self.user_frames}".rstrip(), self.stage, self.actor, self.error)
        local = self.error is not None and self.error.__traceback__ is not None
        error.__cause__ = self.error if local else RemoteError(f"on {self.actor}\n{self.full_traceback}")
        return error

    def __getstate__(self) -> dict[str, object]:
        try:
            packed = cloudpickle.dumps(self.error)
        except Exception:
            packed = None
        return {**vars(self), "error": packed}

    def __setstate__(self, state: State) -> None:
        vars(self).update(state)
        try:
            self.error = pickle.loads(state["error"])
        except Exception:  # Many exception classes cannot be rebuilt. Their text is already here.
            self.error = None


class StageFailedError(Exception):
    """Carries a failure out of a pipeline, to be sent to the driver or raised as a `StageError`."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.summary)
        self.failure = failure


class RemoteError(Exception):
    """Carries the full traceback of an exception that was raised in another process."""


class RowsLostError(ActorLostError):
    """A batch's rows were lost with the actor that made them, before anyone had fetched them.

    Attributes:
        batch: The one whose field was read, if that is how the loss was found.
        rows: Its valid rows.
    """

    batch: object = None
    rows: int = 0
