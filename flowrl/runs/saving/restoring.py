"""Puts a saved state back into a plan that may have been edited since."""

from __future__ import annotations

import contextlib
import logging
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from flowrl.dataflow.resource import Resource
from flowrl.dataflow.runner.run import Run
from flowrl.errors import ConfigError, FlowrlError
from flowrl.policies.moments import to_start_from
from flowrl.replay.buffer import ReplayBuffer
from flowrl.runs.saving.checkpoint import MANIFEST, Checkpoint
from flowrl.runs.saving.checkpoints import Checkpoints
from flowrl.runs.saving.holders import kind_of, stages_of

logger = logging.getLogger("flowrl")


@contextlib.contextmanager
def state_to_resume(checkpoint: Checkpoint, others: Checkpoints) -> Iterator[dict[str, Any]]:
    """The checkpoint's state, with what it left out taken from the newest other one that has it."""
    with contextlib.ExitStack() as stack:
        state = stack.enter_context(checkpoint.streamed())
        earlier: dict[str, Any] = {}
        for part in checkpoint.left_out:
            lacks = f"the checkpoint {checkpoint.path.name} was saved without {part.name}"
            if part.group == "actors":
                logger.warning("%s", lacks)
            elif part.group != "policies" and (holder := others.holding(part)) is not None:
                if (name := holder.path.name) not in earlier:
                    earlier[name] = stack.enter_context(holder.streamed())
                state[part.group][part.name] = earlier[name][part.group][part.name]
                logger.warning("%s, so that is taken from the earlier checkpoint %s", lacks, name)
            elif part.group != "policies":
                logger.warning("%s, and no earlier one has that, so it starts fresh", lacks)
        yield state


@contextlib.contextmanager
def naming_edits(checkpoint: Checkpoint) -> Iterator[None]:
    """Names the manifest when flowrl's own code trips over a state of the wrong form. Users' errors pass."""
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if isinstance(error, FlowrlError) or not frame.f_globals.get("__name__", "").startswith("flowrl."):
            raise
        raise ConfigError(
            f"{checkpoint.path / MANIFEST} holds a state of another form than flowrl saves ({error!r})"
        ) from error


class Resuming:
    """Restores everything that the plan and the checkpoint both have. The rest starts fresh."""

    def __init__(self, checkpoint: Checkpoint, state: Mapping[str, Any]) -> None:
        self._checkpoint, self._state = checkpoint, state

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
                with naming_edits(self._checkpoint):
                    resource.set_state(saved[name]["state"])
            elif any((part.group, part.name) == ("resources", name) for part in self._checkpoint.left_out):
                continue  # It has had its notice.
            elif isinstance(resource, ReplayBuffer):
                logger.warning("%s was not saved, so it warms up again; checkpoint_replay saves it", name)
            elif type(resource).get_state is not Resource.get_state:
                logger.warning("%s is not in the checkpoint, and starts fresh", name)

    def stages(self, run: Run) -> None:
        saved = self._state["stages"]
        for name, stage in stages_of(run).items():
            if _same_kind(saved.get(name), stage):
                with naming_edits(self._checkpoint):
                    stage.set_state(saved[name]["state"])
        unused = _unused(self._state["resources"], run.resources) + _unused(saved, stages_of(run))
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
            if bool(self._stores) != any(kind_of(one) == "PolicyStore" for one in run.resources.values()):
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
            name = learner.policy.name
            saved = self._weights[name]
            learner.policy.set_state(to_start_from(name, self._normalizers[name], int(saved["updates"])))
            learner.set_state({**learner.get_state(), "params": saved["params"], "scales": saved["scales"]})

    def stages(self, run: Run) -> None:
        pass

    def _stores_in(self, run: Run) -> list[Any]:
        stores = [one for one in run.resources.values() if kind_of(one) == "PolicyStore" and one.name in self._stores]
        return [store for store in stores if self._shared_policies(store)]

    def _shared_policies(self, store: Any) -> list[dict[str, Any]]:
        names, saved = store.roster.names, self._stores[store.name]["policies"]
        return [{**own, "learner": None} for own in saved if own["name"] in names and own["weights"] is not None]

    def _learners(self, run: Run) -> list[Any]:
        resources: list[Any] = list(run.resources.values())
        return [one for one in resources if kind_of(one) == "Learner" and one.policy.name in self._weights]


def _same_kind(saved: Mapping[str, Any] | None, holder: object) -> bool:
    return saved is not None and saved["kind"] == kind_of(holder)


def _unused(saved: Mapping[str, Any], holders: Mapping[str, Any]) -> list[str]:
    return [name for name, entry in saved.items() if name not in holders or not _same_kind(entry, holders[name])]


def _check_fit(resource: Resource, state: Any) -> None:
    try:
        resource.check_state(state)
    except ConfigError as error:
        raise ConfigError(f"the checkpoint does not fit {resource.name}: {error}") from error
