"""Finds the policies of a run that a checkpoint exports. A plan without any must not load JAX for this."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from flowrl.dataflow.resource import Resource
from flowrl.datasets.logged import LoggedData
from flowrl.learning.single_trainer import as_trainer
from flowrl.learning.trainer import Trainer
from flowrl.rollout.group import WorkerGroup

if TYPE_CHECKING:
    from flowrl.runs.export.packing import Compiled
    from flowrl.runs.export.policy_file import Json


class PolicyExporter:
    """Exports each policy that acts in a run or learns from a dataset. Each kind of policy is compiled only once."""

    def __init__(self, resources: Mapping[str, Resource]) -> None:
        self._resources = list(resources.values())
        self._programs: dict[str, Compiled | None] = {}

    def export(self) -> tuple[dict[str, Json], dict[str, bytes]]:
        """Each policy's file name and env, by the policy's name, and the files."""
        groups = [one for one in self._resources if isinstance(one, WorkerGroup) and one.has_envs]
        readers = [one for one in self._resources if isinstance(one, LoggedData)]
        policies, files = {}, {}
        for trainer in (one for one in self._resources if isinstance(one, Trainer)):
            workers = next((one for one in groups if one.policy is trainer.policy), None)
            logged = next((one for one in readers if one.policy is trainer.policy), None)
            if workers is not None or logged is not None:
                from flowrl.runs.export.packing import pack_policies

                for name, entry, content in pack_policies(as_trainer(trainer), workers, logged, self._programs):
                    policies[name], files[entry["file"]] = entry, content
        return policies, files
