"""What stages and checks need of rollout workers, real or fake. Nothing here may load JAX."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from flowrl.batch import Batch
from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.resource import Resource
from flowrl.rollout.episodes import Episode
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

    @property
    @internal
    def spaces(self) -> Spaces | None:
        """The spaces of the one policy that acts. None with many agents, and for fakes."""
        return None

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
