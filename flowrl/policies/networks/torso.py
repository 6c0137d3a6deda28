"""Turns any observation, and what came before it, into one vector."""

from __future__ import annotations

import math
from typing import Any, Literal, TypedDict

import jax
import jax.numpy as jnp
from flax import nnx

from flowrl.envs.spaces import Space, leaf_spaces
from flowrl.errors import ConfigError, check_count, suggest
from flowrl.limits import MAX_UNITS
from flowrl.policies.encoding.observations import MIN_IMAGE_SIDE
from flowrl.policies.networks.layers import MLP, ImpalaCNN, Memory, NatureCNN
from flowrl.trees import Tree

CNNS: dict[str, type[NatureCNN | ImpalaCNN]] = {"nature": NatureCNN, "impala": ImpalaCNN}


class TorsoOptions(TypedDict, total=False):
    """The keyword arguments that a network passes on to its `Torso`."""

    cnn: Literal["auto", "nature", "impala"]
    memory: Literal["none", "lstm", "gru"]
    memory_size: int


class Torso(nnx.Module):
    """Turns any observation into one vector, and can remember earlier observations.

    It puts each image through a CNN of its own, flattens the other parts, and joins the results. With memory, it
    appends the recurrent cell's output, so later layers get both that and the current observation's features. For
    vector observations without memory, it has no parameters.

    `torso(inputs.obs, inputs.state)` returns the vectors, [N, size], and the next state, which is None without memory.

    Args:
        observation_space: The space of the encoded observations, as the network got it.
        rngs: The random numbers for the initial weights.
        cnn: `"nature"` has three convolutions and 512 units (Mnih et al., 2015). `"impala"` has fifteen convolutions in
            residual blocks, and 256 units (Espeholt et al., 2018). `"auto"` takes the first for images whose sides are
            at least 36, and the second for smaller ones.
        memory: The kind of recurrent cell, if any.
        memory_size: The number of the cell's units.
        layer_norm: Whether a CNN normalizes each of its layers, or for the IMPALA CNN, each stage and the last layer.

    Attributes:
        size: The length of the vector.

    Raises:
        ConfigError: An option is unknown or out of range, or `cnn` is set for no image, or for one that is too small.
    """

    def __init__(
        self,
        observation_space: Space,
        rngs: nnx.Rngs,
        *,
        cnn: Literal["auto", "nature", "impala"] = "auto",
        memory: Literal["none", "lstm", "gru"] = "none",
        memory_size: int = 64,
        layer_norm: bool = False,
    ) -> None:
        if cnn != "auto" and cnn not in CNNS:
            raise ConfigError(f"cnn cannot be {cnn!r}; {suggest(cnn, ['auto', *CNNS])}")
        self.cnns: Any = nnx.Dict()
        self.size = 0
        for index, (_, leaf) in enumerate(leaf_spaces(observation_space)):
            if len(leaf.shape) == 3 and (side := min(leaf.shape[:2])) >= MIN_IMAGE_SIDE:
                kind = CNNS.get(cnn, NatureCNN if side >= NatureCNN.MIN_SIDE else ImpalaCNN)
                self.cnns[str(index)] = kind(leaf.shape, rngs, layer_norm=layer_norm)
                self.size += kind.size
            else:
                self.size += math.prod(leaf.shape)
        if cnn != "auto" and not len(self.cnns):
            raise ConfigError("cnn would have no effect, because the observations hold no image")
        self.embedding = self.memory = None
        if memory != "none":
            check_count("the network", "memory_size", memory_size, maximum=MAX_UNITS)
            self.embedding = nnx.data(MLP((self.size, memory_size), rngs))
            self.memory = nnx.data(Memory(memory, memory_size, memory_size, rngs))
            self.size += memory_size

    def initial_state(self) -> Tree:
        """Returns one row's recurrent state at the start of an episode, or None without memory."""
        return None if self.memory is None else self.memory.initial_state()

    def __call__(self, obs: Tree, state: Tree = None) -> tuple[jax.Array, Tree]:
        """The vectors, [N, size], and the next state."""
        parts = [
            self.cnns[str(index)](leaf) if str(index) in self.cnns else leaf.reshape(len(leaf), -1)
            for index, leaf in enumerate(jax.tree.leaves(obs))
        ]
        features = jnp.concatenate(parts, axis=-1)
        if self.embedding is None or self.memory is None:
            return features, None
        recalled, state = self.memory(jnp.tanh(self.embedding(features)), state)
        return jnp.concatenate([features, recalled], axis=-1), state
