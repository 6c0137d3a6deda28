"""Room that is set aside on a cluster, each piece as a placement group of one bundle.

Ray never says why an actor is pending: its process may be starting, or there may be no room for it. For a
placement group it does say, within milliseconds, and it counts what other jobs hold.
"""

from __future__ import annotations

import threading
import time
import uuid
from typing import ClassVar

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup

from flowrl.runtime.placement.nodes import Amounts, cut_off_nodes
from flowrl.runtime.session import SESSION

SETTLE_S = 2.0
"""How long Ray may take to see that room has been given back."""

_NODE_LABEL = "ray.io/node-id"


class Reservation:
    """A request for room, anywhere, `on` one node, or `off` one. It stands until it is released."""

    _released_at = -SETTLE_S
    _granted: ClassVar[set[Reservation]] = set()
    _lock = threading.Lock()

    def __init__(self, needs: Amounts, *, on: str | None = None, off: str | None = None) -> None:
        self.needs = needs
        self.node: str | None = None
        self._released = False
        avoided = ",".join([*cut_off_nodes(), *([] if off is None else [off])])
        selector = [{_NODE_LABEL: on or f"!in({avoided})"}] if on or avoided else None
        name = f"{_prefix(ray.get_runtime_context().get_actor_id())}{uuid.uuid4().hex}"
        self.group = placement_group([dict(needs)], name=name, bundle_label_selector=selector)

    def wait(self, deadline: float, stop: threading.Event, *, patient: bool) -> bool:
        """Whether it was granted in time. Unless it is `patient`, it gives up as soon as Ray finds no room."""
        pause_s = 0.002
        while True:
            row = placement_group_table(self.group)
            if row["state"] == "CREATED":
                self.node = row["bundles_to_node_id"][0]
                with self._lock:
                    self._granted.add(self)
                return True
            now = time.monotonic()
            refused = row["stats"]["scheduling_state"] in ("NO_RESOURCES", "INFEASIBLE")
            if refused and not patient and now > Reservation._released_at + SETTLE_S:
                return False
            # Slowness is no refusal: Ray may be waiting for a node that it has not yet found dead.
            if now > deadline + (0 if refused else SETTLE_S) or stop.wait(pause_s):
                return False
            pause_s = min(1.5 * pause_s, 0.1)

    def release(self) -> None:
        with self._lock:
            released, self._released = self._released, True
            if self in self._granted:
                self._granted.remove(self)
                Reservation._released_at = time.monotonic()
        if not released and ray.is_initialized() and SESSION.lost is None:
            remove_placement_group(self.group)

    @classmethod
    def left_of(cls, total: Amounts, node: str) -> Amounts:
        """What this process's own reservations leave of a node. Other processes may have taken more."""
        with cls._lock:
            own = [granted.needs for granted in cls._granted if granted.node == node]
        return {name: amount - sum(needs.get(name, 0.0) for needs in own) for name, amount in total.items()}

    @classmethod
    def release_those_of(cls, actor_id: str) -> None:
        """Frees what a lost actor had reserved for actors of its own. Ray would keep it until the job ends."""
        for key, row in placement_group_table().items():
            if row["name"].startswith(_prefix(actor_id)) and row["state"] != "REMOVED":
                remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))
                cls._released_at = time.monotonic()


def _prefix(actor_id: str | None) -> str:
    return f"flowrl {actor_id or 'driver'} "
