"""Plays an env with random actions, and collects its faults. Nothing here may load JAX or Ray."""

from __future__ import annotations

import abc
import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Generic, NoReturn, TypeVar

import cloudpickle
import gymnasium as gym
import numpy as np

from flowrl.dataflow.failure import user_frames
from flowrl.envs.check import faults
from flowrl.envs.check.faults import Fault, advice, error
from flowrl.envs.factory import EnvFactory, Spaces
from flowrl.envs.interfaces import Agent
from flowrl.envs.layout import Layout
from flowrl.envs.mask_method import METHOD, takes
from flowrl.envs.masks import STUCK_REMEDY, Choices, InfoMasks, flatten_mask
from flowrl.envs.multi_agent import AgentStep
from flowrl.envs.notices import EnvContractError, Notices, broken_contract
from flowrl.envs.spaces import LeafSpace, Space, bounds, choice_sizes, map_space
from flowrl.envs.validation.observations import warn_of_extra_keys
from flowrl.envs.validation.sharing import MAKE_ANEW, SAME_INSTANCE, core_of
from flowrl.trees import Array, Tree, named_leaves

REPEATED_STEPS = 50
"""How many steps are played twice, to see whether a seed repeats them."""

Env = TypeVar("Env")
Result = TypeVar("Result")


class _UnplayableError(Exception):
    """A fault has been noted after which the env cannot be stepped."""


class _Advice(Notices):
    """Takes what training would warn of as advice."""

    def __init__(self, label: str, note: Callable[[Fault], None]) -> None:
        super().__init__(label)
        self._note = note

    def warn(self, kind: str, problem: str, remedy: str) -> None:
        self._note(advice(kind, problem, remedy))


class EnvCheck(abc.ABC, Generic[Env]):
    """Holds every agent of an env to the same rules. The agent of a Gymnasium env is None.

    Attributes:
        faults: Each kind of fault once, as it was first seen.
        spaces: Of each agent that took part and had usable ones.
        mask_sources: Where the env gives action masks.
        lengths: Of the episodes that ended.
        steps: How many steps were taken.
        step_s: The time that they took inside the env.
    """

    def __init__(self, factory: EnvFactory) -> None:
        self.faults: dict[str, Fault] = {}
        self.spaces: dict[Agent, Spaces] = {}
        self.mask_sources: set[str] = set()
        self.lengths: list[int] = []
        self.steps, self.step_s = 0, 0.0
        self._where = ""
        self._notices = _Advice(factory.label, self._note)
        self._factory = factory.reporting_to(self._notices)
        self._core: object = None
        try:
            cloudpickle.loads(cloudpickle.dumps(factory))
        except Exception as failure:
            problem = f"the env's factory cannot be sent to workers: {type(failure).__name__}: {failure}"
            self._note(error("pickle", problem, "Open files, locks and connections in the env's __init__."))

    def play(self, *, episodes: int, max_episode_steps: int, max_s: float) -> None:
        with contextlib.suppress(_UnplayableError):
            with self._made() as env:
                first = self._play_episodes(env, episodes, max_episode_steps, time.monotonic() + max_s)
            with self._made() as env:
                again = [digest for digest, _ in itertools.islice(self._episode(env, 0), len(first))]
            if again != first:
                remedy = "Call super().reset(seed=seed) first in reset(), and draw random numbers from self.np_random."
                self._note(advice("seed", "the same seed and actions gave another episode", remedy))

    @abc.abstractmethod
    def describe(self) -> Iterator[tuple[str, object]]:
        """The lines of a summary that tell of the agents and their spaces."""

    @abc.abstractmethod
    def _prepare(self, made: object) -> Env:
        """Takes what the factory returned, and checks what can be checked before a reset."""

    @abc.abstractmethod
    def _reset(self, env: Env, seed: int) -> list[AgentStep]: ...

    @abc.abstractmethod
    def _step(self, env: Env, actions: Mapping[Agent, Tree]) -> list[AgentStep]: ...

    @abc.abstractmethod
    def _is_over(self, env: Env, actions: Mapping[Agent, Tree]) -> bool:
        """`actions` has one for each agent that must now act."""

    @abc.abstractmethod
    def _spaces_of(self, env: Env, agent: Agent) -> Spaces:
        """The agent's spaces, after `space_faults`."""

    @contextlib.contextmanager
    def _made(self) -> Iterator[Env]:
        factory = self._factory
        made = self._call(
            "making the env", lambda: factory.make_vector(1, 0) if factory.only_vector else factory.make_single(0, 0)
        )
        self._masks: dict[Agent, InfoMasks] = {}
        try:
            core = core_of(made)
            core = core_of(core.envs[0]) if isinstance(core, gym.vector.SyncVectorEnv) else core
            if core is self._core and core is not None:
                self._note(error("instance", SAME_INSTANCE, MAKE_ANEW))
            self._core = core
            yield self._prepare(made)
        finally:
            self._where = ""
            self._call("close()", getattr(made, "close", lambda: None))

    def _play_episodes(self, env: Env, episodes: int, max_steps: int, deadline: float) -> list[int]:
        """Returns what the first steps of the first episode gave."""
        first = []
        for episode in range(episodes):
            for length, (digest, over) in enumerate(self._episode(env, episode)):
                if episode == 0 and length <= REPEATED_STEPS:
                    first.append(digest)
                if not over and (length >= max_steps or time.monotonic() > deadline):
                    if length >= max_steps or not self.lengths:
                        self._where = ""
                        remedy = "Returns are reported only at an end; wrap the env in gymnasium.wrappers.TimeLimit."
                        self._note(advice("endless", f"an episode had not ended after {length} steps", remedy))
                    return first
            self.lengths.append(length)
        return first

    def _episode(self, env: Env, seed: int) -> Iterator[tuple[int, bool]]:
        """Yields a hash of what the reset gave, and then of what each step gave, and whether the episode is over."""
        rng, action_spaces = np.random.default_rng(seed), {}
        self._where = when = f"at the reset of episode {seed + 1}"
        steps = self._reset(env, seed)
        for number in itertools.count(1):
            actions, digests = {}, []
            for step in steps:
                agent = step.agent
                self._where = when if agent is None else f"for {agent}, {when}"
                obs, allowed = self._observe(env, step)
                ended = bool(step.terminated or step.truncated)
                digests.append((agent, float(step.reward), ended, *(leaf.tobytes() for _, leaf in named_leaves(obs))))
                if not ended:
                    if agent not in action_spaces:
                        action_spaces[agent] = copy.deepcopy(self.spaces[agent].action_space)
                        action_spaces[agent].seed(seed + len(action_spaces) - 1)
                    actions[agent] = _random_action(action_spaces[agent], allowed, rng)
            self._where = when
            if number == 1 and not actions:
                remedy = "Fill self.agents in reset(), and give each of them an observation."
                self._stop(error("agents", "no agent can act", remedy))
            yield hash(tuple(digests)), (over := self._is_over(env, actions))
            if over:
                return
            self._where = when = f"at step {number} of episode {seed + 1}"
            began = time.perf_counter()
            steps = self._step(env, actions)
            self.steps, self.step_s = self.steps + 1, self.step_s + time.perf_counter() - began

    def _meet(self, env: Env, agent: Agent) -> None:
        spaces = self.spaces[agent] = self._spaces_of(env, agent)
        self._require(faults.observed_mask_faults(*spaces))
        self._masks[agent] = InfoMasks(spaces.action_space, 1)

    def _observe(self, env: Env, step: AgentStep) -> tuple[Tree, Array | None]:
        """Checks what an agent is given. Returns the observation as a batch of one, and the allowed actions."""
        if step.agent not in self._masks:
            self._meet(env, step.agent)
        space = self.spaces[step.agent].observation_space
        self._require(faults.step_faults(space, step))
        warn_of_extra_keys(space, step.obs, "obs", self._notices)
        layout = Layout(space)
        obs = layout.unpack(layout.pack(step.obs)[None])
        return obs, self._call("reading the action_mask", self._allowed, step, obs)

    def _allowed(self, step: AgentStep, obs: Tree) -> Array | None:
        masks, choices = self._masks[step.agent], Choices(*self.spaces[step.agent])
        ended = step.terminated or step.truncated
        masks.read(0, None if step.mask is None else flatten_mask(step.mask, strict=True), final=ended)
        if masks.current is not None:
            self.mask_sources.add(f"{METHOD}()" if hasattr(type(self._core), METHOD) else "info")
        if choices.in_observation:
            self.mask_sources.add("the observation")
        if (allowed := choices.allowed(obs, masks.current, 1)) is None:
            return None
        if not ended and choices.stuck(allowed)[0]:
            raise EnvContractError("the action_mask allows no action", STUCK_REMEDY)
        return np.array(allowed[0])

    def _call(self, doing: str, function: Callable[..., Result], *arguments: object) -> Result:
        try:
            return function(*arguments)
        except Exception as failure:
            if (broken := broken_contract(failure)) is not None:
                remedy = broken.remedy.capitalize() or "Change what the env returns"
                self._stop(error(doing, broken.problem, f"{remedy}."))
            remedy = "".join(f"It was raised in {at.filename}, line {at.lineno}." for at in user_frames(failure)[-1:])
            reset = getattr(self._core, "reset", None) if doing == "reset()" else None
            if isinstance(failure, TypeError) and callable(reset) and not takes(reset, 0, seed=0, options=None):
                remedy = "That is the old Gym API. Declare reset(self, *, seed=None, options=None)."
            self._stop(error(doing, f"{doing} raised {type(failure).__name__}: {failure}", remedy))

    def _note(self, fault: Fault) -> None:
        where = f" ({self._where})" if self._where else ""
        self.faults.setdefault(fault.kind, fault._replace(problem=fault.problem + where))

    def _stop(self, fault: Fault) -> NoReturn:
        self._note(fault)
        raise _UnplayableError from None

    def _require(self, found: Iterable[Fault]) -> None:
        """Notes them all, and then stops if one stands in the way."""
        for fault in (found := list(found)):
            self._note(fault)
        if any(fault.is_fatal for fault in found):
            raise _UnplayableError


def _random_action(space: Space, allowed: Array | None, rng: np.random.Generator) -> Tree:
    options = iter(() if allowed is None else np.split(allowed, np.cumsum(choice_sizes(space))[:-1]))

    def draw(leaf: LeafSpace) -> Tree:
        if allowed is None or isinstance(leaf, gym.spaces.Box):
            return leaf.sample()
        chosen = [rng.choice(np.flatnonzero(next(options))) for _ in choice_sizes(leaf)]
        return (np.reshape(chosen, leaf.shape or ()) + bounds(leaf)[0]).astype(leaf.dtype)[()]

    return map_space(draw, space)
