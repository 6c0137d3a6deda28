"""Checks, before anything starts, that a replay buffer suits the stages that fill it and fits in memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import numpy as np

from flowrl.dataflow.plan.step import Site
from flowrl.ops.fragments import FragmentSource
from flowrl.ops.off_policy.nstep import NStepReturns
from flowrl.ops.off_policy.sequences import Sequences
from flowrl.ops.results import naming
from flowrl.replay.buffer import ReplayBuffer
from flowrl.replay.memory import check_fits
from flowrl.runtime.locality import on_this_machine
from flowrl.trees import Tree
from flowrl.visibility import as_built_in

if TYPE_CHECKING:
    from flowrl.envs.spaces import Space

Kind = TypeVar("Kind")


def check_storing(site: Site, replay: ReplayBuffer) -> None:
    """Raises `WiringError` unless the buffer can take what reaches the stage at `site`."""
    rollouts, sequences = _nearest(site, FragmentSource), _nearest(site, Sequences)
    length = replay.sequence_length
    if sequences is not None and length is None:
        setting = "sequence_length" if rollouts is None else f"sequence_length={rollouts.fragment_length}"
        raise site.error(
            f"it gets sequences, but {replay.name} holds single transitions; "
            f"give the buffer {setting}, or remove Sequences"
        )
    if replay.shard_spec.hindsight is not None:
        from flowrl.ops.checks.hindsight import check_hindsight  # It loads Gymnasium and JAX.

        with naming(site):
            check_hindsight(replay, None if rollouts is None else rollouts.actors, _nearest(site, NStepReturns))
    if rollouts is None:
        return  # Another source may yield sequences that were made elsewhere.
    replay.stored_info_fields = as_built_in(rollouts.actors).info_fields()
    rows = 1
    if length is not None:
        if sequences is None:
            raise site.error(
                f"{replay.name} holds sequences, but nothing makes them; "
                "put Sequences(burn_in=...) before this stage, or remove the buffer's sequence_length"
            )
        if rollouts.fragment_length != length:
            raise site.error(
                f"{replay.name} has sequence_length={length}, but each sequence is a column of a fragment, "
                f"and fragment_length={rollouts.fragment_length}; make the two equal"
            )
        returns = _nearest(site, NStepReturns)
        replay.sequence_rows = rows = sequences.burn_in + length + (0 if returns is None else returns.n - 1)
    if (spaces := rollouts.spaces) is not None and on_this_machine(replay.executor):
        fields = {
            "obs": _blank(spaces.observation_space, rows + 1),
            "action": _blank(spaces.action_space, rows),
            "reward": np.zeros((rows, 1), np.float32),
        }
        with naming(site):
            check_fits(fields, capacity=replay.capacity, sequence_length=length, prioritized=replay.priority_alpha > 0)


def _nearest(site: Site, kind: type[Kind]) -> Kind | None:
    return next((earlier.step for earlier in site.upstream() if isinstance(earlier.step, kind)), None)


def _blank(space: Space, rows: int) -> Tree:
    """One column of a space's values, which takes no memory."""
    from flowrl.envs.spaces import map_space  # It loads Gymnasium, which a test of one operator does without.

    return map_space(lambda leaf: np.broadcast_to(np.zeros((), leaf.dtype), (rows, 1, *(leaf.shape or ()))), space)
