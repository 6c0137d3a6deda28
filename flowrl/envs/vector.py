"""One way to step many envs, and its form for ordinary ones."""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import gymnasium as gym
import numpy as np

from flowrl.envs.infos.fields import InfoFields
from flowrl.envs.infos.reading import StepInfos
from flowrl.envs.interfaces import Info, is_multi_agent
from flowrl.envs.layout import Layout, take_rows
from flowrl.envs.mask_method import warn_if_set_late
from flowrl.envs.masks import MASK_KEY, InfoMasks
from flowrl.envs.multi_agent import ManyAgentsError, no_attribute
from flowrl.envs.notices import EnvContractError, Notices
from flowrl.envs.restarts import EnvRestarts
from flowrl.envs.spaces import Space
from flowrl.envs.validation.observations import ObservationCheck
from flowrl.envs.validation.returned import NUMBER_TYPES, as_ends, as_reset_pair, as_reward, class_fault
from flowrl.envs.validation.sharing import Lease
from flowrl.errors import ConfigError
from flowrl.trees import Array, Tree

Outcomes: TypeAlias = tuple[list[float] | Array, Array, Array]
"""A reward, a termination and a truncation for each env."""


class VectorEnv(abc.ABC):
    """Envs that step together and write into the caller's arrays, so that nothing they reuse is kept.

    `reset` and `step` raise `EnvContractError` for a value that does not fit the spaces. They let NaNs through.

    Attributes:
        masks: The action masks from the infos of the latest observations.
        infos: If there are `info_fields`, those of the last step. They mean nothing for an env that it only reset.
        resets_at_once: False if the step after an episode's end only resets that env. True if the step that
            ends an episode already writes the next one's first observation; `final_obs` then has the last.
        restarts: If set, an env that raises is closed and made again.
        restarted: The envs to which that happened in the last step. It gave them a new episode's first
            observation, no reward and no flags.
    """

    count: int
    observation_space: Space
    action_space: Space
    masks: InfoMasks
    infos: StepInfos | None = None
    resets_at_once = False
    restarts: EnvRestarts | None = None
    restarted: tuple[int, ...] = ()
    _steps = 0

    @functools.cached_property
    def layout(self) -> Layout:
        """The form of the arrays that observations are written to."""
        return Layout(self.observation_space)

    @abc.abstractmethod
    def reset(self, seed: int, obs: Array) -> None:
        """Starts a new episode in every env."""

    @abc.abstractmethod
    def step(self, actions: Tree, obs: Array) -> Outcomes:
        """Writes the observations to `obs`, and returns the rewards, terminations and truncations."""

    @abc.abstractmethod
    def final_info(self, index: int, keys: Sequence[str]) -> Info:
        """A copy of those of `keys` that are in the info of an env whose episode has just ended."""

    def final_obs(self, index: int) -> Array:
        """A copy of the last observation of an episode that has just ended, where `resets_at_once`."""
        raise NotImplementedError

    def final_mask(self, index: int) -> Array:
        """A copy of the mask that goes with `final_obs`, where there are masks."""
        raise NotImplementedError

    @abc.abstractmethod
    def set_attribute(self, name: str, value: object) -> None:
        """Sets an attribute that the envs already have. Restarted envs get it too."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def _recover(self, env: str, error: Exception, restart: Callable[[int], None]) -> None:
        """Calls `restart(seed)` until it succeeds, or raises if restarts are off or used up."""
        if self.restarts is None:
            raise error
        while True:
            seed = self.restarts.after_error(env, self._steps, error)
            try:
                return restart(seed)
            except Exception as again:
                error = again


class EnvList(VectorEnv):
    """Ordinary envs in a plain loop, which does less work for each than Gymnasium's `SyncVectorEnv`.

    Args:
        make: Makes the env of an index.
        count: How many.
        notices: Names the env in errors and warnings.
        info_fields: What to read from each step's info.
    """

    def __init__(
        self, make: Callable[[int], object], count: int, notices: Notices, info_fields: InfoFields | None = None
    ) -> None:
        self.count = count
        self.infos = StepInfos(info_fields, count, notices) if info_fields else None
        self._make = make
        self._notices = notices
        self._leases: dict[int, Lease] = {}
        self._envs: dict[int, gym.Env] = {}
        self._ended = [False] * count
        self._infos: list[Info] = [{}] * count
        self._attributes: dict[str, object] = {}
        try:
            for index in range(count):
                self._add(index)
            self.observation_space = self._envs[0].observation_space
            self.action_space = self._envs[0].action_space
            self.masks = InfoMasks(self.action_space, count)
            self._places = _places_of_vectors(self.observation_space, count)
        except BaseException:
            self.close()
            raise

    @functools.cached_property
    def _check(self) -> ObservationCheck:
        """Made late, since the policy has the better error for a space that it cannot take."""
        return ObservationCheck(self.observation_space, self._notices)

    def reset(self, seed: int, obs: Array) -> None:
        for index in range(self.count):
            try:
                self._reset(index, seed + index, obs)
            except Exception as error:
                self._restart(index, error, obs)

    def step(self, actions: Tree, obs: Array) -> Outcomes:
        count, envs, ended = self.count, self._envs, self._ended
        rewards: list[Tree] = [0.0] * count
        terminations, truncations = np.zeros(count, bool), np.zeros(count, bool)  # A fragment copies lists slowly.
        self._steps += 1
        self.restarted = ()
        written, masked = self.layout.writer(obs), self.masks.current is not None
        check, places, infos = self._check, self._places, self.infos
        if infos is not None:
            infos.clear()
        # A memoryview takes only a vector of its own length and dtype, and is quicker than NumPy, which takes any.
        entries = obs.reshape(-1).data if places and obs.flags.c_contiguous else None
        if type(actions) is not np.ndarray and isinstance(actions, dict | tuple):
            actions = [take_rows(actions, index) for index in range(count)]
        for index, action in enumerate(actions):
            try:
                if ended[index]:
                    seen, info = as_reset_pair(envs[index].reset())
                    written[index] = check.fit(seen, "reset()")
                    ended[index] = terminated = truncated = False
                else:
                    # This runs for every env step, so the usual values are recognized without a call.
                    seen, reward, terminated, truncated, info = envs[index].step(action)
                    if entries is None:
                        written[index] = check.fit(seen, "step()")
                    else:
                        try:
                            entries[places[index]] = seen
                        except (TypeError, ValueError, BufferError):
                            self._places = []  # Failing costs more than the check, and would happen again.
                            written[index] = check.fit(seen, "step()")
                    rewards[index] = reward if type(reward) in NUMBER_TYPES else as_reward(reward)
                    if terminated is not False or truncated is not False:
                        terminated, truncated = as_ends(terminated, truncated, self._notices)
                    if infos is not None:
                        infos.read(index, info or {})
                if masked or (info and MASK_KEY in info):
                    self.masks.read(index, info.get(MASK_KEY), final=terminated or truncated)
            except Exception as error:
                rewards[index] = 0.0
                self._restart(index, error, obs)
                self.restarted += (index,)
                continue
            if terminated or truncated:
                terminations[index], truncations[index] = terminated, truncated
                ended[index], self._infos[index] = True, info or {}
        if check.has_choices:
            try:
                check.check_ranges(self.layout.view(obs), "step() or reset()", terminations)
            except EnvContractError as error:
                raise self._notices.named(error) from None
        return rewards, terminations, truncations

    def final_info(self, index: int, keys: Sequence[str]) -> Info:
        info = self._infos[index]
        return {key: copy.deepcopy(info[key]) for key in keys if key in info}

    def set_attribute(self, name: str, value: object) -> None:
        for env in self._envs.values():
            if not env.has_wrapper_attr(name):
                raise no_attribute(env.unwrapped, name)
            env.set_wrapper_attr(name, copy.deepcopy(value))
        self._attributes[name] = value

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # One that raises does not keep the others open.
            for index in list(self._envs):
                closing.callback(self._remove, index)

    def _remove(self, index: int) -> None:
        self._leases.pop(index).release()
        self._envs.pop(index).close()

    def _add(self, index: int) -> None:
        env = self._make(index)
        if is_multi_agent(env):
            env.close()
            raise ManyAgentsError("this env has many agents, so it takes a PolicyStore where one agent has a Policy")
        if not isinstance(env, gym.Env):
            if isinstance(env, gym.vector.VectorEnv):
                env.close()
            raise ConfigError(". ".join(class_fault(env)))
        self._leases[index] = Lease(env, self._notices.label)
        self._envs[index] = env
        for name, value in self._attributes.items():
            env.set_wrapper_attr(name, copy.deepcopy(value))

    def _reset(self, index: int, seed: int, obs: Array) -> None:
        first, info = as_reset_pair(self._envs[index].reset(seed=seed))
        self.layout.writer(obs)[index], self._ended[index] = self._check.check(first, "reset()"), False
        self.masks.read(index, info.get(MASK_KEY) if info else None)
        if self.masks.current is None:
            warn_if_set_late(self._envs[index], self._notices)

    def _restart(self, index: int, error: Exception, obs: Array) -> None:
        def restart(seed: int) -> None:
            with contextlib.suppress(Exception):  # A broken env may fail to close, too.
                self._remove(index)
            self._add(index)
            self._reset(index, seed, obs)

        error = self._notices.named(error)
        if self.restarts is None and self.count > 1:
            error.add_note(f"(in env {index} of this worker)")
        self._recover(f"env {index}", error, restart)


def _places_of_vectors(space: Space, count: int) -> list[slice]:
    """Where each env's observation lies among the entries of all. Empty unless an observation is one vector."""
    if space.shape is None or len(space.shape) != 1:
        return []
    return [slice(index * space.shape[0], (index + 1) * space.shape[0]) for index in range(count)]
