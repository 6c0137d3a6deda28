"""Notices a node whose link is cut. No connection to it is refused or reset, so Ray takes over a minute to."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from typing import Self

from flowrl.errors import ConfigError
from flowrl.runtime.address import TIMEOUT_S, check_answers

CUT_OFF_S = 20.0
"""A node that answers nothing for this long counts as cut off."""

REMEMBER_S = 120.0
"""How long a finding holds without another question. By then Ray has found such a node dead itself."""

CHECK_EVERY_S = 2.0
MAX_THREADS = 32


class Silence:
    """For how long each node has failed to answer this process, by the address of the node's raylet."""

    def __init__(self) -> None:
        self._spells: dict[str, tuple[float, float]] = {}  # The first and the latest question without an answer.

    def ask(self, address: str) -> bool:
        """Whether the node answers now. If it does not, that may take some seconds."""
        asked_at = time.monotonic()
        try:
            check_answers(address)
        except ConfigError:
            first, latest = self._spells.get(address, (asked_at, asked_at))
            unbroken = asked_at - latest < (REMEMBER_S if latest - first >= CUT_OFF_S else CUT_OFF_S)
            self._spells[address] = first if unbroken else asked_at, time.monotonic()
            return False
        self.forget(address)
        return True

    def forget(self, address: str) -> None:
        self._spells.pop(address, None)

    def silent_s(self, address: str) -> float | None:
        """For how long it had not answered when it was last asked. None if it did answer."""
        return None if (spell := self._spells.get(address)) is None else spell[1] - spell[0]

    def is_cut_off(self, address: str) -> bool:
        """What the questions so far have shown."""
        first, latest = self._spells.get(address, (0.0, 0.0))
        return latest - first >= CUT_OFF_S and time.monotonic() - latest < REMEMBER_S

    def in_doubt(self) -> set[str]:
        """The nodes that are silent and are still being asked, so that they will soon answer or count as cut off."""
        now, spells = time.monotonic(), dict(self._spells)
        return {address for address, (first, latest) in spells.items() if max(latest - first, now - latest) < CUT_OFF_S}

    def cut_off(self) -> frozenset[str]:
        return frozenset(filter(self.is_cut_off, list(self._spells)))


SILENCE = Silence()


def raylets() -> dict[str, str]:
    """The address of each live node's raylet, by the node's id."""
    import ray

    return {node["NodeID"]: raylet_address(node) for node in ray.nodes() if node["Alive"]}


def any_node_in_doubt() -> bool:
    """Whether a node that Ray takes for alive may be cut off. Room that is asked of such a node is never granted."""
    return bool(doubted := SILENCE.in_doubt()) and not doubted.isdisjoint(raylets().values())


def raylet_address(node: Mapping[str, object]) -> str:
    """Takes an entry of `ray.nodes()`."""
    return f"{node['NodeManagerAddress']}:{node['NodeManagerPort']}"


class NodeWatch:
    """Asks the nodes that hold actors whether they are there, on a thread, and reports those that are cut off.

    Args:
        in_use: Gives the ids of those nodes.
        head_answers: Whether the cluster's head does. If not, it is this process that is cut off.
        on_cut_off: Gets a node's id, and its address.
    """

    def __init__(
        self, in_use: Callable[[], set[str]], head_answers: Callable[[], bool], on_cut_off: Callable[[str, str], None]
    ) -> None:
        self._in_use, self._head_answers, self._on_cut_off = in_use, head_answers, on_cut_off
        self._addresses: dict[str, str | None] = {}
        self._reached: set[str] = set()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="flowrl node watch", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop.set()
        self._thread.join(TIMEOUT_S)

    def check(self) -> None:
        """Asks each node once. One that has never answered may be behind a firewall, and is left to Ray."""
        if not (in_use := self._in_use()) <= self._addresses.keys() and self._head_answers():
            self._addresses = dict.fromkeys(in_use) | raylets() | self._addresses
        # A node that has just lost its last actor must not get the replacement, so those stay in view.
        asked = {node: address for node in in_use | self._reached if (address := self._addresses.get(node))}
        _ask_all(list(asked.values()))
        for node, address in asked.items():
            if (silent_s := SILENCE.silent_s(address)) is None:
                self._reached.add(node)
            elif node not in self._reached or silent_s > REMEMBER_S:
                self._addresses[node] = None
                SILENCE.forget(address)
            elif node in in_use and SILENCE.is_cut_off(address) and self._head_answers():
                self._on_cut_off(node, address)

    def _watch(self) -> None:
        while not self._stop.wait(CHECK_EVERY_S):
            self.check()


def _ask_all(addresses: list[str]) -> None:
    """On daemon threads, which unlike those of a pool do not hold up the end of the process."""

    def ask(own: list[str]) -> None:
        for address in own:
            SILENCE.ask(address)

    shares = [addresses[first::MAX_THREADS] for first in range(min(len(addresses), MAX_THREADS))]
    threads = [threading.Thread(target=ask, args=(own,), name="flowrl node watch", daemon=True) for own in shares]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
