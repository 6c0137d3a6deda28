"""The resource that holds a replay buffer's shards."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict

from flowrl.batch import DEFAULT_POLICY
from flowrl.dataflow.actors.executor import ActorRef, Executor
from flowrl.dataflow.actors.group import ActorGroup, ReplacedError
from flowrl.dataflow.actors.placement import Placement
from flowrl.errors import ConfigError, check_count, check_fraction
from flowrl.limits import check_processes
from flowrl.replay.by_policy import PolicyShards
from flowrl.replay.dumps import open_dumps
from flowrl.replay.rows import Dump, deal, pieces
from flowrl.replay.shard import MAX_SHARDS, ShardSpec
from flowrl.replay.streamed import StreamedArray, map_streamed
from flowrl.runtime.executor import as_executor
from flowrl.runtime.locality import on_this_machine
from flowrl.visibility import internal, internal_attributes

if TYPE_CHECKING:
    from flowrl.replay.hindsight.settings import Hindsight


class ReplayState(TypedDict):
    """A dump for each policy on each shard, and the info fields that their rows have, if any."""

    shards: list[Dump]
    info_fields: NotRequired[list[str]]


class ShardRef(NamedTuple):
    """One life of one shard."""

    shard: int
    restart: int
    actor: ActorRef


@dataclasses.dataclass
class ReplayHandle:
    """A replay buffer as stages on actors see it: where to send rows.

    Attributes:
        homes: If each policy has a shard of its own, which one.
        keeps_episodes: Whether all the rows of an episode must reach one shard.
    """

    name: str
    shards: list[ShardRef]
    shard_capacity: int
    timeout_s: float | None
    homes: dict[str, int] | None = None
    keeps_episodes: bool = False

    def handle(self) -> ReplayHandle:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> ReplayHandle:
        return self


class Stored(NamedTuple):
    """Tells the buffer that a shard has taken rows, or with `lost`, why it has not."""

    shard: int
    restart: int
    rows: int
    lost: str | None = None
    policy: str = DEFAULT_POLICY


@internal_attributes("call_all", "publish", "sequence_rows", "stored_info_fields")
class ReplayBuffer(ActorGroup):
    """Holds past transitions or sequences, in the driver or in shards on actors.

    `StoreToReplay` fills the buffer, `Replay` samples it, and `UpdatePriorities` sends errors back. Each shard is a
    ring that overwrites its oldest entries. With many policies, each policy has a capacity and a warm-up of its own,
    and a sample holds one policy's rows.

    **Transitions.** By default a sample has T = 1. `obs[1]` is the observation to bootstrap from: the next one, or
    after `NStepReturns`, the one up to n steps later. Each observation is stored once.

    **Sequences.** Put `Sequences` after the rollouts and any `NStepReturns`, and set `sequence_length` to the rollouts'
    `fragment_length`. A plan in which these disagree is refused before it starts, and so is a saved buffer of another
    kind or sequence shape. Each column of a fragment that has a valid row becomes one sequence, so every row is valid
    in exactly one. A sequence has `burn_in` earlier rows, `sequence_length` rows to train on, and n - 1 rows to
    bootstrap from. Only the middle rows are `valid`. All three kinds are marked as `stepped`, the last kind only if the
    batch has a `state`. Filler is neither: the row after an episode's end, padding, and the zeros that stand for rows
    from before a worker's start or a dropped fragment. A sequence can span episodes. Its `state` has one row, which the
    worker had at the first stepped row.

    >>> from flowrl import NStepReturns, Sequences, StoreToReplay
    >>> from flowrl.testing import fake_batches
    >>> fragments = [batch.replace(state=batch.obs[:-1]) for batch in fake_batches(3, length=8)]
    >>> with ReplayBuffer(800, sequence_length=8) as replay:  # Room for 100 sequences.
    ...     _ = list((NStepReturns(3, 0.99) | Sequences(burn_in=4) | StoreToReplay(replay))(fragments))
    ...     sample = replay.call(0, "sample", 40).result()  # 40 rows are 5 sequences of 4 + 8 + 2 rows.
    >>> sample.valid.shape
    (14, 5)

    **Fields of your own.** A field that a stage adds comes back with its row. It may have T rows, T + 1 rows, or one
    row for each column. Samples leave out `priority`, and for transitions also `steps` and `stepped`. If a batch has a
    wider dtype of the same kind, such as `int64` after `int32`, the stored field is widened as soon as a value would
    not fit. Rows from a checkpoint that lack an `action_mask` allow every action. These batches are refused:

    - one with another kind of dtype, a wider dtype for images, another shape, or a field more or less than before;
    - one of transitions with a nested field in which only some parts have T + 1 rows;
    - one with your own field named `importance_weight`, or with a `steps` that is no n-step distance.

    **Priorities.** With `priority_alpha` above 0, a sample has `importance_weight` and `replay_id` for every row. A
    transition's priority is its absolute `td_error`. A new entry takes its priority from the field `priority`, which
    `InitialPriorities` adds, or else gets its shard's highest priority so far. Updates for entries that were
    overwritten, or lost with their shard, are skipped and counted as `stale_priority_updates`.

    **Images.** Images in `obs` are split into planes along their stack axis, and a shard keeps each distinct plane
    once, in memory and in checkpoints. Planes are matched by their bytes, so any data comes back exactly. Planes under
    1,024 bytes are stored as plain arrays. Neighbouring fragments share planes, so `StoreToReplay` sends 16 of a
    worker's image fragments in a row to one shard. With fewer workers than shards, one shard may therefore finish its
    warm-up well before the others.

    **Memory.** A buffer that cannot fit in the machine's memory, or in a lower cgroup limit, is refused with a
    `ConfigError`. Shards on this machine are checked together before anything starts, from the policy's spaces. Each
    shard is checked again against its own machine at its first batch; shards that share a cluster's node are not added
    up. The estimate is a lower bound: it assumes that a step adds one plane to a stack, or three to a colour image. For
    a buffer larger than the driver's memory, give the cluster to the buffer itself, with `--address` or
    `executor=RayExecutor(address)`, because the first check does not see an executor that is passed to `train`.

    **Checkpoints.** With `checkpoint_replay`, rows go between the shards and the disk in blocks of 4 MB, so no copy of
    the buffer is made. Rows that arrive during a save wait on their shard. Only `get_state()`, and loading a checkpoint
    whose manifest lists no `streamed` arrays, need room for the whole buffer on the driver.

    Args:
        capacity: The rows in all shards together. An episode's final observation takes a row too.
        sequence_length: If given, the buffer holds `capacity // sequence_length` sequences instead of transitions, and
            a sample's size must be a multiple of this. Burn-in rows do not count.
        warmup_rows: The rows to store before any is sampled. Each shard waits for its share.
        priority_alpha: Rows are drawn in proportion to `priority ** priority_alpha`; 0 draws uniformly.
        priority_beta: How fully `importance_weight` corrects for the uneven draws, from 0 to 1. Each shard scales its
            weights so that the largest possible one is 1.
        priority_eta: A sequence's priority is `priority_eta * max + (1 - priority_eta) * mean` of its valid rows'
            absolute errors.
        hindsight: A `Hindsight`, which gives sampled transitions of a goal env new goals.
        num_shards: The number of actors that hold the buffer. 0 keeps it in the driver.
        seed: The seed of the draws.
        executor: Where the shards run, which is `"ray"`, `"inline"` or an executor.
        name: The resource's name.
        placement: What each shard reserves on a cluster, and where it goes.
        timeout_s: A shard that is silent for longer than this over one request counts as hung. A worker that stores
            rows reports a shard as hung after half of this time. Keep it no longer than the workers' timeout, or the
            workers are blamed for a hung shard.
        max_restarts: How many lost or hung shards are replaced by empty ones before the run fails. While a shard is
            replaced, the plan stores to and samples from the others, and the training that `ReplayRatio` still owed for
            the lost rows is dropped.

    Attributes:
        sequence_rows: The rows of a stored sequence, burn-in and all, once a plan's wiring has settled that.
        stored_info_fields: Likewise, the `info_fields` of the envs that fill it, sorted.

    Raises:
        ConfigError: An argument is out of range, the warm-up exceeds the capacity, or `hindsight` is combined with
            `sequence_length`.
    """

    stored_info_fields: list[str] | None = None

    def __init__(
        self,
        capacity: int,
        *,
        sequence_length: int | None = None,
        warmup_rows: int = 1,
        priority_alpha: float = 0.0,
        priority_beta: float = 0.4,
        priority_eta: float = 0.9,
        hindsight: Hindsight | None = None,
        num_shards: int = 0,
        seed: int = 0,
        executor: str | Executor = "ray",
        name: str = "replay",
        placement: Placement | None = None,
        timeout_s: float | None = None,
        max_restarts: int = 100,
    ) -> None:
        super().__init__(
            name,
            count=max(1, check_count(name, "num_shards", num_shards, minimum=0)),
            executor=as_executor(executor if num_shards else "inline"),
            placement=placement,
            default_cpus=0.0,
            env_vars={"OMP_NUM_THREADS": "1"},
            timeout_s=timeout_s,
            max_restarts=max_restarts,
        )
        if sequence_length is not None:
            sequence_length = check_count(name, "sequence_length", sequence_length)
        self.sequence_length = sequence_length
        self.sequence_rows: int | None = None
        self._hindsight = hindsight
        if hindsight is not None:
            _check_hindsight(name, hindsight, sequence_length)
        self.capacity = check_count(name, "capacity", capacity, minimum=(sequence_length or 2) * self.count)
        self.warmup_rows = check_count(name, "warmup_rows", warmup_rows, minimum=0)
        self.priority_alpha = check_fraction(name, "priority_alpha", priority_alpha)
        self.priority_beta = check_fraction(name, "priority_beta", priority_beta)
        self.priority_eta = check_fraction(name, "priority_eta", priority_eta)
        self.seed: int = check_count(name, "seed", seed, minimum=0)
        self.in_driver = num_shards == 0
        self._given_up: dict[int, str] | None = None
        self._forget_rows()
        if warmup_rows > capacity:
            raise ConfigError(f"{name}: a warm-up of {warmup_rows} rows is more than its capacity of {capacity}")
        if num_shards > MAX_SHARDS:
            raise ConfigError(f"{name}: num_shards must be at most {MAX_SHARDS}, not {num_shards}")

    @property
    @internal
    def shard_capacity(self) -> int:
        return self.capacity // self.count

    @property
    @internal
    def shard_warmup_rows(self) -> float:
        return self.warmup_rows / self.count

    @internal
    def is_warm(self, shard: int) -> bool:
        """Whether a shard may be sampled."""
        return self._warm[shard]

    @property
    def stored_rows(self) -> list[int]:
        """For each shard, the number of rows that it has received since it last started."""
        return [stored.total() for stored in self._stored]

    @internal
    def rows_past_warmup(self, shard: int) -> float:
        """The rows that a shard has taken since each policy's warm-up ended."""
        return self._past_warmup[shard]

    @internal
    def homes(self) -> dict[str, int] | None:
        """If each policy has a shard of its own, which one."""
        return None

    def nbytes(self) -> int:
        """Returns the bytes that the running shards take together, counting their preallocated arrays in full."""
        return sum(self.call_all("nbytes"))

    def prefer_executor(self, executor: Executor | None) -> None:
        super().prefer_executor(None if self.in_driver else executor)

    def check(self) -> None:
        if not self.executor.inline and on_this_machine(self.executor):
            check_processes(self.name, self.count, setting="num_shards")

    def start(self) -> None:
        self._forget_rows()
        super().start()

    @internal
    def starting_fresh(self) -> str | None:
        return "was not saved, so it warms up again; checkpoint_replay saves it"

    @property
    @internal
    def shard_spec(self) -> ShardSpec:
        return ShardSpec(
            capacity=self.shard_capacity,
            alpha=self.priority_alpha,
            beta=self.priority_beta,
            seed=self.seed,
            sequence_length=self.sequence_length,
            priority_eta=self.priority_eta,
            shards=self.count,
            name=self.name,
            hindsight=self._hindsight,
        )

    def factory(self) -> Callable[[int, int], object]:
        return functools.partial(PolicyShards, self.shard_spec, self.shard_warmup_rows)

    def handle(self) -> ReplayHandle:
        shards = [ShardRef(member.index, member.restart, member.ref) for member in self.members]
        return ReplayHandle(
            self.name, shards, self.shard_capacity, self.timeout_s, keeps_episodes=self._hindsight is not None
        )

    def receive(self, message: Stored) -> None:
        if message.lost is not None:
            self.replace(message.shard, message.restart, message.lost)
        elif (member := self.members[message.shard]).restart == message.restart:
            self._stored[message.shard][message.policy] += message.rows
            self._recount(message.shard)
            member.fruitless = 0

    def get_state(self) -> ReplayState:
        while True:
            # A shard that is lost half-way has no rows any more, but the rest are still worth saving.
            with contextlib.suppress(ReplacedError), self.streamed_state() as state:
                return {**state, "shards": map_streamed(StreamedArray.whole, state["shards"])}

    @contextlib.contextmanager
    @internal
    def streamed_state(self) -> Iterator[ReplayState]:
        """The state with its large arrays left on the shards, which take no new rows until the block ends.

        Reading an array raises `ReplacedError` if its shard has been lost since.
        """
        with open_dumps(self, [index for index in range(self.count) if self._answers(index)]) as dumps:
            state: ReplayState = {"shards": dumps}
            yield {**state, "info_fields": self.stored_info_fields} if self.stored_info_fields else state

    @contextlib.contextmanager
    @internal
    def giving_up(self, timeout_s: float) -> Iterator[dict[int, str]]:
        """Inside, a shard that is lost, or silent for `timeout_s`, is not replaced. Yields why, for each such one."""
        before, self.timeout_s = self.timeout_s, timeout_s
        self._given_up = {}
        try:
            yield self._given_up
        finally:
            self.timeout_s, self._given_up = before, None

    def replace(self, index: int, restart: int, reason: str) -> None:
        if self._given_up is None:
            super().replace(index, restart, reason)
        else:
            self._given_up.setdefault(index, reason)

    def check_state(self, state: ReplayState) -> None:
        remedy = "resume with the settings that it was saved with, or rename the buffer so that it starts empty"
        saved, own = state.get("info_fields", []), self.stored_info_fields
        if own is not None and saved != own and any(len(dump["rows"]["valid"]) for dump in state["shards"]):
            raise ConfigError(f"the saved rows have the info_fields {saved}, but this plan has {own}; {remedy}")
        for dump in state["shards"]:
            if (length := dump.get("sequence_length")) != self.sequence_length:
                raise ConfigError(
                    f"the saved buffer holds {_kind(length)}, "
                    f"but this one holds {_kind(self.sequence_length)}; {remedy}"
                )
            if length is not None and self.sequence_rows not in (None, rows := dump["rows"]["valid"].shape[1]):
                raise ConfigError(
                    f"the saved sequences have {rows} rows, but this plan's burn_in and n_step make "
                    f"{self.sequence_rows}; {remedy}"
                )

    def set_state(self, state: ReplayState) -> None:
        self.check_state(state)
        homes = self.homes()
        for policy in dict.fromkeys(dump["policy"] for dump in state["shards"]):
            saved = [dump for dump in state["shards"] if dump["policy"] == policy]
            highest = max(dump["max_priority"] for dump in saved)
            shards = range(self.count) if homes is None else [homes[policy]]
            for shard, spans in zip(shards, deal([dump["rows"] for dump in saved], len(shards)), strict=True):
                for number, piece in enumerate(pieces(spans, self.shard_capacity // (self.sequence_length or 1))):
                    self._stored[shard][policy] = self.call(shard, "load", policy, highest, piece, not number).result()
                self._recount(shard)

    def on_replaced(self, index: int) -> None:
        self._stored[index].clear()
        self._recount(index)
        self.handle_version += 1

    def _answers(self, shard: int) -> bool:
        """Whether a shard is worth asking for its rows. A replacement that is still starting has none."""
        member = self.members[shard]
        return shard not in (self._given_up or ()) and (not member.restart or member.built.done())

    def _forget_rows(self) -> None:
        self._stored = [collections.Counter[str]() for _ in range(self.count)]
        self._warm, self._past_warmup = [False] * self.count, [0.0] * self.count

    def _recount(self, shard: int) -> None:
        """A schedule asks for these several times between two changes."""
        stored, warmup_rows = self._stored[shard].values(), self.shard_warmup_rows
        self._warm[shard] = max(stored, default=0) >= max(1.0, warmup_rows)
        self._past_warmup[shard] = sum(max(0.0, rows - warmup_rows) for rows in stored)


def _check_hindsight(name: str, hindsight: object, sequence_length: int | None) -> None:
    from flowrl.replay.hindsight.settings import Hindsight  # It loads Gymnasium, which other buffers do without.

    if not isinstance(hindsight, Hindsight):
        raise ConfigError(f"{name}: hindsight must be None or Hindsight(env, ...), not {hindsight!r}")
    if sequence_length is not None:
        raise ConfigError(
            f"{name}: hindsight gives new goals to single transitions, but this buffer holds sequences, whose stored "
            "memory has seen the old goal; use a plan without memory or burn_in"
        )


def _kind(sequence_length: int | None) -> str:
    return "transitions" if sequence_length is None else f"sequences of sequence_length={sequence_length}"


def has_hindsight(buffer: ReplayBuffer) -> bool:
    """Whether the buffer gives sampled rows new goals."""
    return buffer._hindsight is not None
