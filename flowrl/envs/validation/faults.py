"""The old place of `bounds`."""

from flowrl.envs.spaces import bounds

__all__ = ["bounds"]
