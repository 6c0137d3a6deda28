"""Resources: the named, stateful things that a plan's stages share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeAlias

from flowrl.errors import ConfigError, WiringError
from flowrl.trees import State
from flowrl.visibility import internal, internal_attributes

Payload: TypeAlias = Any
"""What crosses between the driver and an actor: a handle, a message, a record or a result. Users decide its form."""


@internal_attributes("handle_version", "holds_weights", "source_config", "stored_kind")
class Resource:
    """The base class of named objects with state that stages share, such as workers, a learner or a replay buffer.

    A stage, or another resource, declares that it uses a resource by holding it in an attribute, either directly or in
    a list, tuple or dict. Making a resource starts nothing. Each run starts the resource afresh, saves it in
    checkpoints and closes it. To keep a resource alive across several runs, or to use it outside a plan, hold it in a
    `with` block.

    A stage before a gather gets the result of `handle()` in place of the resource, and never the resource's state. A
    learner's handle has `compile`, `outputs` and `gradients`. A resource of your own stays on the driver unless it
    defines `handle()`.

    >>> from flowrl import Operator
    >>> class Best(Resource):
    ...     def start(self):
    ...         self.value = 0
    ...     def get_state(self):
    ...         return {"value": self.value}
    ...     def set_state(self, state):
    ...         self.value = state["value"]
    >>> class Track(Operator):
    ...     def __init__(self, best):
    ...         self.best = best
    ...     def process(self, item):
    ...         self.best.value = max(self.best.value, item)
    ...         yield item
    >>> plan = [3, 7, 5] | Track(Best("best"))
    >>> list(plan), plan.resources["best"].value
    ([3, 7, 5], 7)

    Args:
        name: A name that is unique within a plan.

    Attributes:
        name: The key of the resource in `plan.resources`, and of its state in a checkpoint.

    Raises:
        ConfigError: The name is empty or contains a slash.
    """

    seed: int | None = None
    """The resource's seed, if it has one. A run without a seed of its own takes the first that it finds."""

    thread_safe: bool = False
    """Whether stages on both sides of a `Prefetch` may use the resource at the same time."""

    handle_version: int = 0
    """Raise this when actors need a new `handle()`. Their next requests will carry it."""

    holds_weights: bool = False
    """Whether its state is a policy's weights or normalizers."""

    source_config: object = None
    """The config that made it, which a run records."""

    stored_kind: str | None = None
    """The name of the class whose checkpoints it shares, if that is not its own."""

    _users: int = 0

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name or "/" in name:
            raise ConfigError(f"{type(self).__name__}: name must be some text without '/', not {name!r}")
        self.name = name

    def check(self) -> None:
        """Raises `ConfigError` if the resource could not start. A run checks all resources before it starts any."""

    def start(self) -> None:
        """Sets up a fresh state. The resources that this one holds have already been started."""

    @internal
    def wait_until_ready(self) -> None:
        """Blocks on slow work that `start()` began, so that resources can load side by side."""

    def close(self) -> None:
        """Frees whatever `start()` acquired. The run also calls this method if `start()` failed half-way."""

    def get_state(self) -> State:
        """Returns the state to save: numbers, text, arrays, batches and episodes, in dicts, lists and tuples."""
        return None

    def check_state(self, state: State) -> None:
        """Checks a saved state before a resumed run starts anything.

        Args:
            state: What `get_state()` returned in the earlier run.

        Raises:
            ConfigError: The state does not fit this resource. By default every state fits.
        """

    def set_state(self, state: State) -> None:
        """Restores the resource when a run resumes. The run calls this method after `start()`.

        Args:
            state: What `get_state()` returned in the resource of the same name.
        """

    @internal
    def starting_fresh(self) -> str | None:
        """What a resume says of it if the checkpoint lacks its state, or None if it has none."""
        return None if type(self).get_state is Resource.get_state else "is not in the checkpoint, and starts fresh"

    @internal
    def own_actors(self) -> Resource:
        """What an actor that is placed beside this resource goes beside."""
        return self

    def handle(self) -> Payload:
        """Returns the object that stages on actors get in place of this resource. It must not hold the state.

        Raises:
            WiringError: The subclass does not define this method, so the resource can be used only on the driver.
        """
        raise WiringError(
            f"the resource {self.name!r} lives on the driver and cannot be sent to an actor; "
            f"use it after the gather, or give {type(self).__name__} a handle() method"
        )

    def receive(self, message: Payload) -> None:
        """Handles a message from a stage. This method runs on the driver.

        Args:
            message: What the stage passed to `context.notify`.
        """

    @property
    def running(self) -> bool:
        """Whether a run or a `with` block has started the resource and not yet closed it."""
        return self._users > 0

    @internal
    def acquire(self) -> None:
        """Starts it, unless it is running. Each call needs a `release()`, even one that raised."""
        self._users += 1
        if self._users == 1:
            self.start()

    @internal
    def release(self) -> None:
        """Closes it, unless someone else still holds it."""
        self._users -= 1
        if self._users == 0:
            self.close()

    def __enter__(self) -> Self:
        start_resources(with_dependencies([self]))
        return self

    def __exit__(self, *exc_info: object) -> None:
        close_resources(with_dependencies([self]))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> dict[str, object]:
        if self.running:
            raise WiringError(
                f"the resource {self.name!r} would be copied to an actor with its state; declare it by "
                "holding it in an attribute of the stage that uses it"
            )
        return vars(self)

    @internal
    def without_state(self, *keep: str) -> Self:
        """A copy with only its name and the named attributes, for use as a handle."""
        handle = object.__new__(type(self))
        vars(handle).update((name, getattr(self, name)) for name in ("name", *keep))
        return handle

    def __repr__(self) -> str:
        return self.name


def held_resources(holder: object) -> tuple[Resource, ...]:
    """The resources in an object's attributes, directly or in a list, tuple or dict."""
    found: dict[int, Resource] = {}
    for value in vars(holder).values():
        if isinstance(value, dict):
            candidates: Iterable[object] = value.values()
        else:
            candidates = value if isinstance(value, list | tuple) else (value,)
        found.update((id(c), c) for c in candidates if isinstance(c, Resource))
    return tuple(found.values())


def with_dependencies(resources: Iterable[Resource]) -> list[Resource]:
    """The resources and all that they hold, each once, with the held ones first."""
    seen: set[int] = set()

    def visit(group: Iterable[Resource]) -> Iterator[Resource]:
        for resource in group:
            if id(resource) not in seen:
                seen.add(id(resource))
                yield from visit(held_resources(resource))
                yield resource

    return list(visit(resources))


def start_resources(resources: list[Resource], acquire: Callable[[Resource], None] = lambda one: one.acquire()) -> None:
    """Checks them all, then starts them all. After an error none is left running."""
    for resource in resources:
        resource.check()
    acquired: list[Resource] = []
    try:
        for resource in resources:
            acquired.append(resource)
            acquire(resource)
        for resource in resources:
            resource.wait_until_ready()
    except BaseException:
        close_resources(acquired)
        raise


def close_resources(resources: list[Resource]) -> None:
    """Releases them in reverse order, going on past one that raises."""
    if resources:
        try:
            resources[-1].release()
        finally:
            close_resources(resources[:-1])
