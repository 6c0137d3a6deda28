"""Puts a saved state back into a plan that may have been edited since."""

from __future__ import annotations

import contextlib
import logging
import traceback
from collections.abc import Iterator

from flowrl.dataflow.runner.run import Run
from flowrl.errors import ConfigError, FlowrlError
from flowrl.learning.saved_policies import SavedPolicies, naming_misfit
from flowrl.learning.single_trainer import as_trainer
from flowrl.learning.trainer import Trainer
from flowrl.runs.saving.checkpoint import MANIFEST, Checkpoint
from flowrl.runs.saving.checkpoints import Checkpoints
from flowrl.runs.saving.from_offline import check_same_units, go_online, how_to_clone, trained_offline
from flowrl.runs.saving.holders import Entry, Holder, kind_of, stages_of
from flowrl.trees import State
from flowrl.visibility import as_built_in

logger = logging.getLogger("flowrl")


@contextlib.contextmanager
def state_to_resume(checkpoint: Checkpoint, others: Checkpoints) -> Iterator[State]:
    """The checkpoint's state, with what it left out taken from the newest other one that has it."""
    with contextlib.ExitStack() as stack:
        state = stack.enter_context(checkpoint.streamed())
        earlier: dict[str, State] = {}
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

    def __init__(self, checkpoint: Checkpoint, state: State) -> None:
        self._checkpoint, self._state = checkpoint, state
        self._unused = [(group, name) for group in ("resources", "stages") for name in state[group]]

    def check(self, run: Run) -> None:
        """Refuses a checkpoint that does not fit, before anything starts."""
        saved = self._state["resources"]
        for name, resource in run.resources.items():
            if _same_kind(saved.get(name), resource):
                with naming_misfit(resource):
                    resource.check_state(saved[name]["state"])
        if saved and run.resources and not saved.keys() & run.resources.keys():
            raise ConfigError(f"the checkpoint has none of this plan's resources; it has {', '.join(saved)}")

    def resources(self, run: Run) -> None:
        run.telemetry.counters.update(self._state["counters"])
        noticed = {part.name for part in self._checkpoint.left_out if part.group == "resources"}
        for name, resource in run.resources.items():
            fresh = not self._restore("resources", name, resource)
            if fresh and name not in noticed and (notice := as_built_in(resource).starting_fresh()):
                logger.warning("%s %s", name, notice)

    def stages(self, run: Run) -> None:
        for name, stage in stages_of(run).items():
            self._restore("stages", name, stage)
        if self._unused:
            names = ", ".join(name for _, name in self._unused)
            logger.warning("this plan has nothing to take the saved state of %s, so that is dropped", names)

    def _restore(self, group: str, name: str, holder: Holder) -> bool:
        """Returns whether the checkpoint has a state for the holder."""
        if not _same_kind(saved := self._state[group].get(name), holder):
            return False
        self._unused.remove((group, name))
        with naming_edits(self._checkpoint):
            holder.set_state(saved["state"])
        return True


class Initializing:
    """Takes only the weights and the normalizers from a checkpoint, for each policy of the same name."""

    def __init__(self, state: State) -> None:
        self._saved = SavedPolicies(state["resources"])
        self._takers: list[Trainer] = []
        self._state, self._offline = state, trained_offline(state)

    def check(self, run: Run) -> None:
        trainers = [one for one in run.resources.values() if isinstance(one, Trainer)]
        self._takers = [trainer for trainer in trainers if self._takes(trainer)]
        if not self._takers:
            raise self._saved.refusal(plan_has_store=any(trainer.policy is trainer for trainer in trainers))
        if self._offline:
            for trainer in self._takers:
                check_same_units(self._state, trainer)

    def resources(self, run: Run) -> None:
        for trainer in self._takers:
            as_trainer(trainer).init_from_saved(self._saved)
            if self._offline:
                go_online(trainer, run.resources.values())

    def stages(self, run: Run) -> None:
        pass

    def _takes(self, trainer: Trainer) -> bool:
        try:
            return as_trainer(trainer).check_init_from(self._saved)
        except ConfigError as error:
            if not self._offline:
                raise
            raise ConfigError(f"{error}; the saved policy was trained offline, and {how_to_clone(trainer)}") from error


def _same_kind(saved: Entry | None, holder: object) -> bool:
    return saved is not None and saved["kind"] == kind_of(holder)
