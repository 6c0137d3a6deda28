"""Values that stay on the node that made them, until another process asks for them."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import NamedTuple

from flowrl.dataflow.resource import Payload
from flowrl.errors import ActorLostError
from flowrl.runtime.ray_compat import Ref
from flowrl.runtime.silence import CUT_OFF_S, SILENCE, raylets

ASK_AFTER_S = 1.0
"""A fetch that has taken this long asks whether the values' nodes are still there."""


class Reference(NamedTuple):
    """A value in Ray's object store. It is freed with its last reference, and lost with the process that put it there.

    Attributes:
        node: The address of the raylet that holds it.
    """

    ref: Ref
    node: str


def put(value: object) -> Reference:
    """Ray must be running."""
    import ray

    return Reference(ray.put(value), _raylet_of(ray.get_runtime_context().get_node_id()))


def fetch(references: Sequence[Reference], timeout_s: float | None = None) -> list[Payload]:
    """The values, which move side by side. Their arrays are read-only.

    Raises:
        ActorLostError: One was lost with its process or node, or did not come in time, or Ray has been shut down.
    """
    import ray

    if not ray.is_initialized():
        raise ActorLostError("the run has ended")
    began = time.monotonic()
    while True:
        try:
            values: list[Payload] = ray.get([one.ref for one in references], timeout=ASK_AFTER_S)
        except ray.exceptions.GetTimeoutError:
            if timeout_s is not None and time.monotonic() - began > timeout_s:
                raise ActorLostError(f"the actor that holds them did not answer within {timeout_s:g} s") from None
            for node in {one.node for one in references}:
                if not SILENCE.ask(node) and SILENCE.is_cut_off(node):
                    raise ActorLostError(f"the node at {node} has not answered for {CUT_OFF_S:g} s") from None
        except (ray.exceptions.ObjectLostError, ray.exceptions.NodeDiedError) as error:
            raise ActorLostError("the actor that held them is gone") from error
        else:
            return values


@functools.cache
def _raylet_of(node_id: str) -> str:
    return raylets()[node_id]
