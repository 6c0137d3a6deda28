"""The settings of the built-in network's memory."""

from __future__ import annotations

from typing import Literal

from flowrl.limits import MAX_UNITS
from flowrl.runs.config.base import option
from flowrl.runs.config.parts.network import NetworkSettings


class MemorySettings(NetworkSettings):
    """Whether the built-in network is recurrent."""

    memory: Literal["none", "lstm", "gru"] = option(
        "none", "The recurrent cell that gives the built-in network a memory of earlier observations."
    )
    memory_size: int = option(
        64,
        "The number of units in the network's recurrent cell, if memory is lstm or gru.",
        at_least=1,
        at_most=MAX_UNITS,
    )

    def check(self) -> None:
        super().check()
        if self.memory == "none":
            self.refuse_idle("memory_size", because="memory is none")

    def _torso_fields(self) -> tuple[str, ...]:
        return (*super()._torso_fields(), *(() if self.memory == "none" else ("memory", "memory_size")))
