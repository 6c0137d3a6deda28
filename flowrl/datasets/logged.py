"""What a run's reports and exports need of a dataset. Nothing here may load JAX or Gymnasium."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flowrl.dataflow.resource import Resource

if TYPE_CHECKING:
    from flowrl.envs.factory import Spaces
    from flowrl.policies.policy import Policy


class LoggedData(Resource):
    """A resource that gives a policy logged rows."""

    policy: Policy

    own_spaces: Spaces
    """The policy's, without what `observe_previous` adds."""

    observe_previous: bool
    """Whether the policy sees the previous action and reward, which the dataset does not store."""

    masked: bool = False
    """Whether the dataset's infos have action masks. It is known once the dataset has been loaded."""
