"""The class that each Ray actor is an instance of."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Mapping

from flowrl.dataflow.actors.executor import Shared
from flowrl.dataflow.actors.host import ActorHost
from flowrl.runtime.embedded.shielding import unshield_children
from flowrl.runtime.local_modules import install
from flowrl.runtime.placement.nodes import own_node
from flowrl.runtime.session import SESSION
from flowrl.runtime.wire import Message, pack, unpack

# Else the first actor to use JAX on a GPU would take most of its memory, though it may share it.
_DEFAULT_ENV_VARS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProcessSetup:
    """What a process needs before it can load a group's code.

    Attributes:
        paths: On embedded Ray, the driver's `sys.path`. None on any other.
        modules: On any other, the user's local modules.
    """

    env_vars: Mapping[str, str]
    paths: list[str] | None
    modules: Shared | None


class RayHost(ActorHost):
    """A host that first makes its process fit for the group's code."""

    def __init__(self, label: str, index: int, factory: Shared, restart: int, setup: ProcessSetup) -> None:
        unshield_children()
        os.environ.update({**_DEFAULT_ENV_VARS, **os.environ, **setup.env_vars})
        if setup.paths is not None:
            SESSION.embedded = True
            sys.path[:] = dict.fromkeys([*setup.paths, *sys.path])
        if setup.modules is not None:
            install(setup.modules.get())
        super().__init__(label, index, factory, restart)

    def enter(self, message: Message) -> Message:
        """Every call comes through here, with a method's name and its arguments in one message."""
        method, args = unpack(message)
        return pack(getattr(self, method)(*args))

    def node(self) -> str:
        return own_node()

    def __repr__(self) -> str:
        return str(vars(self).get("label", "actor"))  # Ray puts this before what the actor prints.
