"""Puts a run's actors into a placement group that someone else holds for it, as Ray Tune does for a trial."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

from flowrl.dataflow.actors.executor import ActorSpec
from flowrl.dataflow.actors.placement import Placement, PlacementError, needs_of
from flowrl.runtime.placement.nodes import actor_options, live_nodes, say_amounts, say_room, times_over
from flowrl.runtime.session import SESSION

VARIABLE = "FLOWRL_BUNDLES"
"""Holds a `Layout.describe()`. It is in the environment so that actors' own actors find their bundles too."""

_STEP = 0.001  # Ray counts resources in finer steps than this, so shares of a core add up exactly.


class Group(NamedTuple):
    """Some like actors.

    Attributes:
        anchors: The actors that they should be beside, in turn, as (group, index). The driver's group is None.
    """

    name: str | None
    size: int
    placement: Placement
    default_cpus: float
    anchors: Sequence[tuple[str | None, int]] = ()

    @property
    def wished_cpus(self) -> float:
        """The cores of each that it could share."""
        return self.default_cpus if self.placement.cpus is None and not self.placement.strict else 0.0


@dataclasses.dataclass
class Layout:
    """Bundles of resources, and for each group, what one actor takes and each actor's bundle."""

    bundles: list[dict[str, float]] = dataclasses.field(default_factory=list)
    assignments: dict[str | None, tuple[dict[str, float], list[int]]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, groups: Sequence[Group], cores: float) -> Layout:
        """The first group is the driver, and anchors come before those beside them.

        An actor that needs anything gets a bundle of its own, unless it must share a node. Cores that are only
        wished for shrink until all fit into `cores`.
        """
        wished = sum(group.size * group.wished_cpus for group in groups)
        firm = (
            sum(group.size * needs_of(group.placement, group.default_cpus).get("CPU", 0) for group in groups) - wished
        )
        share = min(1.0, max(0.0, math.floor((cores - firm) / (wished or 1) / _STEP + 1e-6) * _STEP))
        layout = cls()
        for group in groups:
            layout._add(group, needs_of(group.placement, group.default_cpus * (share if group.wished_cpus else 1)))
        return layout

    def _add(self, group: Group, needs: dict[str, float]) -> None:
        if not self.bundles:
            needs = needs or {"memory": 1.0}  # Ray takes no empty bundle.
        places: list[int] = []
        bound = group.placement.strict or not needs
        for index in range(group.size):
            if bound and group.anchors:
                anchor, number = group.anchors[index % len(group.anchors)]
                places.append(self.assignments[anchor][1][number])
            elif bound and group.placement.together and places:
                places.append(places[0])
            elif needs:
                places.append(len(self.bundles))
                self.bundles.append({})
            else:
                places.append(index % len(self.bundles))
            bundle = self.bundles[places[-1]]
            bundle |= {name: round(bundle.get(name, 0.0) + amount, 4) for name, amount in needs.items()}
        self.assignments[group.name] = needs, places

    def describe(self, held: PlacementGroup) -> str:
        """For `VARIABLE`. Raises `PlacementError` if these bundles do not fit into those that are held."""
        have = held.bundle_specs
        if len(have) < len(self.bundles) or min(map(times_over, self.bundles, have)) < 1:
            raise PlacementError(
                f"the plan needs the bundles {self.bundles}, and its trial holds {have}; "
                "leave tune.with_resources out, and mutate no setting that changes the actors"
            )
        return json.dumps({"id": held.id.hex(), "assignments": self.assignments})


def request(groups: Sequence[Group]) -> list[dict[str, float]]:
    """The bundles to ask this cluster for. A private Ray cannot grow, so what it could never grant is refused."""
    total: collections.Counter[str] = collections.Counter()
    for node in live_nodes().values():
        total.update(node.total)
    bundles = Layout.of(groups, total["CPU"] or math.inf).bundles
    needs = {name: sum(bundle.get(name, 0.0) for bundle in bundles) for bundle in bundles for name in bundle}
    if SESSION.embedded and times_over(needs, total) < 1:
        raise PlacementError(f"a trial needs {say_amounts(needs)}; ask for less. {say_room(list(needs))}")
    return bundles


def held_options(spec: ActorSpec) -> dict[str, object] | None:
    """Ray's options that put this actor into its bundle, or None if none is held for it."""
    layout = json.loads(os.environ.get(VARIABLE, "{}"))
    if spec.group not in layout.get("assignments", ()):
        return None
    needs, places = layout["assignments"][spec.group]
    return actor_options(needs, PlacementGroup(ray.PlacementGroupID.from_hex(layout["id"])), places[spec.index])
