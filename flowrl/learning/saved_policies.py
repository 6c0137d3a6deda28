"""The policies in another run's checkpoint, from which trainers can start. It loads no JAX."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from flowrl.dataflow.resource import Resource
from flowrl.errors import ConfigError
from flowrl.trees import State


class SavedPolicies:
    """Finds them among a checkpoint's resources, by the kinds under which those are stored.

    Attributes:
        normalizers: The state of each `Policy`, by its name.
        learners: The state of each `Learner`, by its policy's name.
        stores: The policies of each `PolicyStore`, by the store's name.
    """

    def __init__(self, resources: Mapping[str, State]) -> None:
        self.normalizers = {name: entry["state"] for name, entry in resources.items() if entry["kind"] == "Policy"}
        learners = [entry for entry in resources.values() if entry["kind"] == "Learner"]
        self.learners = {used: one["state"] for one in learners for used in one["uses"] if used in self.normalizers}
        self.stores = {
            name: entry["state"]["policies"] for name, entry in resources.items() if entry["kind"] == "PolicyStore"
        }

    def refusal(self, *, plan_has_store: bool) -> ConfigError:
        """The error for a plan whose trainers take none of them."""
        if bool(self.stores) != plan_has_store:
            return ConfigError("init_from: only one of the two runs has a PolicyStore, for an env with many agents")
        names = [*self.learners, *[saved["name"] for policies in self.stores.values() for saved in policies]]
        return ConfigError(f"init_from: this plan trains none of the saved policies ({', '.join(names) or 'none'})")


@contextlib.contextmanager
def naming_misfit(resource: Resource) -> Iterator[None]:
    """Adds the resource's name to the error of a check of its saved state."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"the checkpoint does not fit {resource.name}: {error}") from error
