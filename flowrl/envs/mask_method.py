"""Reads the masks of an env that gives them by an `action_masks()` method, as if they were in its infos."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Unpack

import gymnasium as gym
import numpy as np

from flowrl.envs.interfaces import Info, ResetArguments, ResetResult, StepResult
from flowrl.envs.masks import MASK_KEY, check_mask_size, flatten_mask
from flowrl.envs.notices import Notices
from flowrl.envs.spaces import Space, mask_size
from flowrl.envs.validation.returned import as_ends, as_reset_pair
from flowrl.trees import Array, Tree

METHOD = "action_masks"


def with_method_masks(env: gym.Env, notices: Notices) -> gym.Env:
    """The env itself, unless it or one of its wrappers has the method."""
    method = _find(env, notices)
    return env if method is None else _MasksInInfo(env, method, notices)


def vector_method(env: gym.vector.VectorEnv, notices: Notices) -> Callable[[Array | bool], Tree] | None:
    """What takes the terminations, and gives a mask for each env. A `SyncVectorEnv`'s envs get `with_method_masks`."""
    core = env.unwrapped
    if isinstance(core, gym.vector.AsyncVectorEnv) and all(core.call("has_wrapper_attr", METHOD)):
        return functools.partial(_ask_processes, core) if _fits_actions(core, env, notices) else None
    method = _find(env, notices)
    return None if method is None else lambda terminated: method()


def _ask_processes(env: gym.vector.AsyncVectorEnv, terminated: Array | bool) -> Array:
    """An env that has terminated may have no mask, and an error would end its process. `call` cannot leave one out."""
    if not np.any(terminated):
        return np.array([flatten_mask(mask) for mask in env.call(METHOD)])
    masks = np.ones((env.num_envs, mask_size(env.single_action_space)), bool)
    for index in np.flatnonzero(np.logical_not(terminated)):
        env.parent_pipes[index].send(("_call", (METHOD, (), {})))
        mask, succeeded = env.parent_pipes[index].recv()
        if not succeeded:
            _, _, error, _ = env.error_queue.get()
            raise error
        masks[index] = flatten_mask(mask)
    return masks


def warn_if_set_late(env: gym.Env, notices: Notices) -> None:
    """Takes an env whose first reset gave no mask."""
    if METHOD in vars(env.unwrapped):
        _not_used("it was not a method when the env was made", notices)


def add_mask(info: Info | None, mask: Tree, space: Space) -> dict[str, Tree]:
    """The info with the method's mask. If it has a mask already, an action must be allowed by both."""
    merged = dict(info or {})
    if mask is not None:
        flat = flatten_mask(mask)
        check_mask_size(len(flat), space, f"the mask from {METHOD}()")
        if merged.get(MASK_KEY) is not None:
            check_mask_size(len(own := flatten_mask(merged[MASK_KEY])), space)
            flat &= own
        merged[MASK_KEY] = flat
    return merged


def takes(method: Callable[..., object], count: int, **keywords: object) -> bool:
    """Whether it can be called with that many positional arguments, and these keywords."""
    try:
        inspect.signature(method).bind(*range(count), **keywords)
    except TypeError:
        return False
    except ValueError:  # A compiled method has no signature.
        return count == 0
    return True


def _find(env: gym.Env | gym.vector.VectorEnv, notices: Notices) -> Callable[[], Tree] | None:
    owner = env
    while not hasattr(type(owner), METHOD) and METHOD not in vars(owner):
        if not isinstance(owner, gym.Wrapper | gym.vector.VectorWrapper):
            return None
        owner = owner.env
    is_property = isinstance(getattr(type(owner), METHOD, None), property)  # Reading it may fail before a reset.
    method: Callable[[], Tree] | None = None if is_property else getattr(owner, METHOD)
    if not callable(method) or not takes(method, 0):
        _not_used("it is not a method without arguments", notices)
        return None
    return method if _fits_actions(owner, env, notices) else None


def _fits_actions(owner: gym.Env | gym.vector.VectorEnv, env: gym.Env | gym.vector.VectorEnv, notices: Notices) -> bool:
    """Whether the masks of `owner`, which may lie inside `env`, can be for the actions of `env`."""
    actions, owners_actions = _action_space(env), _action_space(owner)
    if not mask_size(actions):
        _not_used(f"{actions} has no discrete actions", notices)
    elif mask_size(owners_actions) != mask_size(actions):
        _not_used(f"a wrapper has changed the actions from {owners_actions} to {actions}", notices)
    return mask_size(owners_actions) == mask_size(actions) > 0


def _not_used(reason: str, notices: Notices) -> None:
    notices.warn(METHOD, f"{METHOD} is not used, because {reason}", f"Give the outermost wrapper an {METHOD}() method.")


def _action_space(env: gym.Env | gym.vector.VectorEnv) -> Space:
    return env.single_action_space if isinstance(env, gym.vector.VectorEnv) else env.action_space


class TransparentWrapper(gym.Wrapper):
    """Passes on reads and writes of attributes, since a user's vector env or its wrappers may reach into `envs`.

    A subclass sets its own attributes before it calls `__init__`.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._built = True

    def __getattr__(self, name: str) -> object:
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self) or "_built" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self.env, name, value)


class _MasksInInfo(TransparentWrapper):
    def __init__(self, env: gym.Env, method: Callable[[], Tree], notices: Notices) -> None:
        self._method, self._notices = method, notices
        super().__init__(env)

    def reset(self, **arguments: Unpack[ResetArguments]) -> ResetResult:
        obs, info = as_reset_pair(self.env.reset(**arguments))
        return obs, add_mask(info, self._method(), self.action_space)

    def step(self, action: Tree) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        terminated, truncated = as_ends(terminated, truncated, self._notices)
        if not (terminated or truncated):
            info = add_mask(info, self._method(), self.action_space)
        elif not terminated:
            # Q-learning bootstraps from this mask. Other libraries never ask for it, so the env may have none.
            with contextlib.suppress(Exception):
                info = add_mask(info, self._method(), self.action_space)
        return obs, reward, terminated, truncated, info
