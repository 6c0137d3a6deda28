"""What stages and checks need of rollout workers, real or fake. Nothing here may load JAX."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flowrl.batch import Batch
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.resource import Resource
from flowrl.errors import ConfigError, NonFiniteError, suggest
from flowrl.policies.weights import Params, Weights, weights_key
from flowrl.rollout.episodes import Episode
from flowrl.trees import State
from flowrl.visibility import internal, internal_attributes

if TYPE_CHECKING:
    from flowrl.envs.factory import Spaces
    from flowrl.envs.remote.actors import RemoteEnvs
    from flowrl.policies.policy import Policy

ENV_STEPS_KEY = "env_steps"
ENV_PARAMS_KEY = "env_params"
RESUMES_KEY = "resumes"


class Fragments(NamedTuple):
    """What a sampler makes for one request, and its worker answers with.

    Attributes:
        batches: The fragments that it completed, each of one policy. With one agent, there is always one.
        counts: What to add to the run's counters, such as `env_restarts`.
        metrics: What to log, such as `epsilon`.
        messages: For the normalizers on the driver.
    """

    batches: list[Batch]
    env_steps: int
    episodes: list[Episode]
    counts: Mapping[str, int] = {}
    metrics: Mapping[str, float] = {}
    messages: Sequence[object] = ()

    @property
    def batch(self) -> Batch:
        """The only fragment."""
        (batch,) = self.batches
        return batch


@internal_attributes("policy", "envs_per_worker", "columns", "info_keys", "has_envs")
class WorkerGroup(ActorGroup):
    """Actors that answer `sample(length)` and `evaluate(quotas, greedy, max_episode_steps)`, as a `Worker` does."""

    policy: Resource
    """What they act with: a `Policy`, a `PolicyStore` or a fake."""

    envs_per_worker: int

    columns: int
    """The columns of each fragment."""

    info_keys: tuple[str, ...] = ()
    """The keys of an episode's last info that reports summarize."""

    has_envs = False
    """Whether they step real envs, which take memory. Fakes do not."""

    _common_env_params: Mapping[str, object] = {}
    _own_env_params: Mapping[int, Mapping[str, object]] = {}

    def set_worker_weights(self, worker: int, weights: Weights, *, policy: str | None = None) -> None:
        """Gives one worker weights of its own, from its next request until the next broadcast.

        The worker's replacements get them too, and stages on the worker find them in `context.weights(learner)`.
        Checkpoints leave them out, since a resumed run begins with a broadcast. Call it from a stage on the driver.

        Args:
            worker: Its index, as in a fragment's `origins[0].worker`.
            weights: Such as `dataclasses.replace(learner.weights(), params=...)`. The arrays are copied.
            policy: With many agents, whose weights they are. It may be left out where only one policy acts.

        Raises:
            ConfigError: There is no such worker or policy, or the arrays do not fit the network.
            NonFiniteError: An array has a NaN or an infinity.
        """
        self._require_running()
        worker, names = self.check_index(worker), self.policy_names
        if policy is None and len(names) > 1:
            raise ConfigError(f"{self.name} act with {len(names)} policies; say whose weights these are with policy=")
        if policy is not None and policy not in names:
            raise ConfigError(f"{self.name} act with no policy {policy!r}; {suggest(policy, names)}")
        if not isinstance(weights, Weights):
            raise ConfigError(
                f"{self.name}: set_worker_weights takes Weights, not {type(weights).__name__}; "
                "make them with dataclasses.replace(learner.weights(), params=...)"
            )
        own = dataclasses.replace(weights, params=snapshot_of(weights.params), scales=snapshot_of(weights.scales))
        self._publish_own_weights(worker, policy or next(iter(names)), own)

    def set_worker_env_params(self, worker: int, /, **params: object) -> None:
        """Sets attributes of one worker's envs, from its next request on, to give each worker its own task, say.

        Each value holds until `set_env_params` sets that attribute for all workers. The worker's replacements and
        resumed runs get the values too. Call it from a stage on the driver.

        Args:
            worker: The worker's index, as in a fragment's `origins[0].worker`.
            **params: The new values, by attribute, as for `set_env_params`.

        Raises:
            ConfigError: There is no such worker.
        """
        self._require_running()
        worker = self.check_index(worker)
        own = {**self._own_env_params.get(worker, {}), **copy.deepcopy(params)}
        self._own_env_params = {**self._own_env_params, worker: own}
        self.publish(ENV_PARAMS_KEY, {**self._common_env_params, **own}, index=worker)

    def start(self) -> None:
        self._common_env_params, self._own_env_params = {}, {}
        super().start()

    def _publish_own_weights(self, worker: int, policy: str, weights: Weights) -> None:
        self.publish(weights_key(policy), weights, index=worker)

    def _publish_env_params(self, changed: Mapping[str, object]) -> None:
        """Sends values to all workers, which keep their own for the other attributes."""
        self._require_running()
        self._common_env_params = {**self._common_env_params, **changed}
        with self.members_lock:  # So that no request goes out in between.
            self.publish(ENV_PARAMS_KEY, self._common_env_params)
            owners, self._own_env_params = self._own_env_params, {}
            for worker, own in owners.items():
                if kept := {name: value for name, value in own.items() if name not in changed}:
                    self.set_worker_env_params(worker, **kept)

    def _own_env_params_state(self) -> dict[str, State]:
        return {"worker_env_params": list(self._own_env_params.items())} if self._own_env_params else {}

    def _restore_own_env_params(self, state: State) -> None:
        for worker, own in state.get("worker_env_params", ()):
            if worker < self.count:
                self.set_worker_env_params(worker, **own)

    @property
    @internal
    def spaces(self) -> Spaces | None:
        """The spaces of the one policy that acts. None with many agents, and for fakes."""
        return None

    @internal
    def info_fields(self) -> list[str]:
        """The keys of each step's info that their fragments have, with any shapes. Equal fields give equal lists."""
        return []

    @property
    @internal
    def policy_names(self) -> Collection[str]:
        """The policies that can act."""
        return {self.policy.name}

    @property
    @internal
    def kinds(self) -> Collection[Policy]:
        """The one `Policy`, or that of each of a store's kinds. Fakes have none."""
        return ()

    @property
    @internal
    def recurrent(self) -> bool:
        """Whether any of their networks has memory."""
        return any(kind.model.recurrent for kind in self.kinds)

    @property
    @internal
    def level_name(self) -> str | None:
        """What their exploration levels are called, if they have any."""
        return None

    @property
    @internal
    def remote_envs_in_processes(self) -> RemoteEnvs | None:
        """The settings of its remote envs, if its own executor gives each of those a process."""
        return None


def snapshot_of(arrays: Params) -> Params:
    """Read-only copies of a worker's own weights, which must be finite numbers."""
    copies = {path: np.array(array) for path, array in arrays.items()}
    for path, array in copies.items():
        if array.dtype.kind not in "biuf":
            raise ConfigError(f"a worker's own weights must be arrays of numbers by path, and {path!r} is not one")
        if not np.isfinite(array).all():
            raise NonFiniteError(f"a worker's own weights have a NaN or an infinity in {path!r}")
        array.flags.writeable = False
    return copies
