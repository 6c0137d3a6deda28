"""A cluster's nodes: what each has, and how to say that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from flowrl.runtime.ray_compat import free_resources
from flowrl.runtime.silence import SILENCE, raylet_address, raylets

Amounts = Mapping[str, float]
MAX_LISTED = 8


class Node(NamedTuple):
    id: str
    host: str
    total: Amounts


def live_nodes() -> dict[str, Node]:
    """Those that Ray has not found dead, and this process has not found cut off."""
    listed = [node for node in ray.nodes() if node["Alive"] and not SILENCE.is_cut_off(raylet_address(node))]
    return {node["NodeID"]: Node(node["NodeID"], node["NodeManagerAddress"], node["Resources"]) for node in listed}


def cut_off_nodes() -> list[str]:
    """The ids of those that Ray may still try to put actors on."""
    if not (cut_off := SILENCE.cut_off()):
        return []
    return [node for node, address in raylets().items() if address in cut_off]


def own_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def times_over(needs: Amounts, room: Amounts) -> float:
    """How many times `needs` fits into `room`."""
    return min(((room.get(name, 0.0) + 1e-9) / amount for name, amount in needs.items()), default=float("inf"))


def roomiest(nodes: Mapping[str, Node], everyone: Amounts, one: Amounts) -> Node | None:
    """The node with the most free room for `everyone`, among those that could hold `one`."""
    free, here = free_resources(), own_node()

    def merit(node: Node) -> tuple[bool, bool, float, bool]:
        now = times_over(everyone, free.get(node.id, {}))
        return now >= 1, times_over(everyone, node.total) >= 1, now, node.id == here

    return max((node for node in nodes.values() if times_over(one, node.total) >= 1), key=merit, default=None)


def actor_options(needs: Amounts, group: PlacementGroup, bundle: int) -> dict[str, object]:
    """Ray's options for an actor that takes these resources from one bundle of a placement group."""
    custom = dict(needs)
    return {
        "num_cpus": custom.pop("CPU", 0),
        "num_gpus": custom.pop("GPU", 0),
        "memory": custom.pop("memory", None),
        "resources": custom,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle),
    }


def say_amounts(amounts: Amounts) -> str:
    """Such as `2 CPU + 1.5 GB memory`."""
    return " + ".join(f"{_number(name, amount)} {name}" for name, amount in amounts.items()) or "nothing"


def say_room(names: Sequence[str]) -> str:
    """A line for each node, with how much of these resources is free there."""
    nodes, free, here = live_nodes(), free_resources(), own_node()
    ranked = sorted(nodes.values(), key=lambda node: (node.id != here, [-node.total.get(name, 0) for name in names]))
    lines = [f"The cluster has {len(nodes)} node{'s' * (len(nodes) != 1)}:"]
    for node in ranked[:MAX_LISTED]:
        parts = [
            f"{_number(name, free.get(node.id, {}).get(name, 0))} of {_number(name, node.total[name])} {name} free"
            if node.total.get(name)
            else f"no {name}"
            for name in names
        ]
        mark = ", the driver's" if node.id == here else ""
        lines.append(f"  {node.host} ({node.id[:6]}{mark}): {', '.join(parts)}")
    if len(ranked) > MAX_LISTED:
        lines.append(f"  and {len(ranked) - MAX_LISTED} more, none larger")
    return "\n".join(lines)


def _number(name: str, amount: float) -> str:
    return f"{amount / 1e9:.3g} GB" if name == "memory" else f"{amount:g}"
