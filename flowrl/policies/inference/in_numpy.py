"""Runs a small policy without compiled code."""

from __future__ import annotations

import functools

from flowrl.policies.functions import Fields, Noise, RecurrentState
from flowrl.policies.inference.interface import Act, LoadedAct
from flowrl.policies.inference.numpy_program import NumpyProgram
from flowrl.policies.weights import WeightArrays
from flowrl.trees import Tree


class NumpyInference:
    """An `Inference` for policies that `NumpyProgram` can run. Acting with any other raises."""

    def __init__(self, act: Act) -> None:
        self._act = act
        self._programs: dict[object, NumpyProgram] = {}

    def load(self, weights: WeightArrays) -> LoadedAct:
        bound: dict[object, LoadedAct] = {}

        def act(obs: Tree, state: RecurrentState | None, mask: Tree, noise: Noise | None) -> tuple[Fields, Tree]:
            form = state and state.ready is None, mask is None, noise is None
            if form not in bound:
                bound[form] = self._bind(form, weights, obs, state, mask, noise)
            return bound[form](obs, state, mask, noise)

        return act

    def _bind(self, form: object, weights: WeightArrays, *inputs: Tree) -> LoadedAct:
        key = form, frozenset(weights.params), frozenset(weights.scales)  # Saved weights may lack some constants.
        if key not in self._programs:
            self._programs[key] = NumpyProgram(self._act, weights, *inputs)
        program = self._programs[key]
        return functools.partial(program.run, program.bind(weights))
