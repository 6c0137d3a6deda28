"""A policy as pure functions of its weights. They can be traced, and are tied to no device.

Workers, evaluation and exported policies all act through `PolicyFunctions`. Its counterpart over a whole batch,
for losses, is `network.unroll`, and both call the user's network in one place.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from flowrl.policies import network
from flowrl.policies.exploration import Exploration
from flowrl.policies.model import Model
from flowrl.policies.timeline import where_rows
from flowrl.policies.weights import Params, WeightArrays
from flowrl.trees import Tree

Fields: TypeAlias = dict[str, Tree]
"""What acting adds to a row of a batch: `action`, the exploration's own fields, and any recurrent `state`."""


class RecurrentState(NamedTuple):
    """What N rows carry from step to step: a recurrent network's state, and that of noise which lingers.

    Attributes:
        arrays: [N, ...] in each array, as from `PolicyFunctions.initial_state`.
        is_first: [N], the rows that begin an episode, whose state is reset.
        ready: [N], if given. The other rows' state stays as it is.
    """

    arrays: Tree
    is_first: Tree
    ready: Tree = None


class Noise(NamedTuple):
    """How N rows explore in one step.

    Attributes:
        draws: From `PolicyFunctions.draw`.
        levels: [N], from `Exploration.levels`.
    """

    draws: Tree
    levels: Tree


@dataclasses.dataclass(frozen=True)
class PolicyFunctions:
    """A network and a way to explore, without weights, state or random numbers."""

    model: Model
    exploration: Exploration

    def initial_state(self, params: Params, rows: int) -> Tree:
        """The arrays that `act` carries, as an episode begins. None unless the network or the noise has a state."""
        memory, noise = self.model.initial_state(params, rows), self._first_noise_state(rows)
        return _joined(memory, noise)

    def act(
        self, weights: WeightArrays, obs: Tree, state: RecurrentState | None, mask: Tree, noise: Noise | None
    ) -> tuple[Fields, Tree]:
        """One step's fields for N rows, and their next recurrent state.

        Args:
            weights: The network's and the normalizers'.
            obs: [N, ...], as the env gives them.
            state: None if there is no `initial_state`.
            mask: [N, choices] or None, the allowed actions. A mask in the observations applies too.
            noise: None for the greedy actions.
        """
        keys = None
        if noise is not None and self.model.randomness.noise:
            keys, noise = noise.draws[0], noise._replace(draws=noise.draws[1])
        memory, lingering = self._split(state)
        outputs, fields = self.forward(weights, obs, memory, mask, keys)
        if noise is not None and lingering is not None:
            draws, lingering = self.exploration.correlate_noise(noise.draws, lingering)
            noise = noise._replace(draws=draws)
        after = _joined(outputs.state, lingering)
        if state is not None and state.ready is not None:
            after = where_rows(state.ready, after, state.arrays)
        fields |= self._choose(outputs, noise)
        if keys is not None and "log_prob" in fields:  # A ratio to that probability needs the same noise.
            fields[network.NOISE_KEY] = keys
        return fields, after

    def forward(
        self, weights: WeightArrays, obs: Tree, state: RecurrentState | None, mask: Tree, keys: Tree = None
    ) -> tuple[network.Outputs, Fields]:
        """The first half of `act`: the network's outputs, and the field `state` that a recurrent one began from.

        `keys`, [N, 2] uint32, give each row's noise. Without them the network has none.
        """
        module = self.model.module(weights.params)
        before = None if state is None else network.reset_state(module, state.arrays, state.is_first)
        observed, mask = self.model.observe(obs, weights.scales), self.model.mask(obs, mask)
        if keys is None:
            outputs = network.step(module, observed, state=before, mask=mask)
        else:
            outputs = network.step_with_keys(module, observed, before, mask, keys)
        return outputs, {} if state is None else {"state": before}

    def choose(self, outputs: network.Outputs, noise: Noise | None) -> Fields:
        """The second half of `act`, without a state: noise that lingers is that of an episode's first step."""
        if noise is not None and (first := self._first_noise_state(len(noise.levels))) is not None:
            noise = noise._replace(draws=self.exploration.correlate_noise(noise.draws, first)[0])
        return self._choose(outputs, noise)

    def _choose(self, outputs: network.Outputs, noise: Noise | None) -> Fields:
        """The `action`, and the exploration's own fields."""
        if noise is None:
            return {"action": self.exploration.greedy(outputs)}
        action, fields = self.exploration.explore(outputs, noise.draws, noise.levels)
        return {**fields, "action": action}

    def draw(self, key: jax.Array, rows: int) -> Tree:
        """One step's random numbers. They depend on no weights, so `jax.vmap` can draw many steps' ahead."""
        blank = jax.tree.map(jnp.zeros_like, self.model.shapes)
        outputs = self.model.blank_outputs(blank, rows)
        if not self.model.randomness.noise:
            return self.exploration.noise(outputs, key)
        for_network, key = jax.random.split(key)
        return jax.random.bits(for_network, (rows, 2), jnp.uint32), self.exploration.noise(outputs, key)

    def _noise_state_of_one(self) -> Tree:
        """A user's object may have an exploration's other members without its class."""
        exploration: object = self.exploration
        return exploration.first_noise_state(self.model.decoder.shape) if isinstance(exploration, Exploration) else None

    def _first_noise_state(self, rows: int) -> Tree:
        one = self._noise_state_of_one()
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (rows, *jnp.shape(leaf))), one)

    def _split(self, state: RecurrentState | None) -> tuple[RecurrentState | None, Tree]:
        """The network's share of the state, and the noise's, which begins anew in the rows `is_first`."""
        if (first := self._noise_state_of_one()) is None:
            return state, None
        assert state is not None, "act needs the initial_state() of these functions, which has the noise's too"
        memory, lingering = state.arrays.get("memory"), state.arrays["noise"]
        return None if memory is None else state._replace(arrays=memory), where_rows(state.is_first, first, lingering)


def _joined(memory: Tree, noise: Tree) -> Tree:
    if noise is None:
        return memory
    return {"noise": noise} if memory is None else {"memory": memory, "noise": noise}
