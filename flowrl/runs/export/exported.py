"""Runs an exported policy. It needs JAX and NumPy, but not Ray, the env or the network's source."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import jax
import numpy as np
from numpy.typing import ArrayLike

from flowrl.envs.layout import take_rows
from flowrl.envs.masks import Choices, flatten_mask
from flowrl.envs.previous import Previous
from flowrl.envs.spaces import bounds, check_form, leaf_spaces, map_space
from flowrl.errors import ConfigError, suggest
from flowrl.policies.encoding.actions import ActionDecoder, warn_of_bounds
from flowrl.runs.export.policy_file import Json, PolicyFile
from flowrl.runs.export.stored_program import StoredProgram
from flowrl.runs.paths import local_path
from flowrl.runs.saving.checkpoint import Checkpoint
from flowrl.runs.saving.checkpoints import find_checkpoint
from flowrl.trees import Array, Tree
from flowrl.visibility import internal

if TYPE_CHECKING:
    from flowrl.policies.network import Network


class ExportedPolicy:
    """A trained policy that takes an env's own observations and returns the env's actions. `load_policy` makes one.

    The policy runs on the CPU. It applies the observation encoding, normalization, action masks and action scaling of
    its training, but not the env's wrappers.

    Attributes:
        name: The policy's name in its plan.
        updates: The number of updates that had trained the policy when it was exported.
        observation_space: The observation space of one env.
        action_space: The action space of one env.
        observe_previous: Whether the policy was trained with `observe_previous`, so that `act` needs `reward=`.
        needs_mask: Whether the policy was trained with masks from the env's infos, so that `act` needs `mask=`.
    """

    @internal
    def __init__(self, file: PolicyFile, *, network: Network | None = None, seed: int | None = None) -> None:
        self.name: str = file.name
        self.updates: int = file.updates
        self.observation_space, self.action_space = file.observation_space, file.action_space
        self.observe_previous: bool = file.observe_previous
        self.needs_mask: bool = file.needs_mask
        self._act = StoredProgram(file, network)
        self._initial_state = list(file.initial_state)
        self._previous = Previous(self.observation_space, self.action_space) if self.observe_previous else None
        if self._previous is not None:  # It also remembers the last action, and whether there was one.
            self._initial_state += [np.zeros(self._previous.size, np.float32), np.zeros((), bool)]
        self._choices = Choices(self.observation_space, self.action_space)
        self._takes_mask = file.takes_mask
        self._decoder = ActionDecoder(self.action_space)
        warn_of_bounds(self.name, self.action_space)
        self._rng = np.random.default_rng(seed)
        self._state: list[Array] | None = None

    @property
    @internal
    def program(self) -> jax.export.Exported:
        """The compiled program that `act` runs."""
        return self._act.exported

    def act(self, obs: Tree, *, sample: bool = False, mask: Tree = None, reward: ArrayLike | None = None) -> Tree:
        """Chooses the action for one observation, or the actions for a batch of observations.

        A policy with memory keeps a state for each row of the batch until `reset()` is called. A policy that observes
        its previous action remembers that action in the same way.

        Args:
            obs: One observation as the env gave it, or a batch of N with the shape [N, ...] in each leaf.
            sample: Whether to explore as in training. By default the action is the greedy one.
            mask: The allowed actions, as in `info["action_mask"]`: one mask, or one for each row. A mask inside the
                observation applies by itself.
            reward: The env's reward for the last action: one number, or [N]. Only a policy that was trained with
                `observe_previous` reads it.

        Returns:
            One action as the env takes it, or for a batch, actions with the shape [N, ...] in each leaf.

        Raises:
            ValueError: An observation does not fit the space or is not finite; a needed `mask` or `reward` is missing
                or has the wrong size; a mask allows no action; or a policy with memory got another N without a
                `reset()`.
        """
        batch, rows, single = self._as_batch(obs)
        masks = self._masks(batch, mask, rows, single)
        memory = self._memory(rows)
        if self._previous is not None:
            *memory, action, begun = memory
            batch = self._previous.add(batch, action, _rewards(reward, begun))
        keys = self._rng.integers(2**32, size=(rows, 2), dtype=np.uint32)
        greedy, explored, state = self._act(jax.tree.leaves(batch), memory, masks, keys)
        actions = self._decoder.decode(np.asarray(explored if sample else greedy))
        self._state = [np.array(leaf) for leaf in state]
        if self._previous is not None:
            self._state += [self._previous.encode(actions), np.ones(rows, bool)]
        return take_rows(actions, 0) if single else actions

    def reset(self, rows: Any = None) -> None:
        """Clears the policy's memory. Call this whenever an episode begins.

        Args:
            rows: The rows of the batch whose episodes begin, as indices or as a boolean mask. By default, all rows.
        """
        if rows is None or self._state is None:
            self._state = None
            return
        for current, initial in zip(self._state, self._initial_state, strict=True):
            current[rows] = initial

    def _as_batch(self, obs: Tree) -> tuple[Tree, int, bool]:
        """Observations with a batch axis and the space's dtypes, their number, and whether they had no such axis."""
        space, problem = self.observation_space, "obs must be one observation, or a batch of them"
        try:
            arrays = map_space(lambda leaf, given: np.asarray(given, leaf.dtype), space, obs)
        except (LookupError, TypeError, ValueError):
            check_form(space, obs, problem)
            raise
        first_space, first = leaf_spaces(space)[0][1], jax.tree.leaves(arrays)[0]
        single = first.ndim <= len(first_space.shape) or not len(first)
        check_form(space, arrays, problem, () if single else (len(first),))
        for (path, part), leaf in zip(leaf_spaces(space, "obs"), jax.tree.leaves(arrays), strict=True):
            if not np.isfinite(leaf).all():
                raise ValueError(f"{path} holds a NaN or an infinity")
            if leaf.dtype == np.float64 and (np.abs(leaf) > np.finfo(np.float32).max).any():
                raise ValueError(f"{path} holds a float64 value that is too large for the float32 that networks take")
            if isinstance(part, gym.spaces.Discrete | gym.spaces.MultiDiscrete):  # It would be encoded as all zeros.
                low, high = bounds(part)
                if np.any((leaf < low) | (leaf > high)):
                    raise ValueError(f"{path} is {leaf}, which is outside {part}")
        return (take_rows(arrays, None), 1, True) if single else (arrays, len(first), False)

    def _memory(self, rows: int) -> list[Array]:
        if self._state is None:
            return [np.repeat(leaf[None], rows, axis=0) for leaf in self._initial_state]
        if self._state and len(self._state[0]) != rows:
            raise ValueError(f"the policy remembers {len(self._state[0])} rows, but got {rows}; call reset() first")
        return self._state

    def _masks(self, obs: Tree, mask: Tree, rows: int, single: bool) -> list[Array]:
        if not self._takes_mask:
            if mask is not None:
                raise ValueError("this policy takes no action mask")
            return []
        size = self._decoder.mask_size
        if mask is None and self.needs_mask:
            raise ValueError(
                "this policy was trained with action masks, and without one it may choose an illegal action; "
                f"pass mask=info['action_mask'], or {size} ones to allow every action"
            )
        given = np.ones(size, bool) if mask is None else flatten_mask(mask)
        if len(given) == size:
            given = np.broadcast_to(given, (rows, size))
        elif len(given) == rows * size:
            given = flatten_mask(mask, (rows,))
        else:
            raise ValueError(f"mask must have {size} entries for each observation, not {len(given)} in all")
        # A vector env's batch can hold final observations, whose own masks may allow nothing.
        allowed = self._choices.allowed(obs, given, rows) if single else given
        if allowed is not None and self._choices.stuck(allowed).any():
            raise ValueError("the mask must allow at least one action")
        return [given]

    def __repr__(self) -> str:
        return f"ExportedPolicy({self.name!r}, {self.observation_space} -> {self.action_space}, updates={self.updates})"


def _rewards(reward: ArrayLike | None, begun: Array) -> Array:
    """The `previous_reward` of each row, which is 0 where an episode begins."""
    if reward is None and begun.any():
        raise ValueError("this policy observes the previous reward; pass reward=, or call reset() for a new episode")
    given = np.asarray(0 if reward is None else reward, np.float32)
    if given.shape not in ((), begun.shape) or not np.isfinite(given).all():
        raise ValueError(f"reward must be one finite number, or one for each of the {len(begun)} rows, not {reward!r}")
    return np.where(begun, given, np.float32(0))[:, None]


def load_policy(
    path: str | os.PathLike[str], *, policy: str | None = None, seed: int | None = None, network: Network | None = None
) -> ExportedPolicy:
    """Loads a trained policy, which then runs without Ray, the env or the network's source.

    A `.flowrl` file is a zip of `policy.json` (the spaces, the network's name and options, and each array's path, dtype
    and shape), `act.jaxexport` (a compiled `jax.export` program) and `arrays/N` (raw bytes in C order, with the
    machine's byte order). Loading imports nothing that the file names, and unpickles nothing. XLA still runs the
    program, and is no sandbox, so load only files that you trust.

    JAX promises to read a compiled program for only about six months of its releases. Once JAX refuses the program, a
    built-in network is compiled anew from the stored weights, with a warning, and your own network needs `network=`. If
    the policy has your own `Exploration`, export its weights anew by training with `--init-from RUN_DIR --stop-updates
    0`.

    Args:
        path: A `.flowrl` file from `flowrl export`, a checkpoint's folder, or a run's folder, whose newest checkpoint
            is used.
        policy: The name of the policy, if the folder holds several.
        seed: The seed for `act(..., sample=True)`.
        network: Your own network. If given, the policy is compiled from this network and the stored weights, and the
            stored program is not used.

    Returns:
        The policy. Call its `act` method with the env's observations.

    Raises:
        ConfigError: The file is missing, damaged or of a newer format; the folder has no such policy, or has several
            and `policy` is not given; or the policy can be neither run nor compiled anew.
    """
    file = local_path("load_policy", path)
    if file.is_dir():
        checkpoint = find_checkpoint(file)
        file = checkpoint.path / policy_entry(checkpoint, policy)["file"]
    elif policy is not None:
        raise ConfigError(f"policy={policy!r} chooses among a folder's policies, but {file} is one file")
    return ExportedPolicy(PolicyFile.read(file), network=network, seed=seed)


def policy_entry(checkpoint: Checkpoint, name: str | None) -> Json:
    """A checkpoint's file name and env for the named policy, or for its only one."""
    policies: dict[str, Json] = checkpoint.summary["policies"]
    if any(part.group == "policies" for part in checkpoint.left_out):
        advice = "; a run with --init-from RUN_DIR --stop-updates 0 exports its weights anew"
        if lost := [part.name for part in checkpoint.left_out if part.weights]:
            advice = f", and without the weights of {', '.join(lost)}; use an earlier checkpoint, if there is one"
        raise ConfigError(f"{checkpoint.path} was saved without its exported policies{advice}")
    if not policies:
        raise ConfigError(f"{checkpoint.path} holds no policy that rollout workers acted with")
    if name is None and len(policies) > 1:
        raise ConfigError(f"{checkpoint.path} holds several policies; choose one of {', '.join(policies)}")
    if name is not None and name not in policies:
        raise ConfigError(f"{checkpoint.path} has no policy {name!r}; {suggest(name, policies)}")
    name = name or next(iter(policies))
    return {"name": name, **policies[name]}
