"""Envs whose observations say who made them. Env actors import this, so it must not load JAX."""

import json
import os
import pathlib
import sys
import time
import uuid

import gymnasium as gym
import numpy as np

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
