"""What it takes to run a policy's `act` somewhere."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeAlias

from flowrl.policies.functions import Fields, Noise, RecurrentState
from flowrl.policies.weights import WeightArrays
from flowrl.trees import Tree

Act: TypeAlias = Callable[[WeightArrays, Tree, RecurrentState | None, Tree, Noise | None], tuple[Fields, Tree]]
"""`PolicyFunctions.act`."""

LoadedAct: TypeAlias = Callable[[Tree, RecurrentState | None, Tree, Noise | None], tuple[Fields, Tree]]
"""`act` with its weights: `(obs, state, mask, noise) -> (fields, next state)`.

It takes NumPy arrays, and the fields are NumPy arrays. The state may stay on a device, for the next call.
"""


class Inference(Protocol):
    """Runs one `Act`, on inputs whose shapes stay the same."""

    def load(self, weights: WeightArrays) -> LoadedAct:
        """Readies weights for acting. Many can be loaded at once, and they share what was compiled."""
