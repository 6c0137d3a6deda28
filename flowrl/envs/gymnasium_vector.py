"""Steps a Gymnasium vector env of any autoreset mode."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Unpack

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from flowrl.envs.infos.fields import InfoFields
from flowrl.envs.infos.reading import StepInfos
from flowrl.envs.interfaces import Info, ResetArguments, ResetResult, StepResult
from flowrl.envs.layout import take_rows
from flowrl.envs.mask_method import TransparentWrapper, vector_method, with_method_masks
from flowrl.envs.masks import MASK_KEY, InfoMasks, flatten_mask
from flowrl.envs.multi_agent import set_existing
from flowrl.envs.notices import EnvContractError, Notices
from flowrl.envs.spaces import map_space
from flowrl.envs.validation.observations import ObservationCheck
from flowrl.envs.validation.returned import NUMBER_TYPES, as_ends, as_flags, as_reset_pair, as_reward, as_rewards
from flowrl.envs.validation.sharing import Lease
from flowrl.envs.vector import Outcomes, VectorEnv
from flowrl.errors import ConfigError
from flowrl.trees import Array, Tree


class GymnasiumVector(VectorEnv):
    """The Gymnasium vector env that `make` returns. It is restarted as a whole."""

    def __init__(
        self, make: Callable[[], gym.vector.VectorEnv], notices: Notices, info_fields: InfoFields | None = None
    ) -> None:
        self._make = make
        self._notices = notices
        self._field_keys = tuple(info_fields.shapes) if info_fields else ()
        env = self._start()
        self.count = env.num_envs
        self.infos = StepInfos(info_fields, self.count, notices) if info_fields else None
        self._resetting = np.zeros(self.count, bool)  # Kept only with `infos`: the next step only resets these.
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self._mode = autoreset_mode(env)
        self.resets_at_once = self._mode != AutoresetMode.NEXT_STEP
        self.masks = InfoMasks(self.action_space, self.count)
        self._info: Info = {}
        self._final_obs: Mapping[int, Array] | Array = {}
        self._final_masks: Array | None = None
        self._attributes: dict[str, object] = {}

    @functools.cached_property
    def _check(self) -> ObservationCheck:
        """Made late, since the policy has the better error for a space that it cannot take."""
        return ObservationCheck(self.observation_space, self._notices, (self.count,))

    @functools.cached_property
    def _check_of_one(self) -> ObservationCheck:
        return ObservationCheck(self.observation_space, self._notices, name="final_obs")

    def reset(self, seed: int, obs: Array) -> None:
        try:
            self._reset(seed, obs)
        except Exception as error:
            self._restart(error, obs)

    def step(self, actions: Tree, obs: Array) -> Outcomes:
        self._steps += 1
        self.restarted = ()
        try:
            seen, rewards, terminations, truncations, info = self._env.step(actions)
            rewards = as_rewards(rewards, self.count)
            terminations = as_flags(terminations, "terminated", self.count, self._notices)
            truncations = as_flags(truncations, "truncated", self.count, self._notices)
            same_step = self._mode is AutoresetMode.SAME_STEP
            terminal = False if same_step else terminations  # Of the observations that this step returned.
            self.layout.writer(obs)[...] = self._check.check(seen, "step()", terminal)
            self._info = info
            if self.infos is not None:
                self._read_infos(self.infos, info, terminations | truncations)
            if self.masks.current is not None or MASK_KEY in info:
                self._read_masks(info, range(self.count), terminal, False if same_step else truncations)
            if same_step:
                self._keep_final_obs(info, terminations, truncations)
                self._info = info.get("final_info", {})
            elif self._mode is AutoresetMode.DISABLED and (ended := terminations | truncations).any():
                # The reset may write to the arrays that the step returned.
                self._final_obs = obs.copy()
                rewards, terminations, truncations = rewards.copy(), terminations.copy(), truncations.copy()
                self._reset_ended(ended, obs)
        except Exception as error:
            self._restart(error, obs)
            self.restarted = tuple(range(self.count))
            return np.zeros(self.count), np.zeros(self.count, bool), np.zeros(self.count, bool)
        return rewards, terminations, truncations

    def final_obs(self, index: int) -> Array:
        return np.array(self._final_obs[index])

    def final_mask(self, index: int) -> Array:
        if self._final_masks is not None:
            return np.array(self._final_masks[index])
        return self.masks.parse(_mask_of_one(self._info, index), final=True)

    def final_info(self, index: int, keys: Sequence[str]) -> Info:
        return _info_of_one(self._info, index, keys)

    def set_attribute(self, name: str, value: object) -> None:
        env = self._env
        while name not in vars(env) and isinstance(env, gym.vector.VectorWrapper):
            env = env.env
        if isinstance(env, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
            if not all(env.call("has_wrapper_attr", name)):
                raise ConfigError(f"set_env_params: the envs in this {type(env).__name__} have no attribute {name!r}")
            env.set_attr(name, [copy.deepcopy(value) for _ in range(self.count)])
        else:
            set_existing(env, name, value)
        self._attributes[name] = value

    def close(self) -> None:
        if self._leases:  # It is open.
            while self._leases:
                self._leases.pop().release()
            self._env.close()

    def _start(self) -> gym.vector.VectorEnv:
        env, label = self._make(), self._notices.label
        self._leases, self._env = [Lease(env, label)], env
        try:
            self._mask_method = vector_method(env, self._notices)
            if isinstance(core := env.unwrapped, gym.vector.SyncVectorEnv):
                self._leases.extend(Lease(one, label) for one in core.envs)
                core.envs = [
                    one if isinstance(one, _Checked) else _Checked(one, self._notices, self._field_keys)
                    for one in core.envs
                ]
        except BaseException:
            self.close()
            raise
        return env

    def _read_infos(self, infos: StepInfos, info: Info, ended: Array) -> None:
        infos.clear()
        if self._mode is AutoresetMode.SAME_STEP:  # For an env that has ended, `info` is that of its reset.
            infos.read_batch(info, ~ended)
            infos.read_batch(info.get("final_info", {}), ended)
            return
        infos.read_batch(info, ~self._resetting)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended > self._resetting

    def _keep_final_obs(self, info: Info, terminations: Array, truncations: Array) -> None:
        self._final_obs = final_obs = {}
        for index in np.flatnonzero(terminations | truncations).tolist():
            if "final_obs" not in info:
                raise EnvContractError("in the autoreset mode SAME_STEP, an episode's end needs info['final_obs']")
            final = self._check_of_one.check(part_of_one(info["final_obs"], index), "step()", terminations[index])
            final_obs[index] = self.layout.pack(final)

    def _reset(self, seed: int, obs: Array) -> None:
        first, info = as_reset_pair(self._env.reset(seed=seed))
        self.layout.writer(obs)[...] = self._check.check(first, "reset()")
        self._read_masks(info, range(self.count))
        self._resetting[:] = False

    def _reset_ended(self, ended: Array, obs: Array) -> None:
        self._final_masks = copy.copy(self.masks.current)
        first, info = as_reset_pair(self._env.reset(options={"reset_mask": ended}))
        first = take_rows(self._check.fit(first, "reset()"), ended)
        self._check.check_ranges(first, "reset()")
        self.layout.writer(obs)[ended] = first
        self._read_masks(info, np.flatnonzero(ended).tolist())

    def _read_masks(
        self, info: Info, envs: Sequence[int], terminated: Array | bool = False, truncated: Array | bool = False
    ) -> None:
        masks = info.get(MASK_KEY)
        everyone = len(envs) == self.count and np.all(info.get(f"_{MASK_KEY}", True))
        if masks is None and self._mask_method is not None:
            self.masks.read_batch(np.asarray(self._mask_method(terminated)))
            return
        if everyone and isinstance(masks, np.ndarray) and masks.dtype != object:
            self.masks.read_batch(masks)
        else:
            final = np.broadcast_to(terminated | truncated, self.count)
            for index in envs:
                self.masks.read(index, _mask_of_one(info, index), final=final[index])
        if self._mask_method is not None and self.masks.current is not None:
            self.masks.current &= flatten_mask(np.asarray(self._mask_method(terminated)), (self.count,))

    def _restart(self, error: Exception, obs: Array) -> None:
        def restart(seed: int) -> None:
            with contextlib.suppress(Exception):  # A broken env may fail to close, too.
                self.close()
            self._start()
            for name, value in self._attributes.items():
                self.set_attribute(name, value)
            self._reset(seed, obs)

        self._recover("the vector env", self._notices.named(error), restart)


class _Checked(TransparentWrapper):
    """An env of a `SyncVectorEnv`, which casts what the env returns before flowrl could check it."""

    def __init__(self, env: gym.Env, notices: Notices, field_keys: Collection[str]) -> None:
        self._notices, self._field_keys = notices, field_keys
        self._check = ObservationCheck.if_supported(env.observation_space, notices)
        super().__init__(with_method_masks(env, notices))

    def _fit(self, obs: Tree, source: str) -> Tree:
        if self._check is None:
            return obs
        fitting = self._check.fit(obs, source)
        return map_space(lambda space, leaf: leaf.astype(space.dtype, copy=False), self.observation_space, fitting)

    def _with_plain_fields(self, info: dict[str, Tree]) -> dict[str, Tree]:
        """All envs' values are cast to the type of the first, so that 0.5 would become 0 after another env's 0."""
        if not self._field_keys:
            return info
        plain = {key: value for key, value in info.items() if value is not None or key not in self._field_keys}
        for key in plain.keys() & self._field_keys:
            if isinstance(value := plain[key], list | tuple | np.ndarray | np.number) or type(value) is int:
                with contextlib.suppress(ValueError, TypeError):  # What is no number is refused when it is read.
                    plain[key] = np.array(value, np.float64)[()]
        return plain

    def reset(self, **arguments: Unpack[ResetArguments]) -> ResetResult:
        obs, info = as_reset_pair(self.env.reset(**arguments))
        return self._fit(obs, "reset()"), self._with_plain_fields(info)

    def step(self, action: Tree) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs, reward = self._fit(obs, "step()"), reward if type(reward) in NUMBER_TYPES else as_reward(reward)
        terminated, truncated = as_ends(terminated, truncated, self._notices)
        if terminated or truncated:  # In SAME_STEP mode the env is reset before these are copied.
            obs, info = copy.deepcopy(obs), {k: v.copy() if type(v) is np.ndarray else v for k, v in info.items()}
            if MASK_KEY in info:
                info[MASK_KEY] = copy.deepcopy(info[MASK_KEY])
        return obs, reward, terminated, truncated, self._with_plain_fields(info)


def autoreset_mode(env: gym.vector.VectorEnv) -> AutoresetMode:
    # Some envs overwrite a class's shared metadata, so the attribute comes first.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def _mask_of_one(info: Info, index: int) -> Tree:
    return _info_of_one(info, index, [MASK_KEY]).get(MASK_KEY)


def _info_of_one(info: Info, index: int, keys: Sequence[str]) -> Info:
    """A vector env's info holds an array or a further dict for each key, and under `_key` who has that key."""
    present = [key for key in keys if key in info and (f"_{key}" not in info or info[f"_{key}"][index])]
    return {key: part_of_one(info[key], index) for key in present}


def part_of_one(value: Tree, index: int) -> Tree:
    """A copy of one env's share of something that a vector env returned."""
    if isinstance(value, Mapping):
        flags = {f"_{key}" for key in value}
        return _info_of_one(value, index, [key for key in value if key not in flags])
    if isinstance(value, tuple):
        return tuple(part_of_one(part, index) for part in value)
    return None if value is None else copy.deepcopy(value[index])
