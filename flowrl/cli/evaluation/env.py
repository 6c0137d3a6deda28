"""The env that `flowrl eval` plays in: what a checkpoint says of it, and how the flags change that."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence

from flowrl.cli.merging import merge_settings
from flowrl.dataflow.context import derive_seed
from flowrl.envs.factory import EnvFactory
from flowrl.envs.interfaces import EnvKwargs
from flowrl.errors import ConfigError, NonFiniteError
from flowrl.rollout.samplers.finite import non_finite
from flowrl.runs.config.file import read_config_file
from flowrl.runs.config.values import coerce
from flowrl.runs.saving.checkpoint import Checkpoint
from flowrl.runs.saving.folder import CONFIG
from flowrl.runs.saving.state import decode
from flowrl.trees import State, Tree

logger = logging.getLogger("flowrl")


@dataclasses.dataclass(frozen=True)
class EvalEnv:
    """The env to play in.

    Attributes:
        params: Attributes to set once it is made, as `set_env_params` did in training.
    """

    name: str
    kwargs: EnvKwargs
    params: Mapping[str, object]


def choose_env(entry: State, name: str | None, kwargs: EnvKwargs | None) -> EvalEnv:
    """The env of a policy's `entry` in a checkpoint, with `--env` and `--env-kwargs` laid over it."""
    own_name, own_kwargs, params = (decode(entry[key], []) for key in ("env", "env_kwargs", "env_params"))
    if name is None and entry.get("no_env"):
        raise ConfigError("this run learned from a dataset and has no env; give one to play in with --env")
    if (name := name or own_name) is None:
        raise ConfigError("this run's env cannot be made again from its name; give it as --env module:factory")
    overrides = [] if kwargs is None else [{"env_kwargs": kwargs}]
    if unstored := [key for key in entry.get("env_unstored", ()) if key not in (kwargs or {})]:
        logger.warning(
            "the run's env had %s, which no checkpoint can hold; this one is made without", ", ".join(unstored)
        )
    if name == own_name or (own_name is None and _takes(name, {**own_kwargs, **(kwargs or {})})):
        if replaced := [key for key in params if key in (kwargs or {})]:  # Set later, they would undo the flag.
            logger.warning("--env-kwargs takes the place of the run's env parameter %s", ", ".join(replaced))
        params = {key: value for key, value in params.items() if key not in replaced}
        return EvalEnv(name, merge_settings([{"env_kwargs": own_kwargs}, *overrides])["env_kwargs"], params)
    dropped = [f"env_kwargs[{key!r}]" for key in own_kwargs if key not in (kwargs or {})]
    if dropped := dropped + [f"the env parameter {key!r}" for key in params]:
        advice = "--env-kwargs gives it arguments"
        logger.warning("%s is not the run's env, so it does not get %s; %s", name, ", ".join(dropped), advice)
    return EvalEnv(name, kwargs or {}, {})


def choose_wrappers(entry: State, given: Sequence[str] | None) -> tuple[str, ...]:
    """Those of `--wrappers`, or else the run's. Another `--env` gets them too, since the policy needs what they do."""
    wrappers = entry.get("env_wrappers", []) if given is None else " ".join(given)
    if isinstance(wrappers, list) and None in wrappers:
        known = " ".join(str(name or "module:name") for name in wrappers)
        raise ConfigError(
            "this run's env had a wrapper that cannot be imported by name, such as a lambda or a class of the script; "
            f"put it in a module, and give --wrappers {known}"
        )
    names: tuple[str, ...] = coerce("wrappers", wrappers, tuple[str, ...])
    return names


def _takes(name: str, kwargs: EnvKwargs) -> bool:
    """Whether `--env` can stand for a run's env that has no name, such as a class in the user's script."""
    factory = EnvFactory(name, kwargs=kwargs, native_vector=False)
    try:
        _ = factory.agent_spaces or factory.spaces
    except Exception:  # A fault that is not the arguments' comes up again when the env is made without them.
        return False
    return True


def info_keys_of(checkpoint: Checkpoint) -> tuple[tuple[str, ...], list[str]]:
    """The info keys that the run reported, and those of them that are flags."""
    state = decode(checkpoint.manifest["state"]["monitor"], [])
    if "info_keys" in state:
        return tuple(state["info_keys"]), state["info_flags"]
    # Earlier releases stored no list. A run from Python may have no config file, but its last episodes show the keys.
    episodes = [*state["window"], *(state["evaluation"].episodes if state["evaluation"] else ())]
    keys = {key for episode in episodes for key in episode.info}
    if os.path.lexists(path := checkpoint.path.absolute().parent.parent / CONFIG):
        try:
            keys.update(coerce(f"{path}: info_keys", read_config_file(path).get("info_keys", ()), tuple[str, ...]))
        except ConfigError as error:
            logger.warning("%s; the info keys are taken from the checkpoint's last episodes", error)
    return tuple(sorted(keys)), []


def check_finite(env: str, field: str, values: Tree) -> None:
    """Refuses a NaN or an infinity from the env, as training does."""
    for path, _, _ in non_finite(values, field):
        raise NonFiniteError(f"{env} gave a NaN or an infinity in {path!r}")


def episode_seed(seed: int, episode: int) -> int:
    return derive_seed(seed, "eval", episode) // 4  # Some envs need it to fit an int32.
