"""Finds room for one actor, as its `Placement` asks."""

from __future__ import annotations

import collections
import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from flowrl.dataflow.actors.executor import ActorRef, ActorSpec, Shared
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.actors.placement import PlacementError, needs_of
from flowrl.runtime.placement.bundles import held_options
from flowrl.runtime.placement.nodes import (
    Amounts,
    Node,
    actor_options,
    live_nodes,
    own_node,
    roomiest,
    say_amounts,
    say_room,
    times_over,
)
from flowrl.runtime.placement.reservations import Reservation
from flowrl.runtime.ray_compat import preferring
from flowrl.runtime.session import SESSION
from flowrl.runtime.silence import any_node_in_doubt

logger = logging.getLogger("flowrl")

POLL_S = 0.1


class Allocation(NamedTuple):
    """Where an actor goes: Ray's options for it, and what to release when it ends."""

    options: dict[str, object]
    reservation: Reservation | None = None


class GroupState:
    """What the actors of one group share."""

    def __init__(self, spec: ActorSpec) -> None:
        self.spec = spec
        self.home: str | None = None
        self.warned = False
        self.modules: Shared | None = None

    @classmethod
    def of(cls, spec: ActorSpec) -> GroupState:
        group_state: GroupState = spec.notes.setdefault("group_state", cls(spec))
        return group_state

    def needs_of_all(self, *, companions: bool = True) -> Amounts:
        summed: collections.Counter[str] = collections.Counter()
        for spec in (self.spec, *(self.spec.companions if companions else ())):
            summed.update({name: spec.count * amount for name, amount in spec.needs.items()})
        return summed

    def find_home(self, nodes: Mapping[str, Node]) -> str | None:
        """The node that the whole group shares. Once that has died, another is chosen."""
        if self.home not in nodes:
            least = self.needs_of_all(companions=False) if self.spec.placement.strict else _firm(self.spec)
            best = roomiest(nodes, self.needs_of_all(), least)
            self.home = None if best is None else best.id
        return self.home


class PlacedActor(ActorRef):
    """An actor that others can be placed beside.

    Attributes:
        node: Ray's id of its node, once that is known.
        gone: Whether it was killed or lost, or found no room.
    """

    group_state: GroupState
    node: str | None = None
    gone = False


class NodeSearch:
    """One actor's search for room. It blocks, so it runs on a thread.

    Args:
        spec: The actor.
        group_state: Its group.
        stop: Set when the actor is no longer wanted.
        on_waiting: Called when there is no room now, and the search will go on for `wait_s`.
    """

    def __init__(
        self, spec: ActorSpec, group_state: GroupState, stop: threading.Event, on_waiting: Callable[[], None]
    ) -> None:
        self._spec = spec
        self._placement = spec.placement
        self._group_state = group_state
        self._stop = stop
        self._on_waiting = on_waiting
        self._deadline = time.monotonic() + spec.placement.wait_s

    def run(self) -> Allocation:
        """Returns the room, or raises `PlacementError`."""
        if (options := held_options(self._spec)) is not None:
            return Allocation(options)
        # An actor can be lost through a cut link, as a learner's peer is, just before the node counts as cut off.
        while any_node_in_doubt() and not self._stop.is_set():
            self._on_waiting()
            self._stop.wait(POLL_S)
            self._deadline = time.monotonic() + self._placement.wait_s
        return self._strictly() if self._placement.strict else self._as_well_as_possible()

    def _as_well_as_possible(self) -> Allocation:
        spec, nodes = self._spec, live_nodes()
        wish, firm = self._wished_node(nodes), _firm(spec)
        avoid = wish if wish is not None and self._crowds(nodes, wish) else None
        wish = None if avoid else wish
        if firm != spec.needs and (room := self._try(spec.needs, nodes, wish, avoid)):
            return room
        room = self._try(firm, nodes, wish, avoid) if firm else _unreserved(wish, nodes, avoid, spec.index)
        room = room or self._wait_for(firm, nodes, None)
        if firm != spec.needs and not self._group_state.warned:
            self._group_state.warned = True
            cores = sum(node.total.get("CPU", 0) for node in nodes.values())
            logger.warning(
                "not all %d %s have a free core (there are %g in all), so they share; fewer may be faster",
                *(spec.count, spec.group, cores),
            )
        return room

    def _strictly(self) -> Allocation:
        needs, placement = self._spec.needs, self._placement
        if placement.beside is None and not placement.together:
            nodes = live_nodes()
            if not needs:
                return _unreserved(None, nodes, turn=self._spec.index)
            return self._try(needs, nodes, None, None) or self._wait_for(needs, nodes, None)
        while (wish := self._wished_node(nodes := live_nodes())) is None:
            if placement.together:  # Asking for all of it at once shows an autoscaler the node that is needed.
                probe = self._wait_for(self._group_state.needs_of_all(), nodes, None).reservation
                assert probe is not None
                probe.release()
            else:
                self._on_waiting()
                if time.monotonic() > self._deadline or self._stop.wait(POLL_S):
                    raise self._no_room(needs, waited=True)
        if not needs:
            return Allocation({"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(wish, soft=False)})
        if times_over(needs, nodes[wish].total) < 1:
            raise self._no_room(needs, waited=False)
        return self._reserve(needs, on=wish) or self._wait_for(needs, nodes, wish)

    def _wished_node(self, nodes: Mapping[str, Node]) -> str | None:
        spec, beside = self._spec, self._placement.beside
        if self._placement.together or (spec.count == 1 and spec.companions and beside is None):
            return self._group_state.find_home(nodes)
        if not isinstance(beside, ActorGroup) or beside.executor.inline:
            return None if beside is None else own_node()
        if not (members := beside.members):
            return None
        anchor = members[spec.index % len(members)].ref
        assert isinstance(anchor, PlacedActor)
        if beside.placement.together and (home := anchor.group_state.find_home(nodes)) and anchor.node not in nodes:
            return home
        while anchor.node is None and not anchor.gone and time.monotonic() < self._deadline:
            self._on_waiting()
            if self._stop.wait(POLL_S):
                break
        return anchor.node if anchor.node in live_nodes() else None

    def _crowds(self, nodes: Mapping[str, Node], wish: str) -> bool:
        """Actors that by default reserve no core, as replay shards, still work: a node gets one for each core."""
        spec = self._spec
        shares_one_node = not isinstance(self._placement.beside, ActorGroup) and self._placement.beside is not None
        by_default = self._placement.cpus is None and not spec.cpus
        return shares_one_node and by_default and len(nodes) > 1 and spec.index >= nodes[wish].total.get("CPU", 0)

    def _try(self, needs: Amounts, nodes: Mapping[str, Node], wish: str | None, avoid: str | None) -> Allocation | None:
        """Room that is free now: on the wished node, or else off the avoided one, or else anywhere."""
        open_nodes = {
            key for key, node in nodes.items() if times_over(needs, Reservation.left_of(node.total, key)) >= 1
        }
        if wish in open_nodes:
            if room := self._reserve(needs, on=wish):
                return room
            open_nodes.remove(wish)
        if avoid in open_nodes and len(open_nodes) > 1 and (room := self._reserve(needs, off=avoid)):
            return room
        return self._reserve(needs) if open_nodes else None

    def _wait_for(self, needs: Amounts, nodes: Mapping[str, Node], on: str | None) -> Allocation:
        # Embedded Ray cannot grow, so only a reservation that is being given back is worth waiting for.
        if SESSION.embedded and all(times_over(needs, Reservation.left_of(n.total, n.id)) < 1 for n in nodes.values()):
            raise self._no_room(needs, waited=False)
        self._on_waiting()
        if room := self._reserve(needs, on=on, patient=True):
            return room
        raise self._no_room(needs, waited=True)

    def _reserve(
        self, needs: Amounts, *, on: str | None = None, off: str | None = None, patient: bool = False
    ) -> Allocation | None:
        reservation = Reservation(needs, on=on, off=off)
        granted = False
        try:
            granted = reservation.wait(self._deadline, self._stop, patient=patient)
        finally:
            if not granted:
                reservation.release()
        return Allocation(actor_options(needs, reservation.group, 0), reservation) if granted else None

    def _no_room(self, needs: Amounts, *, waited: bool) -> PlacementError:
        spec, placement = self._spec, self._placement
        each = spec.needs if placement.strict else _firm(spec)
        where, remedies = "", ["ask for less", "start fewer"]
        if placement.strict:
            where = ", all on one node" if placement.together else ""
            where = where if placement.beside is None else f", on the node of {placement.beside}"
            remedies += ["turn strict placement off"] if where or each != _firm(spec) else []
        if not SESSION.embedded:
            remedies += ["add nodes", "give an autoscaler longer (wait_s, or --placement-wait-s)"]
        after = f" within {placement.wait_s:g} s" if waited else ""
        return PlacementError(
            f"found no room for {spec.label}{after}: {spec.group} needs {spec.count} x ({say_amounts(each)}){where}. "
            f"{say_room(list(needs) or ['CPU'])}\n"
            f"What is not free is held by this run's other actors or by other jobs. You can {', or '.join(remedies)}."
        )


def _firm(spec: ActorSpec) -> Amounts:
    """What an actor cannot do without. Its default cores are only a wish."""
    return needs_of(spec.placement, default_cpus=0)


def _unreserved(wish: str | None, nodes: Mapping[str, Node], avoid: str | None = None, turn: int = 0) -> Allocation:
    """Room for an actor that reserves nothing. With no wish, such actors take turns over the nodes with cores."""
    others = sorted(key for key, node in nodes.items() if key != avoid and node.total.get("CPU"))
    node = wish or (others[turn % len(others)] if others else own_node())
    # Ray puts an actor that asks for nothing at all on a random node, whatever its soft affinity. Hence one byte.
    return Allocation({"num_cpus": 0, "memory": 1, "scheduling_strategy": preferring(node)})
