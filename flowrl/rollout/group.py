"""What stages and checks need of rollout workers, real or fake. Nothing here may load JAX."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flowrl.dataflow.actors.group import ActorGroup
from flowrl.dataflow.resource import Resource
from flowrl.visibility import internal, internal_attributes

if TYPE_CHECKING:
    from flowrl.envs.factory import Spaces
    from flowrl.envs.remote.actors import RemoteEnvs

ENV_STEPS_KEY = "env_steps"
ENV_PARAMS_KEY = "env_params"
RESUMES_KEY = "resumes"


@internal_attributes("policy", "envs_per_worker", "columns", "has_envs")
class WorkerGroup(ActorGroup):
    """Actors that answer `sample(length)` and `evaluate(quotas, greedy, max_episode_steps)`, as a `Worker` does."""

    policy: Resource
    """What they act with: a `Policy`, a `PolicyStore` or a fake."""

    envs_per_worker: int

    columns: int
    """The columns of each fragment."""

    has_envs = False
    """Whether they step real envs, which take memory. Fakes do not."""

    @property
    @internal
    def spaces(self) -> Spaces | None:
        """The spaces of the one policy that acts. None with many agents, and for fakes."""
        return None

    @property
    @internal
    def remote_envs_in_processes(self) -> RemoteEnvs | None:
        """The settings of its remote envs, if its own executor gives each of those a process."""
        return None
