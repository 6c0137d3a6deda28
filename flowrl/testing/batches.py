"""Made-up experience in which every row can be told from every other, and the rules that a batch must keep."""

from __future__ import annotations

import dataclasses

import numpy as np

from flowrl.batch import DEFAULT_POLICY, Batch, Origin
from flowrl.errors import check_count
from flowrl.rollout.episodes import Episode
from flowrl.trees import named_leaves


def fake_batches(
    count: int,
    *,
    length: int = 4,
    columns: int = 2,
    episode_length: int = 5,
    worker: int = 0,
    policy: str = DEFAULT_POLICY,
) -> list[Batch]:
    """Makes consecutive fragments of one imaginary worker, in the layout of real fragments, including filler.

    An observation is `[worker, env, episode, step]`, and the actions are 0 and 1, so the batches fit a network for
    CartPole. The rewards of an episode are 1, 2, 3 and so on. Episodes end by termination and by truncation in turn.
    For other observations, replace them, as in `batch.replace(obs={"position": batch.obs[..., 3:]})`.

    >>> first, second = fake_batches(2, length=3, columns=1, episode_length=4)
    >>> first.reward[:, 0].tolist(), second.reward[:, 0].tolist(), second.valid[:, 0].tolist()
    ([1.0, 2.0, 3.0], [4.0, 0.0, 1.0], [True, False, True])

    Args:
        count: The number of fragments.
        length: T, the number of rows in each column.
        columns: B, the number of envs.
        episode_length: The number of steps in each episode of env 0. Env `i` has `episode_length + i` steps.
        worker: The worker's index, in the observations and the origins.
        policy: The name of the batches' policy.

    Returns:
        The fragments in order, each with `obs` [T + 1, B, 4], and with `action`, `log_prob` and `reward` [T, B].

    Raises:
        ConfigError: `count` is negative, or another size is below 1.
    """
    for name, value in (("length", length), ("columns", columns), ("episode_length", episode_length)):
        check_count("fake_batches", name, value)
    envs = CountingEnvs(columns=columns, episode_length=episode_length, worker=worker, policy=policy)
    return [envs.sample(length) for _ in range(check_count("fake_batches", "count", count, minimum=0))]


@dataclasses.dataclass(kw_only=True)
class CountingEnvs:
    """One worker's envs, as `fake_batches` describes them."""

    columns: int
    episode_length: int
    worker: int
    policy: str
    restart: int = 0
    rows_made: int = 0

    def sample(self, length: int, weights_version: int = 0) -> Batch:
        envs = np.arange(self.columns)
        limit = self.episode_length + envs
        episode, step = np.divmod(self.rows_made + np.arange(length + 1)[:, None], limit + 1)
        valid, ends = (step < limit)[:-1], (step == limit - 1)[:-1]
        origin = Origin(self.worker, self.restart, range(self.columns), self.rows_made, weights_version)
        self.rows_made += length
        return Batch(
            obs=np.stack(np.broadcast_arrays(self.worker, envs, episode, step), axis=-1).astype(np.float32),
            action=((step + envs) % 2)[:-1].astype(np.int32),
            log_prob=np.full(valid.shape, np.log(0.5), np.float32),
            reward=np.where(valid, step[:-1] + 1, 0).astype(np.float32),
            terminated=ends & (episode[:-1] % 2 == 0),
            truncated=ends & (episode[:-1] % 2 == 1),
            valid=valid,
            is_first=step == 0,
            policy=self.policy,
            origins=[origin],
        )

    def episode(self, env: int) -> Episode:
        """What each of an env's episodes comes to."""
        steps = self.episode_length + env
        return Episode(steps * (steps + 1) / 2, steps, self.worker, env)


def check_batch(batch: object) -> None:
    """Raises `AssertionError` for a batch that a real learner would fail on, or quietly learn nonsense from."""
    if not isinstance(batch, Batch):
        raise AssertionError(f"a learner takes a Batch, not a {type(batch).__name__}")
    for path, leaf in named_leaves(batch.fields):
        if leaf.dtype.kind not in "biuf":
            raise AssertionError(f"the field {path!r} has the dtype {leaf.dtype}; a learner takes only numbers")
        if not np.isfinite(leaf[: batch.length][batch.valid]).all():
            raise AssertionError(f"the field {path!r} has a NaN or an infinity in a valid row")
    ended = (batch.terminated | batch.truncated) & batch.valid
    if (across := ended[:-1] & batch.valid[1:]).any():
        row, column = np.argwhere(across)[0].tolist()
        raise AssertionError(
            f"row {row} of column {column} ends an episode, but the next row is valid; "
            "that row holds the final observation, so keep valid=False there"
        )
    if batch.origins and (named := sum(len(origin.envs) for origin in batch.origins)) != batch.columns:
        raise AssertionError(f"the batch has {batch.columns} columns, but its origins account for {named}")
