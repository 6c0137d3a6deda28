"""The error of a loss that reads a target network where there is none. It loads no JAX."""

from flowrl.errors import WiringError


class NoTargetError(WiringError):
    """`context.target` was read, and the learner keeps no target."""
