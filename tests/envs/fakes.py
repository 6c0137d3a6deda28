"""Envs whose observations say who made them. Env actors import this, so it must not load JAX."""

import json
import os
import pathlib
import sys
import time
import uuid

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SEED, STEP, ACTION, LEVEL = range(4)
"""An observation: the env's seed, the steps of this episode, the last action, and the attribute `level`."""


class Counter(gym.Env):
    """Pays 1 a step, and writes every observation to the same array.

    Args:
        length: Of an episode.
        folder: Where its events are logged, and where a fault that happens once is claimed.
        fault: `raise`, `exit`, `nan`, or `block`, which lasts until the folder has a file `go`.
        at: The step of an episode that has the fault, `reset` or `autoreset`.
        once: Whether only the first env to get there has it.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = gym.spaces.Discrete(5)

    def __init__(self, length=5, folder=None, fault=None, at=3, once=True):
        self.length, self.level = length, 0
        self._folder = folder and pathlib.Path(folder)
        self._fault, self._at, self._once = fault, at, once
        self._obs = np.zeros(4)
        self._id = uuid.uuid4().hex
        self._log("made")

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self._obs[SEED] = seed
            self._log("seeded", seed=seed)
        self._obs[STEP:] = 0, -1, self.level
        self._maybe_fail("autoreset" if seed is None else "reset")
        return self._obs, {}

    def step(self, action):
        self._obs[STEP:] = self._obs[STEP] + 1, action, self.level
        reward = np.nan if self._maybe_fail(self._obs[STEP]) else 1.0
        info = {"seed": int(self._obs[SEED]), "array": self._obs, "nested": {"step": self._obs[STEP]}, "other": 0}
        return self._obs, reward, bool(self._obs[STEP] >= self.length), False, info

    def close(self):
        self._log("closed")

    def _maybe_fail(self, where):
        if self._fault is None or where != self._at:
            return False
        if self._once:
            try:
                (self._folder / "claimed").touch(exist_ok=False)
            except FileExistsError:
                return False
        self._log("fault", seed=int(self._obs[SEED]))
        if self._fault == "raise":
            raise RuntimeError("the simulator crashed")
        if self._fault == "exit":
            os._exit(1)
        while self._fault == "block" and not (self._folder / "go").exists():
            time.sleep(0.01)
        return self._fault == "nan"

    def _log(self, event, **facts):
        if self._folder:
            line = {"event": event, "id": self._id, "pid": os.getpid(), "jax": "jax" in sys.modules, **facts}
            with (self._folder / "events").open("a") as file:
                file.write(json.dumps(line) + "\n")


def events(folder, event):
    return [line for line in map(json.loads, (folder / "events").read_text().splitlines()) if line["event"] == event]


def vector_of(mode):
    """A factory of vector envs of counters, in an autoreset mode."""

    def make(num_envs, **kwargs):
        return gym.vector.SyncVectorEnv([lambda: Counter(**kwargs)] * num_envs, autoreset_mode=mode, copy=False)

    return make


KINDS = {"plain": Counter, **{mode.value: vector_of(mode) for mode in gym.vector.AutoresetMode}}


def in_every_mode(env_class):
    """The class itself, and factories of its vector env in each autoreset mode."""

    def vector(mode):
        def make(num_envs, worker_index=0, **kwargs):
            makers = [lambda index=index: env_class(env_index=index, **kwargs) for index in range(num_envs)]
            return gym.vector.SyncVectorEnv(makers, autoreset_mode=mode, copy=False)

        return make

    return {"plain": env_class, **{mode.value: vector(mode) for mode in gym.vector.AutoresetMode}}


class Nested(gym.Env):
    """Every kind of space, with starts that are not 0. Each leaf of an observation follows from its step.

    Env i's episodes take 3 + i steps, and step n pays 10 n. The keys come in another order at every step.
    """

    action_space = spaces.Dict(
        [
            ("turn", spaces.Discrete(3, start=-1)),
            ("push", spaces.Tuple([spaces.Box(300, 500, (1,)), spaces.MultiDiscrete([2, 3], start=[5, -2])])),
            ("lamps", spaces.MultiBinary(2)),
        ]
    )

    def __init__(self, env_index=0, backwards=False, nan_at=None, crash_once=None):
        parts = [
            ("step", spaces.Discrete(10, start=-1)),
            ("grid", spaces.Box(0, 255, (2, 3), np.uint8)),
            ("pair", spaces.Tuple([spaces.Box(-99, 99, (2,), np.float64), spaces.MultiBinary(2)])),
            ("inner", spaces.Dict(digits=spaces.MultiDiscrete([9, 2], start=[1, -1]))),
            ("turn", spaces.Discrete(3, start=-1)),
        ]
        self.observation_space = spaces.Dict(parts[::-1] if backwards else parts)
        self._length, self._backwards, self._nan_at, self._crash_once = 3 + env_index, backwards, nan_at, crash_once

    @staticmethod
    def observation(step, turn=0):
        return {
            "step": step - 1,
            "grid": np.full((2, 3), 2 * step, np.uint8),
            "pair": (np.array([step, -step], np.float64), np.int8([step % 2, 1])),
            "inner": {"digits": np.array([step + 1, -(step % 2)])},
            "turn": turn,
        }

    def reset(self, *, seed=None, options=None):
        self._step = 0
        return self._observe(0), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self._step += 1
        if self._crash_once and self._step == 2 and not self._crash_once.exists():
            self._crash_once.touch()
            raise RuntimeError("the simulator crashed")
        return self._observe(action["turn"]), 10.0 * self._step, self._step == self._length, False, {}

    def _observe(self, turn):
        obs = self.observation(self._step, turn)
        if self._step == self._nan_at:
            obs["pair"][0][1] = np.nan
        return dict(reversed(obs.items())) if (self._step + self._backwards) % 2 else obs


class Masked(gym.Env):
    """Allows only the action `step % 3`, in one array that it overwrites. Env i's episodes take 4 + i steps.

    Args:
        source: `info`, `observation`, or `tuple` for two choices with a mask each.
        final: The last mask of an episode: `usual`, `empty` or `missing`.
        fault: At step 2 the mask is `empty`, `missing` or `short`; or `late`, which leaves it out at the reset.
    """

    def __init__(self, env_index=0, source="info", final="usual", fault=None):
        self._length, self._source, self._final, self._fault = 4 + env_index, source, final, fault
        self._mask = np.zeros(3, np.int8)
        self.action_space = spaces.MultiDiscrete([3, 2]) if source == "tuple" else spaces.Discrete(3)
        parts = {"action_mask": spaces.MultiBinary(3)} if source == "observation" else {}
        self.observation_space = spaces.Dict(step=spaces.Box(0, 99, ()), **parts)

    def reset(self, *, seed=None, options=None):
        self._step = 0
        return self._observe("missing" if self._fault == "late" else None)

    def step(self, action):
        assert np.ravel(action).tolist() == [self._step % 3, 1][: np.size(action)], f"{action} is not allowed"
        self._step += 1
        ended = self._step == self._length
        obs, info = self._observe(self._final if ended else self._fault if self._step == 2 else None)
        return obs, 1.0, ended, False, info

    def _observe(self, form):
        self._mask[:] = (np.arange(3) == self._step % 3) & (form != "empty")
        mask, obs = self._mask[:2] if form == "short" else self._mask, {"step": np.array(self._step, np.float32)}
        if self._source == "observation":
            return {**obs, "action_mask": mask.copy()}, {}
        mask = (mask, np.int8([0, 1])) if self._source == "tuple" else mask
        return obs, {} if form == "missing" else {"action_mask": mask}
