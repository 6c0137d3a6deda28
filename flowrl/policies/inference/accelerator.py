"""Runs a policy on a GPU."""

from __future__ import annotations

import os

import jax

from flowrl.errors import ConfigError
from flowrl.policies import backend
from flowrl.policies.functions import Fields
from flowrl.policies.inference.interface import Act
from flowrl.policies.inference.xla import XlaInference


class AcceleratorInference(XlaInference):
    """An `Inference` on this process's first GPU, where the weights and the recurrent state stay between calls.

    Raises:
        ConfigError: JAX finds no GPU.
    """

    def __init__(self, act: Act) -> None:
        super().__init__(act, find_accelerator())

    def _fetch(self, fields: Fields) -> Fields:
        fetched: Fields = jax.device_get(fields)  # It starts every copy before it waits for one.
        return fetched


def find_accelerator() -> jax.Device:
    """This process's first GPU. Raises `ConfigError` if there is none."""
    if (device := jax.local_devices()[0]) != backend.cpu_device():
        return device
    if (platforms := backend.GIVEN_PLATFORMS) and platforms.startswith("cpu"):
        remedy = f"JAX_PLATFORMS is {platforms}, so unset that"
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        remedy = "CUDA_VISIBLE_DEVICES hides every GPU, so unset that"
    else:
        remedy = "on a machine with a GPU, install JAX's GPU build"
    raise ConfigError(
        f"act_on_gpu is set, but JAX finds no GPU where the worker runs; {remedy}, or leave act_on_gpu off"
    )
