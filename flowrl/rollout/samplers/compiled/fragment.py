"""A whole fragment as one pure function: a loop of the policy's `act` and the envs' `step`."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from flowrl.envs.compiled.casts import Lost
from flowrl.envs.compiled.parameters import LIMIT, Parameters
from flowrl.envs.compiled.traced import TracedEnv, as_key
from flowrl.envs.compiled.tracing_errors import explained
from flowrl.envs.factory import EnvFactory
from flowrl.envs.previous import Previous
from flowrl.errors import ConfigError
from flowrl.policies.functions import Fields, Noise, PolicyFunctions, RecurrentState
from flowrl.policies.weights import WeightArrays
from flowrl.rollout.samplers.compiled.actions import as_previous, decode
from flowrl.rollout.samplers.compiled.faults import is_sound
from flowrl.rollout.samplers.compiled.resets import Resets, Spares
from flowrl.trees import Tree


class Carry(NamedTuple):
    """All that N envs and their policy keep from one row to the next. Each array is [N, ...].

    Attributes:
        obs: As the policy sees it.
        steps: Of the episode so far.
        ended: `obs` is an episode's last, so the next row is filler, which only resets the env.
        memory: The policy's state, if it has any.
    """

    state: Tree
    obs: Tree
    steps: jax.Array
    is_first: jax.Array
    ended: jax.Array
    memory: Tree


class Fragment(NamedTuple):
    """What one call makes.

    Attributes:
        fields: Those of a batch.
        infos: [T, N, ...] for each of the keys that episodes keep.
        lost: [T, N] for each cast that could change a value.
        sound: If false, `first_fault` has to look at the fields.
    """

    fields: Fields
    infos: dict[str, Tree]
    lost: Lost
    sound: jax.Array


@dataclasses.dataclass(frozen=True)
class Rollout:
    """`count` copies of an env, and the policy that acts in them.

    Attributes:
        resets_ahead: As `Resets.ahead`.
    """

    env: TracedEnv
    factory: EnvFactory
    functions: PolicyFunctions
    count: int
    info_keys: tuple[str, ...]
    resets_ahead: bool

    def fragment(
        self,
        weights: WeightArrays,
        parameters: Parameters,
        carry: Carry,
        key: jax.Array,
        levels: jax.Array,
        length: int,
        greedy: bool,
    ) -> tuple[Carry, Fragment]:
        """Makes `length` rows. `key` is two uint32, from which every random number of the call is drawn."""
        # Drawn ahead, since a generator inside the loop would cost more than a small env and network together.
        bits = jax.random.bits(as_key(key), (length, 2 * self.count + 1, 2), jnp.uint32)
        resets = Resets(functools.partial(self._reset, parameters), bits[:, : self.count], self.resets_ahead)
        draw = jax.vmap(functools.partial(self.functions.draw, rows=self.count))
        draws = None if greedy else draw(as_key(bits[:, -1]))
        carry = carry._replace(state=self.env.as_state(carry.state))
        no_reset = jax.tree.map(jnp.zeros_like, jax.eval_shape(resets.reset, bits[0, : self.count])[2])

        def row(so_far: tuple[Carry, Spares, Tree], inputs: Tree) -> tuple[tuple[Carry, Spares, Tree], Tree]:
            (before, spares, obs), (t, step_bits, drawn) = so_far, inputs
            noise = None if greedy else Noise(drawn, levels)
            after, fields, info, lost = self._row(weights, parameters, before, step_bits, noise)
            spares, (state, seen, in_reset) = resets.apply(spares, before.ended, (after.state, after.obs, no_reset))
            after = after._replace(state=state, obs=seen)
            obs = jax.tree.map(lambda rows, new: jax.lax.dynamic_update_index_in_dim(rows, new, t, 0), obs, after.obs)
            return (after, spares, obs), (fields, info, lost | in_reset)

        # The observations have one row more than the loop, and joining it on afterwards would copy them all.
        obs = jax.tree.map(lambda first: jnp.broadcast_to(first, (length + 1, *first.shape)), carry.obs)
        inputs = jnp.arange(1, length + 1, dtype=jnp.uint32), bits[:, self.count : -1], draws
        (last, _, obs), (fields, infos, lost) = jax.lax.scan(row, (carry, resets.begin(), obs), inputs)
        fields["obs"], valid = obs, fields["valid"]
        fields["is_first"] = jnp.concatenate([carry.is_first[None], ~valid])
        if both := self.factory.info_fields.shapes.keys() & fields.keys():
            raise ConfigError(f"info_fields: the policy's exploration adds a field {min(both)!r} too; rename one")
        fields |= self.factory.info_fields.fields(infos, valid)
        kept = {key: infos[key] for key in self.info_keys if key in infos}
        return last, Fragment(fields, kept, lost, is_sound(fields, lost, self.factory.spaces))

    def first(self, parameters: Parameters, key: jax.Array) -> tuple[Carry, Lost]:
        """A new episode in every env. `act` then gives the policy its initial state."""
        state, obs, lost = self._reset(parameters, jax.random.bits(as_key(key), (self.count, 2), jnp.uint32))
        shapes = jax.eval_shape(
            lambda params: self.functions.initial_state(params, self.count), self.functions.model.shapes
        )
        memory, nobody = jax.tree.map(jnp.zeros_like, shapes), jnp.zeros(self.count, bool)
        return Carry(state, obs, jnp.zeros(self.count, jnp.int32), ~nobody, nobody, memory), lost

    def _row(
        self,
        weights: WeightArrays,
        parameters: Parameters,
        before: Carry,
        step_bits: jax.Array,
        noise: Noise | None,
    ) -> tuple[Carry, Fields, dict[str, Tree], Lost]:
        """Acts and steps. An env whose episode has ended steps too, and `Resets` then replaces what that gave."""
        memory = None if before.memory is None else RecurrentState(before.memory, before.is_first)
        fields, memory = self.functions.act(weights, before.obs, memory, None, noise)
        space, valid = self.factory.own_spaces.action_space, ~before.ended
        action = decode(space, fields["action"])
        with explained(f"{self.factory.label}: step(), under jax.vmap,"):
            step = jax.vmap(self.env.step, (None, 0, 0, 0))(parameters, as_key(step_bits), before.state, action)
        obs = step.obs
        if self.factory.observe_previous:
            obs = self._with_previous(obs, as_previous(space, action), step.reward)
        steps = jnp.where(valid, before.steps + 1, 0)
        terminated, truncated = valid & step.terminated, steps >= parameters[LIMIT]
        outcome = {"reward": jnp.where(valid, step.reward, 0), "terminated": terminated, "truncated": truncated}
        after = Carry(step.state, obs, steps, before.ended, terminated | truncated, memory)
        lost = {cast: jnp.where(valid, values, 0) for cast, values in step.lost.items()}
        return after, {**fields, **outcome, "valid": valid}, step.info, lost

    def _reset(self, parameters: Parameters, bits: jax.Array) -> tuple[Tree, Tree, Lost]:
        with explained(f"{self.factory.label}: reset(), under jax.vmap,"):
            state, obs, lost = jax.vmap(self.env.reset, (None, 0))(parameters, as_key(bits))
        if self.factory.observe_previous:
            nothing = jnp.zeros((self.count, self._previous.size), jnp.float32)
            obs = self._with_previous(obs, nothing, nothing[:, 0])
        return state, obs, lost

    def _with_previous(self, obs: Tree, action: Tree, reward: Tree) -> Tree:
        return self._previous.add(obs, action, reward[:, None])

    @functools.cached_property
    def _previous(self) -> Previous:
        return Previous(*self.factory.own_spaces)
