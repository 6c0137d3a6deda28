"""Runs a plan as a trial of Ray Tune. It needs the extra `tune`."""

from flowrl.tune._trainable import trainable

__all__ = ["trainable"]
