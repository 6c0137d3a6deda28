"""Checks a Gymnasium env, or a vector env of one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import gymnasium as gym
import numpy as np

from flowrl.envs.check import faults
from flowrl.envs.check.base import EnvCheck
from flowrl.envs.check.faults import error
from flowrl.envs.factory import Spaces
from flowrl.envs.gymnasium_vector import autoreset_mode, part_of_one
from flowrl.envs.interfaces import Agent, ResetResult
from flowrl.envs.layout import take_rows
from flowrl.envs.mask_method import add_mask, vector_method, with_method_masks
from flowrl.envs.multi_agent import AgentStep
from flowrl.envs.notices import Notices
from flowrl.envs.validation.returned import class_fault
from flowrl.trees import Array, Tree, map_leaves


class SingleAgentCheck(EnvCheck[gym.Env]):
    def describe(self) -> Iterator[tuple[str, object]]:
        for spaces in self.spaces.values():
            yield from zip(("observations", "actions"), spaces, strict=True)

    def _prepare(self, made: object) -> gym.Env:
        env = self._call("making the env", _Alone, made, self._notices) if self._factory.only_vector else made
        if not isinstance(env, gym.Env):
            self._stop(error("class", *class_fault(env)))
        self._meet(env, None)
        return env

    def _reset(self, env: gym.Env, seed: int) -> list[AgentStep]:
        obs, info = self._unpack("reset", self._call("reset()", lambda: env.reset(seed=seed)), "observation, info")
        return [AgentStep(None, obs, info)]

    def _step(self, env: gym.Env, actions: Mapping[Agent, Tree]) -> list[AgentStep]:
        parts = "observation, reward, terminated, truncated, info"
        obs, *outcome, info = self._unpack("step", self._call("step()", env.step, actions[None]), parts)
        return [AgentStep(None, obs, info, *outcome)]

    def _is_over(self, env: gym.Env, actions: Mapping[Agent, Tree]) -> bool:
        return not actions

    def _spaces_of(self, env: gym.Env, agent: Agent) -> Spaces:
        self._require(faults.space_faults(env, "Set self.{name} in __init__, to one of gymnasium.spaces."))
        return Spaces(env.observation_space, env.action_space)

    def _unpack(self, method: str, returned: object, parts: str) -> tuple[Tree, ...]:
        if not isinstance(returned, tuple) or len(returned) != len(parts.split()):
            got = f"{len(returned)} values" if isinstance(returned, tuple) else f"one {type(returned).__name__}"
            old = method == "reset" or got == "4 values"
            problem = f"{method}() returned {got}{', as in the old Gym API' if old else ''}"
            self._stop(error(method, problem, f"Return ({parts})."))
        return returned


class _Alone(gym.Env):
    """A vector env of one, as an ordinary env."""

    def __init__(self, env: gym.vector.VectorEnv, notices: Notices) -> None:
        self._env = env
        self._mask_method = vector_method(env, notices)
        if isinstance(core := env.unwrapped, gym.vector.SyncVectorEnv):
            core.envs = [with_method_masks(one, notices) for one in core.envs]
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space

    def reset(self, *, seed: int | None = None, options: object = None) -> ResetResult:
        returned: ResetResult = part_of_one(self._env.reset(seed=seed), 0)
        return returned if self._mask_method is None else (returned[0], self._with_mask(returned[1]))

    def step(self, action: Tree) -> Tree:
        returned = self._env.step(take_rows(map_leaves(np.asarray, action), None))
        if len(returned) != 5:
            return returned
        obs, reward, terminated, truncated, info = part_of_one(returned, 0)
        if autoreset_mode(self._env) is gym.vector.AutoresetMode.SAME_STEP and (terminated or truncated):
            obs, info = info["final_obs"], info.get("final_info", {})
        return obs, reward, terminated, truncated, self._with_mask(info, np.array([terminated]))

    def _with_mask(self, info: dict[str, Tree], terminated: Array | bool = False) -> dict[str, Tree]:
        return (
            info if self._mask_method is None else add_mask(info, self._mask_method(terminated)[0], self.action_space)
        )

    def close(self) -> None:
        self._env.close()
