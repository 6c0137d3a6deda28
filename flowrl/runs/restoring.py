"""Reads a run's state, and puts it back into a plan that may have been edited since."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from flowrl.dataflow.pipeline import PassOn
from flowrl.dataflow.resource import Resource, held_resources
from flowrl.dataflow.run import Run
from flowrl.errors import ConfigError, FlowrlError
from flowrl.replay.buffer import ReplayBuffer
from flowrl.runs.state import UnstorableError, check_storable

logger = logging.getLogger("flowrl")


def capture(run: Run, *, replay: bool) -> dict[str, Any]:
    """The state of a drained run: its resources, and its stages on the driver, by name."""
    resources = {name: r for name, r in run.resources.items() if replay or not isinstance(r, ReplayBuffer)}
    return {"resources": _states(resources), "stages": _states(_stages(run)), "counters": dict(run.ledger.counters)}


def check_saveable(run: Run) -> None:
    """Finds a state that cannot be stored at the start, rather than at the first checkpoint."""
    holders: dict[str, Any] = {**run.resources, **_stages(run)}
    for name, holder in holders.items():
        if not type(holder).__module__.startswith("flowrl."):
            _state(name, holder)
        elif _kind(holder) == "PolicyStore":
            _check_storable(name, holder.match_data, "match_data")


class Resuming:
    """Restores everything that the plan and the checkpoint both have. The rest starts fresh."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state

    def check(self, run: Run) -> None:
        """Refuses a checkpoint that does not fit, before anything starts."""
        saved = self._state["resources"]
        for name, resource in run.resources.items():
            if _same_kind(saved.get(name), resource):
                _check_fit(resource, saved[name]["state"])
        if saved and run.resources and not saved.keys() & run.resources.keys():
            raise ConfigError(f"the checkpoint has none of this plan's resources; it has {', '.join(saved)}")

    def resources(self, run: Run) -> None:
        run.ledger.counters.update(self._state["counters"])
        saved = self._state["resources"]
        for name, resource in run.resources.items():
            if _same_kind(saved.get(name), resource):
                resource.set_state(saved[name]["state"])
            elif isinstance(resource, ReplayBuffer):
                logger.warning("%s was not saved, so it warms up again; checkpoint_replay saves it", name)
            elif type(resource).get_state is not Resource.get_state:
                logger.warning("%s is not in the checkpoint, and starts fresh", name)

    def stages(self, run: Run) -> None:
        saved = self._state["stages"]
        for name, stage in _stages(run).items():
            if _same_kind(saved.get(name), stage):
                stage.set_state(saved[name]["state"])
        unused = _unused(self._state["resources"], run.resources) + _unused(saved, _stages(run))
        if unused:
            logger.warning("this plan has nothing to take the saved state of %s, so that is dropped", ", ".join(unused))


class Initializing:
    """Takes only the weights and the normalizers from a checkpoint, for each policy of the same name."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        saved = state["resources"]
        self._normalizers = {name: entry["state"] for name, entry in saved.items() if entry["kind"] == "Policy"}
        learners = [entry for entry in saved.values() if entry["kind"] == "Learner"]
        self._weights = {used: one["state"] for one in learners for used in one["uses"] if used in self._normalizers}
        self._stores = {name: entry["state"] for name, entry in saved.items() if entry["kind"] == "PolicyStore"}

    def check(self, run: Run) -> None:
        learners, stores = self._learners(run), self._stores_in(run)
        for store in stores:
            _check_fit(store, {"policies": self._shared_policies(store)})
        if not learners and not stores:
            if bool(self._stores) != any(_kind(one) == "PolicyStore" for one in run.resources.values()):
                raise ConfigError("init_from: only one of the two runs has a PolicyStore, for an env with many agents")
            names = [*self._weights, *[own["name"] for saved in self._stores.values() for own in saved["policies"]]]
            raise ConfigError(f"init_from: this plan trains none of the saved policies ({', '.join(names) or 'none'})")
        for learner in learners:
            _check_fit(learner, {"params": self._weights[learner.policy.name]["params"]})
            _check_fit(learner.policy, self._normalizers[learner.policy.name])

    def resources(self, run: Run) -> None:
        for store in self._stores_in(run):
            store.init_from(self._shared_policies(store))
        for learner in self._learners(run):
            learner.policy.set_state(self._normalizers[learner.policy.name])
            saved = self._weights[learner.policy.name]
            learner.set_state({**learner.get_state(), "params": saved["params"], "scales": saved["scales"]})

    def stages(self, run: Run) -> None:
        pass

    def _stores_in(self, run: Run) -> list[Any]:
        stores = [one for one in run.resources.values() if _kind(one) == "PolicyStore" and one.name in self._stores]
        return [store for store in stores if self._shared_policies(store)]

    def _shared_policies(self, store: Any) -> list[dict[str, Any]]:
        names, saved = store.roster.names, self._stores[store.name]["policies"]
        return [{**own, "learner": None} for own in saved if own["name"] in names and own["weights"] is not None]

    def _learners(self, run: Run) -> list[Any]:
        resources: list[Any] = list(run.resources.values())
        return [one for one in resources if _kind(one) == "Learner" and one.policy.name in self._weights]


def _stages(run: Run) -> dict[str, Any]:
    operators = {name: node.operator for name, node in run.assembly.nodes.items()}
    return {name: op for name, op in operators.items() if not isinstance(op, PassOn)} | run.assembly.schedules


def _states(holders: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: {"kind": _kind(holder), "uses": [used.name for used in held_resources(holder)], "state": state}
        for name, holder in holders.items()
        if (state := _state(name, holder)) is not None
    }


def _state(name: str, holder: Any) -> Any:
    state = holder.get_state()
    _check_storable(name, state, "state")
    return state


def _check_storable(name: str, value: Any, path: str) -> None:
    try:
        check_storable(value, path)
    except UnstorableError as error:
        raise FlowrlError(f"{name}: its {error}") from None


def _kind(holder: object) -> str:
    """The name of the user's class that defines the state's form, or else of the nearest class of flowrl's.

    That one is public, so its name is kept for good, whichever private base its `get_state` moves to.
    """
    kinds = type(holder).__mro__
    return next(kind for kind in kinds if "get_state" in vars(kind) or kind.__module__.startswith("flowrl.")).__name__


def _same_kind(saved: Mapping[str, Any] | None, holder: object) -> bool:
    return saved is not None and saved["kind"] == _kind(holder)


def _unused(saved: Mapping[str, Any], holders: Mapping[str, Any]) -> list[str]:
    return [name for name, entry in saved.items() if name not in holders or not _same_kind(entry, holders[name])]


def _check_fit(resource: Resource, state: Any) -> None:
    try:
        resource.check_state(state)
    except ConfigError as error:
        raise ConfigError(f"the checkpoint does not fit {resource.name}: {error}") from None
