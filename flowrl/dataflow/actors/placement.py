"""What a group's actors need, and where they should go."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping

from flowrl.dataflow.resource import Resource
from flowrl.errors import ConfigError, FlowrlError, check_positive
from flowrl.visibility import as_built_in

DRIVER = "driver"
_OWN_FIELDS = {"cpu": "cpus", "gpu": "gpus", "memory": "memory_bytes"}
_SMALLEST = 1e-4  # Ray counts resources in steps of this size.


class PlacementError(FlowrlError):
    """A cluster has no room for an actor. The message says what is needed and what there is."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    """What each actor of a group reserves, and which node it goes to. Inline actors ignore it.

    What is asked for by number is always needed: without room for it, the run fails after `wait_s`.
    `beside`, `together` and the default core are wishes, unless `strict` is set.

    Args:
        cpus: Cores for each actor. By default a worker takes one, and shares if none is free.
        gpus: GPUs for each actor: a fraction of one, or a whole number.
        memory_bytes: Memory for each actor. It is counted against the node's, and not enforced.
        resources: Custom Ray resources for each actor, such as `{"licence": 1}`.
        beside: `"driver"` or a resource. Actor i goes to the node of that group's actor i, modulo its
            size. A resource without actors, such as a `Learner`, is on the driver's node.
        together: Whether the whole group shares one node, chosen to hold the groups beside it too.
        strict: Whether to fail, rather than spill over to other nodes or share cores.
        wait_s: How long to wait for room. An autoscaler needs minutes.
    """

    cpus: float | None = None
    gpus: float = 0.0
    memory_bytes: float = 0
    resources: Mapping[str, float] = dataclasses.field(default_factory=dict)
    beside: Resource | str | None = None
    together: bool = False
    strict: bool = False
    wait_s: float = 30.0

    def __post_init__(self) -> None:
        if not isinstance(self.resources, Mapping):
            raise ConfigError(f"Placement: resources must be like {{'licence': 1}}, not {self.resources!r}")
        object.__setattr__(self, "resources", dict(self.resources))
        _check_amount("cpus", 0 if self.cpus is None else self.cpus)
        _check_amount("gpus", self.gpus)
        _check_amount("memory_bytes", self.memory_bytes)
        check_positive("Placement", "wait_s", self.wait_s)
        for name, amount in self.resources.items():
            if not isinstance(name, str) or not name:
                raise ConfigError(f"Placement: a resource's name must be some text, not {name!r}")
            if own := _OWN_FIELDS.get(name.casefold()):
                raise ConfigError(f"Placement: ask for {name} with {own}=, not in resources")
            _check_amount(f"resources[{name!r}]", amount)
        if self.gpus > 1 and self.gpus % 1:
            raise ConfigError(f"Placement: gpus must be a fraction of one or a whole number, not {self.gpus}")
        if not (self.beside is None or isinstance(self.beside, Resource) or self.beside == DRIVER):
            raise ConfigError(f"Placement: beside takes 'driver' or a resource itself, not {self.beside!r}")
        if isinstance(self.beside, Resource):
            object.__setattr__(self, "beside", as_built_in(self.beside).own_actors())
        if self.together and self.beside is not None:
            raise ConfigError("Placement: give beside or together, not both; beside already chooses the node")


def needs_of(placement: Placement, default_cpus: float) -> dict[str, float]:
    """What one actor reserves, under Ray's names.

    >>> needs_of(Placement(gpus=0.5, resources={"licence": 1}), default_cpus=1)
    {'CPU': 1.0, 'GPU': 0.5, 'licence': 1.0}
    """
    cpus = default_cpus if placement.cpus is None else placement.cpus
    amounts = {"CPU": cpus, "GPU": placement.gpus, "memory": math.ceil(placement.memory_bytes), **placement.resources}
    return {name: float(amount) for name, amount in amounts.items() if amount}


def _check_amount(name: str, value: float) -> None:
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not number or not (value == 0 or _SMALLEST <= value < math.inf):
        raise ConfigError(f"Placement: {name} must be 0 or a number of at least {_SMALLEST}, not {value!r}")
