"""What a group's actors need, and where they should go."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from flowrl.dataflow.resource import Resource


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    """What each actor of a group reserves, and which node it goes to."""

    cpus: float | None = None
    gpus: float = 0.0
    resources: Mapping[str, float] = dataclasses.field(default_factory=dict)
    beside: Resource | str | None = None
    strict: bool = False
    wait_s: float = 30.0
