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
    """The cluster has no room for an actor. The message says what the actor needs and what each node has."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    """What each actor of a group reserves on a Ray cluster, and which node it goes to. Inline actors ignore it.

    `RolloutWorkers`, `ReplayBuffer`, `LearnerGroup`, `Actors`, `RemoteEnvs` and `Aggregate` take a placement.

    The amounts that you give are requirements. If no node has room for them, the run fails with a `PlacementError`
    after `wait_s`, or at once on the private Ray, which cannot grow. Room that other jobs hold counts as taken. An
    autoscaler sees only requirements.

    `beside`, `together` and the default core are preferences, unless `strict` is set. When the preferred node is full,
    the remaining actors go to other nodes. When no core is free, workers share cores, with one warning. Replacements of
    lost actors follow the same rules, and the rest of the plan goes on while a replacement waits for room.

    To put several groups on one node, give one group `together=True`, and give the others `beside=` that group.

    With one learner, the built-in plans put replay shards beside the driver, so that samples cross no network. The
    driver's node gets at most one shard for each of its cores, and only as many as fit in its memory. With a
    `LearnerGroup`, every member fetches from every shard, so the shards are spread over all nodes that have cores.

    Args:
        cpus: The cores for each actor. By default, a worker or a `LearnerGroup`'s member takes one, and a replay shard
            or an evaluation worker takes none.
        gpus: The GPUs for each actor: a fraction of one, or a whole number. The actor finds them in
            `CUDA_VISIBLE_DEVICES`.
        memory_bytes: The memory for each actor. Ray counts it against the node's memory, and does not enforce it.
        resources: Custom Ray resources for each actor, such as `{"licence": 1}`, as given to `ray start --resources`.
        beside: `"driver"`, or another resource of the plan. Actor i goes to the node of that resource's actor i, modulo
            the number of its actors. A resource without actors, such as a `Learner`, is on the driver's node. For
            remote envs, `"driver"` means the node of their worker.
        together: Whether the whole group goes to one node, which is chosen to hold the groups beside it too.
        strict: Whether to fail, rather than use other nodes or share cores.
        wait_s: How long to wait for room. An autoscaler needs minutes.

    Raises:
        ConfigError: An amount is invalid, `resources` names CPUs, GPUs or memory, or both `beside` and `together` are
            given.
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
