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
    """Puts each image through a CNN, flattens the other leaves, and joins them all. Memory adds its output.

    For vectors and no memory it has no parameters.

    Args:
        observation_space: As a network gets it.
        rngs: For the weights.
        cnn: `"auto"` is the Nature CNN for images that are large enough, and else the IMPALA CNN.
        memory: The recurrent cell, if any.
        memory_size: Its units.
        layer_norm: Whether a CNN normalizes each of its layers, or for the IMPALA CNN, each stage and the last layer.

    Attributes:
        size: The length of the vector.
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
        """One row's state, or None without memory."""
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
