"""Says in an exported file what its program was compiled from, so that a later JAX can compile it again."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from flowrl.envs.factory import Spaces
from flowrl.errors import ConfigError
from flowrl.learning.fitting import check_params
from flowrl.policies.exploration import (
    ApexEpsilons,
    EpsilonGreedy,
    Exploration,
    GaussianNoise,
    OrnsteinUhlenbeckNoise,
    RandomAtFirst,
)
from flowrl.policies.network import Network
from flowrl.policies.networks.built_in import ActorCritic, QActorCritic, QNetwork
from flowrl.policies.networks.iql import IQLNetwork
from flowrl.policies.policy import Policy
from flowrl.runs.export.policy_file import Json, PolicyFile

_NETWORKS = (ActorCritic, IQLNetwork, QActorCritic, QNetwork)
_EXPLORATIONS = (ApexEpsilons, EpsilonGreedy, Exploration, GaussianNoise, OrnsteinUhlenbeckNoise, RandomAtFirst)
_BUILT_IN: dict[str, Callable[..., Any]] = {kind.__name__: kind for kind in (*_NETWORKS, *_EXPLORATIONS)}
"""All that a file can name, by public name."""


def describe(policy: Policy) -> Json:
    """The version of JAX, and the name and options of the network and of the exploration."""
    network: Any = policy.network
    options: Mapping[str, object] = {}
    if isinstance(network, functools.partial) and not network.args:
        network, options = network.func, network.keywords
    exploration = policy.exploration
    settings: Mapping[str, object] = vars(exploration) if dataclasses.is_dataclass(exploration) else {}
    return {
        "jax": jax.__version__,
        "network": _part(network, options),
        "exploration": _part(type(exploration), settings),
    }


def rebuild(file: PolicyFile, network: Network | None) -> Policy:
    """The policy that the file's weights fit, with the given network or else the built-in one that it names."""
    described, exploration = file.recipe["network"], file.recipe["exploration"]
    if not exploration["built_in"]:
        raise ConfigError(
            f"it explores with {exploration['name']}, which is your own code; export it anew from its run's folder, "
            "by a run with --init-from RUN_DIR --stop-updates 0"
        )
    if network is None:
        if not described["built_in"]:
            raise ConfigError(f"its network, {described['name']}, is your own code; pass it as load_policy's network=")
        network = functools.partial(_BUILT_IN[described["name"]], **described["options"])
    policy = Policy(
        Spaces(file.network_observation_space, file.action_space),
        network,
        exploration=_BUILT_IN[exploration["name"]](**exploration["options"]),
    )
    check_params(policy.model, file.params)
    return policy


def _part(maker: object, options: Mapping[str, object]) -> Json:
    name = getattr(maker, "__name__", type(maker).__name__)
    if _BUILT_IN.get(name) is maker:
        try:
            return {"name": name, "built_in": True, "options": json.loads(json.dumps(options, default=_plain))}
        except TypeError:  # An option is code, so only its user can make this again.
            pass
    return {"name": name, "built_in": False, "options": {}}


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"{value!r} is not JSON")
