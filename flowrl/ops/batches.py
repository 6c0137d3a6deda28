"""Operators that choose, rescale and repeat batches."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from flowrl.batch import Batch
from flowrl.dataflow.context import Context, Item
from flowrl.dataflow.operator import Operator
from flowrl.dataflow.plan.step import Site
from flowrl.errors import ConfigError, check_count, check_positive, suggest
from flowrl.ops.fragments import FragmentSource
from flowrl.ops.results import expect
from flowrl.trees import Array, State
from flowrl.visibility import as_built_in

DEVIATION_FLOOR = 1e-8


class SelectPolicies(Operator[Item, Item]):
    """Yields only the batches, gradients or results that belong to the named policies.

    >>> from flowrl.testing import fake_batches
    >>> batches = fake_batches(1, policy="cat") + fake_batches(2, policy="mouse")
    >>> [batch.policy for batch in SelectPolicies("mouse")(batches)]
    ['mouse', 'mouse']

    Args:
        *policies: The names of the policies to keep.

    Raises:
        ConfigError: No name is given, or a name is not a string.
    """

    passes_references = True

    def __init__(self, *policies: str) -> None:
        self.policies = _names(self, policies, '"policy"')

    def check(self, site: Site) -> None:
        steps = [earlier.step for earlier in site.upstream()]
        if all(as_built_in(step).keeps_policy for step in steps):
            acting = {name for step in steps if isinstance(step, FragmentSource) for name in step.actors.policy_names}
            for name in self.policies:
                if name not in acting:
                    raise site.error(f"no workers before it act with a policy {name!r}; {suggest(name, acting)}")

    def process(self, item: Item) -> Iterator[Item]:
        if not isinstance(policy := getattr(item, "policy", None), str):
            raise TypeError(f"it takes batches, gradients or results, but got a {type(item).__name__}")
        if policy in self.policies:
            yield item


class StandardizeFields(Operator[Batch, Batch]):
    """Shifts and scales fields of each batch to a mean of 0 and a standard deviation of 1 over its valid rows.

    Each component of a vector field is standardized separately, and filler rows become 0. Fields that a learner's
    `prepare` computes, such as the advantages of `GAE`, exist only inside the learner; standardize those with
    `context.standardize` in the loss.

    >>> batch = Batch(obs=np.zeros((4, 1)), reward=[[1.0], [3.0], [99.0]], valid=[[1], [1], [0]])
    >>> next(StandardizeFields("reward")([batch])).reward[:, 0].round(3).tolist()
    [-1.0, 1.0, 0.0]

    Args:
        *fields: The names of numeric fields of the shape [T, B, ...].

    Raises:
        ConfigError: No name is given, or a name is not a string.
    """

    def __init__(self, *fields: str) -> None:
        self.fields = _names(self, fields, '"advantage"')

    def process(self, item: Batch) -> Iterator[Batch]:
        expect(item, Batch, "put it before the stage that trains")
        yield item.replace(**{name: _standardized(item, name) for name in self.fields})


class MixInReplay(Operator[Batch, Batch]):
    """Yields each fragment, followed by randomly drawn repeats of recent fragments of the same policy.

    Fragments stay whole, so V-trace and recurrent networks work on the repeats, but the loss must correct for their
    age. A repeat has `env_steps` 0. The operator's state is the recent fragments, its random generator, and the
    fraction of a repeat that is still owed.

    >>> from flowrl.testing import fake_batches
    >>> mix = MixInReplay(capacity=10, replays_per_fragment=0.5)
    >>> ["new" if batch.env_steps else "repeat" for batch in mix(fake_batches(4))]
    ['new', 'new', 'repeat', 'new', 'new', 'repeat']

    Args:
        capacity: The number of each policy's latest fragments that repeats are drawn from, including the new one.
        replays_per_fragment: The number of repeats for each new fragment. 0.5 means one after every second fragment.

    Raises:
        ConfigError: `capacity` is not a whole number of at least 1, or `replays_per_fragment` is not above 0.
    """

    def __init__(self, capacity: int, *, replays_per_fragment: float = 1.0) -> None:
        self.capacity = check_count("MixInReplay", "capacity", capacity)
        self.replays_per_fragment = check_positive("MixInReplay", "replays_per_fragment", replays_per_fragment)
        self._windows: dict[str, list[Batch]] = {}
        self._owed: dict[str, float] = {}

    def setup(self, context: Context) -> None:
        self._rng = np.random.default_rng(context.seed)

    def process(self, item: Batch) -> Iterator[Batch]:
        expect(item, Batch, "put it after the rollouts")
        repeat = Batch.unchecked(dict(item.fields), item.policy, item.origins, item.blocks, env_steps=0)
        window = self._windows[item.policy] = [*self._windows.get(item.policy, ()), repeat][-self.capacity :]
        owed = self._owed.get(item.policy, 0.0) + self.replays_per_fragment
        due = int(owed + 1e-9)  # Ten times 0.1 falls just short of 1.
        self._owed[item.policy] = owed - due
        drawn = self._rng.integers(len(window), size=due).tolist()
        yield item
        yield from (window[index] for index in drawn)

    def get_state(self) -> State:
        return {"windows": dict(self._windows), "owed": dict(self._owed), "rng": self._rng.bit_generator.state}

    def set_state(self, state: State) -> None:
        self._windows, self._owed = dict(state["windows"]), dict(state["owed"])
        self._rng.bit_generator.state = state["rng"]


def _names(step: object, names: tuple[str, ...], example: str) -> tuple[str, ...]:
    kind = type(step).__name__
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{kind} takes one or more names, as in {kind}({example}), not {names!r}")
    return names


def _standardized(batch: Batch, name: str) -> Array:
    if name not in batch:
        raise ValueError(
            f"the batch has no field {name!r}; {suggest(name, batch.fields)} "
            "(Fields from a learner's prepare, such as GAE's, exist only inside the learner.)"
        )
    values = batch[name]
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "fiu" or len(values) != batch.length:
        raise ValueError(f"{name!r} is not an array with numbers for each row; for obs, use Policy(normalize_obs=True)")
    result = np.zeros(values.shape, values.dtype if values.dtype.kind == "f" else np.float32)
    if len(real := values[batch.valid].astype(np.float64)):
        result[batch.valid] = (real - real.mean(axis=0)) / (real.std(axis=0) + DEVIATION_FLOOR)
    return result
