"""Plays an env with random actions, and collects its faults. Nothing here may load JAX or Ray."""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from flowrl.dataflow.failure import user_frames
from flowrl.envs.factory import EnvFactory, Spaces
from flowrl.envs.gymnasium_vector import autoreset_mode, part_of_one
from flowrl.envs.layout import Array, Layout, take_rows
from flowrl.envs.mask_method import METHOD, add_mask, vector_method, with_method_masks
from flowrl.envs.masks import MASK_KEY, Choices, InfoMasks
from flowrl.envs.notices import EnvContractError, Notices
from flowrl.envs.spaces import choice_sizes, map_space
from flowrl.envs.validation import faults
from flowrl.envs.validation.faults import Fault, advice, error
from flowrl.envs.validation.sharing import MAKE_ANEW, SAME_INSTANCE, core_of
from flowrl.trees import Tree, map_leaves, named_leaves

REPEATED_STEPS = 50
"""How many steps are played twice, to see whether a seed repeats them."""


class _UnplayableError(Exception):
    """A fault has been noted after which the env cannot be stepped."""


class _Advice(Notices):
    """Takes what training would warn of as advice."""

    def __init__(self, label: str, note: Callable[[Iterable[Fault]], None]) -> None:
        super().__init__(label)
        self._note = note

    def warn(self, kind: str, problem: str, remedy: str) -> None:
        self._note([advice(kind, problem, remedy)])


class EnvCheck:
    """Examines the env when it is made.

    Attributes:
        faults: Each kind of fault once, as it was first seen.
        spaces: The env's, if it got as far as having usable ones.
        mask_sources: Where it gives action masks.
        lengths: Of the episodes that ended.
        steps: How many steps were taken.
        step_s: The time that they took inside the env.
    """

    def __init__(self, factory: EnvFactory, *, episodes: int, max_episode_steps: int, max_s: float) -> None:
        self.faults: dict[str, Fault] = {}
        self.spaces: Spaces | None = None
        self.mask_sources: set[str] = set()
        self.lengths: list[int] = []
        self.steps, self.step_s = 0, 0.0
        self._factory = factory
        self._where = ""
        self._check_sending()
        self._notices = _Advice(factory.label, self._note)
        self._factory = factory.reporting_to(self._notices)
        self._first_core: object = None
        with contextlib.suppress(_UnplayableError):
            with self._made() as env:
                first = self._play_episodes(env, episodes, max_episode_steps, time.monotonic() + max_s)
            with self._made() as env:
                again = list(itertools.islice(self._episode(env, 0), len(first)))
            self._where = ""
            if again != first:
                remedy = "Call super().reset(seed=seed) first in reset(), and draw random numbers from self.np_random."
                self._note([advice("seed", "the same seed and actions gave another episode", remedy)])

    def _check_sending(self) -> None:
        try:
            cloudpickle.loads(cloudpickle.dumps(self._factory))
        except Exception as failure:
            problem = f"the env's factory cannot be sent to workers: {type(failure).__name__}: {failure}"
            self._note([error("pickle", problem, "Open files, locks and connections in the env's __init__.")])

    def _make(self) -> Any:
        """Notes if the env is the one that was made before."""
        factory = self._factory
        env = factory.make_vector(1, 0) if factory.only_vector else factory.make_single(0, 0)
        core = core_of(env)
        core = core_of(core.envs[0]) if isinstance(core, gym.vector.SyncVectorEnv) else core
        if core is self._first_core and core is not None:
            self._note([error("instance", SAME_INSTANCE, MAKE_ANEW)])
        self._first_core = core
        self._has_mask_method = hasattr(type(core), METHOD)
        return _Alone(env, self._notices) if factory.only_vector else env

    @contextlib.contextmanager
    def _made(self) -> Iterator[Any]:
        self._where = ""
        env = self._call("making the env", self._make)
        try:
            self._require(faults.class_faults(env))
            self._require(faults.space_faults(env))
            self.spaces = Spaces(env.observation_space, env.action_space)
            self._require(faults.observed_mask_faults(*self.spaces))
            self._masks, self._choices = InfoMasks(env.action_space, 1), Choices(*self.spaces)
            self._layout = Layout(env.observation_space)
            yield env
        finally:
            self._where = ""
            self._call("close()", getattr(env, "close", lambda: None))

    def _play_episodes(self, env: Any, episodes: int, max_steps: int, deadline: float) -> list[int]:
        """Returns what the first steps of the first episode gave."""
        first = []
        for episode in range(episodes):
            for length, digest in enumerate(self._episode(env, episode)):
                if episode == 0 and length <= REPEATED_STEPS:
                    first.append(digest)
                if not self._ended and (length >= max_steps or time.monotonic() > deadline):
                    if length >= max_steps or not self.lengths:
                        self._where = ""
                        remedy = "Returns are reported only at an end; wrap the env in gymnasium.wrappers.TimeLimit."
                        self._note([advice("endless", f"an episode had not ended after {length} steps", remedy)])
                    return first
            self.lengths.append(length)
        return first

    def _episode(self, env: Any, seed: int) -> Iterator[int]:
        """Yields a hash of what the reset gave, and then of what each step gave."""
        action_space, rng = copy.deepcopy(env.action_space), np.random.default_rng(seed)
        action_space.seed(seed)
        self._where, self._ended = f"at the reset of episode {seed + 1}", False
        obs, info = self._unpack("reset", self._call("reset()", lambda: env.reset(seed=seed)), "observation, info")
        reward = 0.0
        for step in itertools.count(1):
            allowed = self._observe(env, obs, info)
            leaves = named_leaves(self._layout.unpack(self._layout.pack(obs)))
            yield hash((float(reward), self._ended, *(leaf.tobytes() for _, leaf in leaves)))
            if self._ended:
                return
            self._where = f"at step {step} of episode {seed + 1}"
            action = _random_action(action_space, allowed, rng)
            began = time.perf_counter()
            returned = self._call("step()", env.step, action)
            self.steps, self.step_s = self.steps + 1, self.step_s + time.perf_counter() - began
            parts = "observation, reward, terminated, truncated, info"
            obs, reward, terminated, truncated, info = self._unpack("step", returned, parts)
            flags = [*faults.flag_faults("terminated", terminated), *faults.flag_faults("truncated", truncated)]
            found = [*faults.reward_faults(reward), *flags]
            if any(fault.is_error for fault in found):  # This is the last step, so it must show all it can.
                found += faults.observation_faults(env.observation_space, obs)
            self._require(found)
            self._ended = bool(terminated or truncated)

    def _observe(self, env: Any, obs: Any, info: Any) -> Array | None:
        """Checks an observation and its info, and returns the mask of the actions that they allow."""
        found = list(faults.observation_faults(env.observation_space, obs))
        self._note(found)
        # A value out of range is wrong, but does not stand in the way of finding more.
        self._require([*(fault for fault in found if not fault.kind.endswith("range")), *faults.info_faults(info)])
        try:
            self._masks.read(0, info.get(MASK_KEY), final=self._ended)
        except ValueError as failure:
            problem, _, remedy = str(failure).partition("; ")
            self._require([error("mask", problem, f"{remedy.capitalize() or 'Give it that many'}.")])
        given = f"{METHOD}()" if self._has_mask_method else "info"
        sources = {given: self._masks.current is not None, "the observation": self._choices.in_observation}
        self.mask_sources |= {source for source, used in sources.items() if used}
        batch = self._layout.view(self._layout.pack(obs)[None])
        if (allowed := self._choices.allowed(batch, self._masks.current, 1)) is None:
            return None
        if not self._ended and self._choices.stuck(allowed)[0]:
            remedy = "Allow at least one option of each choice, or end the episode there."
            self._require([error("mask", "the action_mask allows no action", remedy)])
        return np.array(allowed[0])

    def _unpack(self, method: str, returned: Any, parts: str) -> Any:
        if not isinstance(returned, tuple) or len(returned) != len(parts.split()):
            got = f"{len(returned)} values" if isinstance(returned, tuple) else f"one {type(returned).__name__}"
            old = method == "reset" or got == "4 values"
            problem = f"{method}() returned {got}{', as in the old Gym API' if old else ''}"
            self._require([error(method, problem, f"Return ({parts}).")])
        return returned

    def _call(self, doing: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as failure:
            if isinstance(broken := self._notices.named(failure), EnvContractError):
                problem, _, remedy = str(broken).removeprefix(f"{self._notices.label}: ").partition("; ")
                self._note([error(doing, problem, f"{remedy.capitalize() or 'Change what the env returns'}.")])
                raise _UnplayableError from None
            remedy = "".join(f"It was raised in {at.filename}, line {at.lineno}." for at in user_frames(failure)[-1:])
            if doing == "reset()" and isinstance(failure, TypeError) and "keyword argument" in str(failure):
                remedy = "That is the old Gym API. Declare reset(self, *, seed=None, options=None)."
            self._note([error(doing, f"{doing} raised {type(failure).__name__}: {failure}", remedy)])
            raise _UnplayableError from None

    def _note(self, found: Iterable[Fault]) -> None:
        for fault in found:
            where = f" ({self._where})" if self._where else ""
            self.faults.setdefault(fault.kind, fault._replace(problem=fault.problem + where))

    def _require(self, found: Iterable[Fault]) -> None:
        self._note(found := list(found))
        if any(fault.is_error for fault in found):
            raise _UnplayableError


class _Alone(gym.Env[Any, Any]):
    """A vector env of one, as an ordinary env."""

    def __init__(self, env: gym.vector.VectorEnv[Any, Any, Any], notices: Notices) -> None:
        self._env = env
        self._mask_method = vector_method(env, notices)
        if isinstance(core := env.unwrapped, gym.vector.SyncVectorEnv):
            core.envs = [with_method_masks(one, notices) for one in core.envs]
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        returned = part_of_one(self._env.reset(seed=seed), 0)
        return returned if self._mask_method is None else (returned[0], self._with_mask(returned[1]))

    def step(self, action: Any) -> Any:
        returned = self._env.step(take_rows(map_leaves(np.asarray, action), None))
        if len(returned) != 5:
            return returned
        obs, reward, terminated, truncated, info = part_of_one(returned, 0)
        if autoreset_mode(self._env) is gym.vector.AutoresetMode.SAME_STEP and (terminated or truncated):
            obs, info = info["final_obs"], info.get("final_info", {})
        return obs, reward, terminated, truncated, self._with_mask(info)

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return info if self._mask_method is None else add_mask(info, self._mask_method()[0], self.action_space)

    def close(self) -> None:
        self._env.close()


def _random_action(space: gym.Space[Any], allowed: Array | None, rng: np.random.Generator) -> Tree:
    options = iter(() if allowed is None else np.split(allowed, np.cumsum(choice_sizes(space))[:-1]))

    def draw(leaf: Any) -> Any:
        if allowed is None or isinstance(leaf, gym.spaces.Box):
            return leaf.sample()
        chosen = [rng.choice(np.flatnonzero(next(options))) for _ in choice_sizes(leaf)]
        return (np.reshape(chosen, leaf.shape) + getattr(leaf, "start", 0)).astype(leaf.dtype)[()]

    return map_space(draw, space)
