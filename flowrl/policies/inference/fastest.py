"""Chooses where a policy acts on the CPU."""

from __future__ import annotations

import logging

from flowrl.policies import backend
from flowrl.policies.functions import Fields, Noise, PolicyFunctions, RecurrentState
from flowrl.policies.inference.in_numpy import NumpyInference
from flowrl.policies.inference.interface import Inference, LoadedAct
from flowrl.policies.inference.xla import XlaInference
from flowrl.policies.weights import WeightArrays
from flowrl.trees import Tree

logger = logging.getLogger("flowrl")


def fastest_inference(functions: PolicyFunctions) -> Inference:
    """NumPy for a small policy without memory, and XLA for any other, or where NumPy fails."""
    xla = XlaInference(functions.model.with_fast_convolutions(functions.act), backend.cpu_device())
    return xla if functions.model.recurrent else WithFallback(NumpyInference(functions.act), xla)


class WithFallback:
    """An `Inference` that leaves to `fallback` each form of call, such as greedy with a mask, that `first` fails at.

    Any error counts: JAX does not promise to keep the form of its traces, and an error in the policy itself is
    raised again by the fallback.
    """

    def __init__(self, first: Inference, fallback: Inference) -> None:
        self._first, self._fallback = first, fallback
        self._failed: set[tuple[bool, bool]] = set()

    def load(self, weights: WeightArrays) -> LoadedAct:
        first = self._first.load(weights)
        fallback: LoadedAct | None = None

        def act(obs: Tree, state: RecurrentState | None, mask: Tree, noise: Noise | None) -> tuple[Fields, Tree]:
            nonlocal fallback
            if (form := (mask is None, noise is None)) not in self._failed:
                try:
                    return first(obs, state, mask, noise)
                except Exception as error:
                    logger.debug("%s cannot run the policy: %r", type(self._first).__name__, error)
                    self._failed.add(form)
            fallback = fallback or self._fallback.load(weights)
            return fallback(obs, state, mask, noise)

        return act
