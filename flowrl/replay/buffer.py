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
    """Transitions, or whole sequences, in the driver or sharded over actors.

    With many policies, each has a capacity and a warm-up of its own, and a sample holds one policy's rows.

    Args:
        capacity: Rows in all shards together. An episode's final observation takes one too.
        sequence_length: Makes it hold the columns that `Sequences` yields, `capacity // sequence_length` of
            them. It is the rollouts' `fragment_length`: burn-in does not count.
        warmup_rows: Rows to store before any is sampled. Each shard waits for its share.
        priority_alpha: Rows are drawn in proportion to `priority ** priority_alpha`; 0 means uniformly.
        priority_beta: How fully `importance_weight` makes up for that, from 0 to 1. Each shard scales its
            weights so that the largest possible one is 1.
        priority_eta: A sequence's priority is this share of its rows' largest error, and the rest of their mean.
        hindsight: Gives sampled transitions of a goal env new goals. Each env's rows then go to one shard.
        num_shards: How many actors hold it. 0 keeps it in the driver.
        seed: For the draws.
        executor: `"ray"`, `"inline"` or an executor.
        name: The resource's name.
        placement: What each shard reserves on a cluster, and where it goes.
        timeout_s: A shard that is silent for longer over one request counts as hung.
        max_restarts: How many lost or hung shards are replaced by empty ones before the run fails.

    Attributes:
        sequence_rows: The rows of a stored sequence, burn-in and all, once a plan's wiring has settled that.
        stored_info_fields: Likewise, the `info_fields` of the envs that fill it, sorted.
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
        """For each shard, the rows that it has taken since it last started."""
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
        """The memory that the running shards take together, counting their preallocated arrays in full."""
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
