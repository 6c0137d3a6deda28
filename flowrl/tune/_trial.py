"""One trial: a recorded run that Tune steps, saves and restores."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import logging
import math
import os
import pathlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import cloudpickle
import ray
from ray import tune

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.actors.placement import Placement
from flowrl.dataflow.stream import AnyStream
from flowrl.errors import ConfigError
from flowrl.limits import check_processes
from flowrl.runs.config.options import RunOptions
from flowrl.runs.config.scalars import Settings, Value
from flowrl.runs.making import as_plan
from flowrl.runs.origin import settings_of
from flowrl.runs.recorded import RecordedRun
from flowrl.runs.reporting.metrics import METRICS
from flowrl.runs.saving.checkpoints import FOLDER
from flowrl.runs.saving.folder import CONFIG, RUN
from flowrl.runtime import local_modules
from flowrl.runtime.embedded.shielding import unshield_children
from flowrl.runtime.placement import bundles
from flowrl.runtime.placement.nodes import live_nodes
from flowrl.runtime.session import SESSION
from flowrl.tune._groups import groups_of

logger = logging.getLogger("flowrl")


@dataclasses.dataclass(eq=False, repr=False)
class Sweep:
    """What all trials share, packed with what another process needs in order to load it."""

    plan: dataclasses.InitVar[Callable[..., AnyStream]]
    config: dataclasses.InitVar[object]
    driver: Placement
    report_every_s: float
    report_every_env_steps: int | None
    checkpoint_replay: bool

    def __post_init__(self, plan: Callable[..., AnyStream], config: object) -> None:
        if not ray.is_initialized():
            raise ConfigError(
                "make and run a sweep inside `with flowrl.RayExecutor():`; "
                "the Ray that Tune would start by itself listens on every network interface"
            )
        _take_gpu_memory_as_needed()  # Checking a trial's plan starts JAX in this process too.
        if not self.driver.gpus and any(node.total.get("GPU") for node in live_nodes().values()):
            logger.warning("Ray has GPUs, but the trials train on the CPU; to give each one, set driver_gpus=1")
        self._embedded = SESSION.embedded
        self._paths = [os.path.abspath(path) for path in (*sys.path, "")]
        self._modules = None if self._embedded else local_modules.collect()
        self._packed = cloudpickle.dumps((plan, config))
        self._envs = _pack_env_ids()

    def move_in(self) -> None:
        """Gives a trial's process the modules and env ids that the sweep's own has."""
        SESSION.embedded = self._embedded
        if self._modules is None:
            sys.path[:] = dict.fromkeys([*self._paths, *sys.path])
        else:
            local_modules.install(self._modules)
        for name, spec in self._envs.items():
            with contextlib.suppress(Exception):  # If the trial needs it after all, it will say that it is unknown.
                importlib.import_module("gymnasium").registry.setdefault(name, cloudpickle.loads(spec))

    def build(self, parameters: Settings) -> tuple[AnyStream, dict[str, Value]]:
        """A trial's plan, and the settings to record."""
        plan, shared = cloudpickle.loads(self._packed)
        merged = {
            name: {**own, **value}  # Searching one of an env's arguments must not drop the others.
            for name, value in parameters.items()
            if isinstance(value, Mapping) and isinstance(own := getattr(shared, name, None), Mapping)
        }
        config = dataclasses.replace(shared, **{**parameters, **merged})
        return as_plan(plan(config)), settings_of(plan, config)


def _pack_env_ids() -> dict[str, bytes]:
    """The Gymnasium ids that this process knows. Each goes alone, since most have nothing to do with the sweep."""
    packed = {}
    for name, spec in getattr(sys.modules.get("gymnasium"), "registry", {}).items():
        # A package that registers its ids on import would warn of each that is already there.
        if not str(spec.entry_point).startswith(("ale_py.", "flowrl.")):
            with contextlib.suppress(Exception):
                packed[name] = cloudpickle.dumps(spec)
    return packed


def _keep_to_reserved_gpus() -> None:
    """Ray shows a process only the GPUs that it has reserved, unless it has reserved none: then it shows them all."""
    _take_gpu_memory_as_needed()
    if any(ray.get_runtime_context().get_accelerator_ids().values()):
        return
    os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    if (jax := sys.modules.get("jax")) is not None:  # It read the variable when it loaded.
        jax.config.update("jax_platforms", "cpu")


def _take_gpu_memory_as_needed() -> None:
    """Else JAX takes most of each GPU's memory at once, though trials may share one."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class Trial(tune.Trainable):
    """The run opens at the first step, since Tune says only after `setup` whether there is a checkpoint."""

    sweep: ClassVar[Sweep]

    @classmethod
    def default_resource_request(cls, config: dict[str, Value]) -> tune.PlacementGroupFactory:
        plan, _ = cls.sweep.build(config)
        plan.check()
        groups = list(groups_of(plan, cls.sweep.driver))
        if SESSION.embedded:  # Else Tune would wait for, or start, more processes than this machine can hold.
            check_processes("a trial", sum(group.size for group in groups), setting="its workers")
        return tune.PlacementGroupFactory(bundles.request(groups))

    def setup(self, config: dict[str, Value]) -> None:
        _keep_to_reserved_gpus()  # First, since the user's modules may start JAX.
        unshield_children()
        self.sweep.move_in()
        self._held = ray.util.get_current_placement_group()
        self._run_dir = pathlib.Path(tempfile.mkdtemp(prefix="flowrl-trial-"))

    def step(self) -> dict[str, object]:
        recorded = self._recorded
        run, count, period = recorded.run, recorded.monitor.count, self.sweep.report_every_env_steps
        until_s, env_steps = run.elapsed_s + self.sweep.report_every_s, count("env_steps")
        while not run.done:
            run.advance()
            if period is not None and count("updates") and not count("env_steps"):
                raise ConfigError("report_every_env_steps needs a plan that counts env steps; use report_every_s")
            if run.elapsed_s >= until_s if period is None else count("env_steps") // period > env_steps // period:
                break
        # Tune's schedulers and searchers compare numbers, and pass over NaN.
        result = {name: math.nan if value is None else value for name, value in recorded.report().items()}
        return {**result, "done": run.done}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        saved = self._recorded.save(drain=False)
        shutil.copytree(saved, pathlib.Path(checkpoint_dir, FOLDER, saved.name))
        for path in map(self._run_dir.joinpath, (RUN, CONFIG, METRICS)):
            if path.exists():
                shutil.copy(path, checkpoint_dir)
        shutil.rmtree(saved.parent)  # Tune keeps them.

    def load_checkpoint(self, checkpoint: Any) -> None:
        self.cleanup()
        shutil.copytree(checkpoint, self._run_dir)

    def reset_config(self, new_config: dict[str, Value]) -> bool:
        self.cleanup()
        return True

    def cleanup(self) -> None:
        try:
            if (recorded := vars(self).pop("_recorded", None)) is not None:
                recorded.close(write_profile=False)
        finally:
            shutil.rmtree(self._run_dir, ignore_errors=True)

    @functools.cached_property
    def _recorded(self) -> RecordedRun:
        plan, settings = self.sweep.build(self.config)
        if self._held is not None:
            cores = sum(bundle.get("CPU", 0) for bundle in self._held.bundle_specs)
            layout = bundles.Layout.of(list(groups_of(plan, self.sweep.driver)), cores).describe(self._held)
            os.environ[bundles.VARIABLE] = layout
            for group in plan.resources.values():
                if isinstance(group, ActorGroup):
                    group.env_vars[bundles.VARIABLE] = layout
        options = RunOptions(run_dir=str(self._run_dir), resume=True, checkpoint_replay=self.sweep.checkpoint_replay)
        return RecordedRun(plan, options, settings=settings).open()
