"""A ring of transitions that gives new goals to the rows that are read from it."""

from __future__ import annotations

import numpy as np

from flowrl.batch import Batch
from flowrl.envs.infos.fields import HAS_INFO
from flowrl.replay.hindsight.episodes import NO_EPISODE, EpisodeIndex
from flowrl.replay.hindsight.goal_env import ACHIEVED, DESIRED, GoalEnv, StepInfo
from flowrl.replay.hindsight.settings import Hindsight
from flowrl.replay.rows import Rows
from flowrl.replay.table import Fields, Ids
from flowrl.replay.transitions import TransitionRing
from flowrl.trees import Array, Tree, map_leaves


class HindsightRing(TransitionRing):
    """Also knows each row's episode, and the slot one step on, which an n-step successor skips.

    Args:
        slots: How many it has.
        hindsight: How goals are chosen and paid.
        rng: For those choices.
        first_label: Saved episodes are numbered from here, apart from those of other shards.
    """

    def __init__(self, slots: int, hindsight: Hindsight, rng: np.random.Generator, first_label: int) -> None:
        super().__init__(slots)
        self._hindsight, self._rng, self._first_label = hindsight, rng, first_label
        self._next = np.zeros(slots, np.int64)
        self._episodes = EpisodeIndex(slots)
        self._env = GoalEnv(hindsight.env)

    def add(self, batch: Batch) -> tuple[Ids, Ids]:
        self._check_batch(batch)
        earlier = self._repeated(batch)
        repeated = len(earlier) if self._holds_same(earlier, {"obs": batch.obs}) else 0
        taken, owners = super().add(batch)
        slots = taken.reshape(-1, batch.columns)
        self._next[slots[:-1]] = slots[1:]
        self._episodes.add(batch, self.ids(slots), repeated, self._oldest())
        return taken, owners

    def read(self, slots: Ids) -> Fields:
        picked, goals = self._new_goals(slots)
        if not len(picked):
            return super().read(slots)
        reward, steps, ended, last = self._play_again(slots[picked], goals)
        successors = self._successor[slots]
        successors[picked] = last
        fields = self._read_pairs(slots, successors)

        def changed(leaf: Array, values: Array) -> Array:
            leaf = leaf.copy()
            leaf[:, picked] = values
            return leaf

        fields["obs"][DESIRED] = map_leaves(changed, fields["obs"][DESIRED], goals)
        fields["reward"] = changed(fields["reward"].astype(np.promote_types(fields["reward"].dtype, "f4")), reward)
        terminated = changed(fields["terminated"], ended & (steps == 1))
        # Where only the old goal ended the episode, it is cut off for the new one.
        fields["truncated"], fields["terminated"] = fields["truncated"] | fields["terminated"] & ~terminated, terminated
        if "discount" in fields:
            fields["discount"] = changed(fields["discount"], np.where(ended, 0, self._hindsight.gamma**steps))
        if "one_step" in fields:
            sums = self._summed_infos(slots[picked], steps)
            fields |= map_leaves(changed, {name: fields[name] for name in sums}, sums)
        return fields

    def dump(self) -> Rows:
        def labels(slots: Ids) -> Ids:
            own = self._episodes.labels(slots)
            return np.where(own == NO_EPISODE, own, own + self._first_label)

        following = self.by_age(lambda slots: (self._next[slots] - slots) % self.slots)
        return {**super().dump(), "episode": self.by_age(labels), "next": following}

    def load(self, piece: Rows) -> Ids:
        slots = super().load(piece)
        if "episode" in piece:  # Rows that were saved without hindsight keep their goals.
            self._next[slots] = (slots + piece["next"]) % self.slots
            self._episodes.load(slots[piece["valid"]], piece["episode"][piece["valid"]])
        return slots

    def nbytes(self) -> int:
        return super().nbytes() + self._next.nbytes + self._episodes.nbytes()

    def close(self) -> None:
        self._env.close()

    def _oldest(self) -> int:
        return self.next_id - self.slots

    def _new_goals(self, slots: Ids) -> tuple[Ids, Tree]:
        """Which of these rows get a new goal, by their place among them, and those goals."""
        hindsight = self._hindsight
        picked = np.flatnonzero(self._rng.random(len(slots)) < hindsight.share)
        steps = self._episodes.choose(self.ids(slots[picked]), hindsight.strategy, self._rng, self._oldest())
        usable, steps = steps != NO_EPISODE, steps % self.slots
        if hindsight.strategy == "final":
            usable &= self._rows.read_part(steps, "terminated") | self._rows.read_part(steps, "truncated")
        return picked[usable], self._frames.read_part(self._next[steps[usable]], "obs", ACHIEVED)

    def _play_again(self, slots: Ids, goals: Tree) -> tuple[Array, Ids, Array, Ids]:
        """Walks from rows towards their successors, as if the env had had these goals.

        Returns:
            For each row: its return, the steps that it sums, whether the last of those terminated, and the slot
            that it led to.
        """
        reward, steps, ended = np.zeros(len(slots)), np.zeros(len(slots), np.int64), np.zeros(len(slots), bool)
        at, successors, walking = slots.copy(), self._successor[slots], np.arange(len(slots))
        while len(walking):
            rows = at[walking]
            at[walking] = self._next[rows]
            paid, ended[walking] = self._judge(rows, map_leaves(lambda leaf: leaf[walking], goals))  # noqa: B023
            reward[walking] += self._hindsight.gamma ** steps[walking] * paid
            steps[walking] += 1
            walking = np.flatnonzero(~ended & (at != successors))
        return reward, steps, ended, at

    def _summed_infos(self, slots: Ids, steps: Ids) -> Fields:
        """The info fields of rows, summed over this many steps, since a new goal may end a return early."""
        sums: Fields = self._rows.read_part(slots, "one_step")
        for ahead in range(1, steps.max()):
            slots, counted = self._next[slots], steps > ahead
            step = self._rows.read_part(slots[counted], "one_step")
            for key, given in step[HAS_INFO].items():
                sums[key][counted] += self._hindsight.gamma**ahead * step[key]
                sums[HAS_INFO][key][counted] |= given
        return sums

    def _judge(self, slots: Ids, goals: Tree) -> tuple[Array, Array]:
        """The rewards and terminations of single steps, for these goals."""
        achieved, infos = self._frames.read_part(self._next[slots], "obs", ACHIEVED), self._infos(slots)
        paid, ended = self._env.rewards(achieved, goals, infos), self._env.terminations(achieved, goals, infos)
        return (
            paid.clip(-1, 1) if self._hindsight.clip_rewards else paid,
            self._rows.read_part(slots, "terminated") if ended is None else ended,
        )

    def _infos(self, slots: Ids) -> list[StepInfo]:
        """What the rows keep of their own step's info, by the env's `info_fields`."""
        if HAS_INFO not in self._rows:
            return [StepInfo((), {})] * len(slots)
        under = ("one_step",) if "one_step" in self._rows else ()
        given = self._rows.read_part(slots, *under, HAS_INFO)
        values = {key: self._rows.read_part(slots, *under, key) for key in given}
        return [
            StepInfo(given, {key: values[key][row] for key in given if given[key][row]}) for row in range(len(slots))
        ]

    def _check_batch(self, batch: Batch) -> None:
        if not isinstance(batch.obs, dict) or not {ACHIEVED, DESIRED} <= batch.obs.keys():
            raise ValueError(f"hindsight needs {ACHIEVED} and {DESIRED} in the batch's obs, and this one lacks them")
        if "discount" in batch:
            counted = batch.valid & (batch.discount != 0)
            expected = self._hindsight.gamma ** (batch.steps if "steps" in batch else 1)
            if (counted & (np.abs(batch.discount - expected) > 1e-6)).any():
                raise ValueError(
                    f"Hindsight has gamma={self._hindsight.gamma}, but this batch's discounts are of another; "
                    "give it the gamma of NStepReturns"
                )
