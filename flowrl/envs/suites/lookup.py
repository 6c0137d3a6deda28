"""Finds the env that a name stands for, and names the extra that it needs if that is missing."""

from __future__ import annotations

import importlib
import importlib.util
import re

import gymnasium as gym

from flowrl.envs.importing import import_module, import_object
from flowrl.envs.suites import bit_flip, brax, gymnax, no_velocity, two_cartpoles
from flowrl.envs.suites import pettingzoo as zoo
from flowrl.envs.suites.atari import is_atari
from flowrl.envs.suites.envpool import PREFIX, PoolTask
from flowrl.errors import ConfigError, suggest

_EXTRAS = {"gymnasium.envs.box2d": ("Box2D", "box2d"), "gymnasium.envs.mujoco": ("mujoco", "mujoco")}
"""By the package of an id's entry point: the module that it needs, and the extra that installs that."""


def look_up(name: str) -> object:
    """A Gymnasium `EnvSpec`, or a class or function that makes envs."""
    module, _, env_id = name.rpartition(":")
    if module:
        imported = import_module(module)  # Importing may register the id, as in Gymnasium's own module:Id-v0.
        if hasattr(imported, env_id) or (env_id not in gym.registry and not re.search(r"-v\d+$", env_id)):
            return import_object(name)
    if env_id.startswith(PREFIX):
        _require(env_id, "envpool", "envpool")
        return PoolTask(env_id)
    if env_id.startswith(gymnax.PREFIX):
        _require(env_id, "gymnax", "gymnax")
        return gymnax.GymnaxTask(env_id)
    if env_id.startswith(brax.PREFIX):
        _require(env_id, "brax", "brax")
        return brax.BraxTask(env_id)
    if env_id.startswith(zoo.PREFIX):
        _require(env_id, "pettingzoo", "pettingzoo")
        return zoo.ZooEnv(env_id)
    if env_id == two_cartpoles.ID:
        return two_cartpoles.TwoCartPoles
    if env_id.startswith("ALE/") or re.search(r"NoFrameskip-v\d$", env_id):
        _require(env_id, "ale_py", "atari")
    no_velocity.register()
    bit_flip.register()
    if env_id not in gym.registry and importlib.util.find_spec("ale_py") is not None:
        importlib.import_module("ale_py")  # It registers the games.
    if env_id not in gym.registry:
        hint = (
            f"importing {module} did not register it"
            if module
            else f"if a package registers it on import, name that module too, as in my_package:{env_id}"
        )
        raise ConfigError(f"unknown env {env_id!r}; {suggest(env_id, [*_newest_ids(), two_cartpoles.ID])} ({hint})")
    spec = gym.registry[env_id]
    for package, (needed, extra) in _EXTRAS.items():
        if str(spec.entry_point).startswith(package):
            _require(env_id, needed, extra)
    return spec


def _require(env_id: str, module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ConfigError(
            f"{env_id} needs flowrl's {extra} extra; run pip install '.[{extra}]' in flowrl's source folder, "
            f"or pip install 'flowrl[{extra}] @ git+<its URL>'"
        )


def _newest_ids() -> list[str]:
    current = [spec for spec in gym.registry.values() if spec.namespace or not is_atari(spec)]  # Not Pong-v4.
    specs = sorted(current, key=lambda spec: spec.version or 0)
    return list({(spec.namespace, spec.name): spec.id for spec in specs}.values())
