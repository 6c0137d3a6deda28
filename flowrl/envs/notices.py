"""Errors and warnings about what an env does, under the env's name."""

from __future__ import annotations

import dis
import logging

import gymnasium as gym

from flowrl.errors import FlowrlError

logger = logging.getLogger("flowrl")

STEP_VALUES = "(observation, reward, terminated, truncated, info)"
_STEPPING_PACKAGES = ("flowrl", "gymnasium", "pettingzoo", "supersuit")
_WRAPPERS = (gym.Wrapper, gym.vector.VectorWrapper)


class EnvContractError(FlowrlError, ValueError, TypeError):
    """An env returned something that does not fit its spaces, or Gymnasium's or PettingZoo's interface."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}; {remedy}" if remedy else problem)
        self.problem, self.remedy = problem, remedy


class Notices:
    """Gives each kind of warning once for all copies of an env, and puts the env's name on errors.

    Args:
        label: The env's name.
        silent: Whether another copy of the env gives the warnings.
    """

    def __init__(self, label: str, *, silent: bool = False) -> None:
        self.label = label
        self._silent = silent
        self._given: set[str] = set()

    def warn(self, kind: str, problem: str, remedy: str) -> None:
        if not self._silent and kind not in self._given:
            self._given.add(kind)
            logger.warning("%s: %s. %s", self.label, problem, remedy)

    def named(self, error: Exception) -> Exception:
        """The error to raise for one that came from stepping the env. Only a broken contract is worded anew."""
        if (broken := broken_contract(error)) is None:
            return error
        problem = broken.problem.removeprefix(f"{self.label}: ")  # A compiled env's has the name already.
        return EnvContractError(f"{self.label}: {problem}", broken.remedy).with_traceback(error.__traceback__)


def broken_contract(error: Exception) -> EnvContractError | None:
    """How an env broke its interface, if that is what an error from stepping it means."""
    if isinstance(error, EnvContractError):
        return error
    if _unpacked_a_step(error):
        return EnvContractError(
            f"step() must return {STEP_VALUES}, but unpacking that failed: {error}",
            "if it returns four values, as in the old Gym API, split done into terminated and truncated",
        )
    return None


def _unpacked_a_step(error: Exception) -> bool:
    """Whether a `step` failed to unpack five values. The first wrapper does, before flowrl could count them."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or last.tb_frame.f_code.co_name != "step":
        return False
    frame = last.tb_frame
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package not in _STEPPING_PACKAGES and not isinstance(frame.f_locals.get("self"), _WRAPPERS):
        return False  # The env's own code unpacks something else.
    operation, count = frame.f_code.co_code[last.tb_lasti : last.tb_lasti + 2]
    return (dis.opname[operation], count) == ("UNPACK_SEQUENCE", 5)
