"""What `init_from` does beyond taking weights, where the saved policy has learned from a dataset alone.

Its imports of policies wait until there is one, since a plan without any must not load JAX.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable

from flowrl.dataflow.resource import Resource
from flowrl.learning.trainer import Trainer
from flowrl.rollout.group import WorkerGroup
from flowrl.trees import State


def trained_offline(state: State) -> bool:
    """Whether a checkpoint's run made its updates from a dataset, and took no env step to train on."""
    counters, kinds = state["counters"], {entry["kind"] for entry in state["resources"].values()}
    return "DatasetReader" in kinds and bool(counters.get("updates")) and not counters.get("env_steps")


def check_same_units(state: State, trainer: Trainer) -> None:
    """Refuses a policy whose bounds, such as those of its actions, are not the ones that the saved one learned in."""
    from flowrl.datasets.units import check_units
    from flowrl.policies.policy import Policy

    if isinstance(policy := trainer.policy, Policy):
        for entry in state["resources"].values():
            if entry["kind"] == "DatasetReader" and policy.name in entry["uses"]:
                check_units(entry["state"].get("units", {}), policy.spaces)


def go_online(trainer: Trainer, resources: Iterable[Resource]) -> None:
    """Lets the policy act as it has learned to: with the dataset's statistics, and from the first step."""
    from flowrl.policies.exploration import GaussianNoise, RandomAtFirst
    from flowrl.policies.moments import FIXED
    from flowrl.policies.policy import Policy

    if not isinstance(policy := trainer.policy, Policy):
        return
    # New statistics would change every input of the network, and so its actions, before it has learned anything.
    policy.moments = {
        name: moments if name == "return" else moments._replace(samples=FIXED)
        for name, moments in policy.moments.items()
    }
    match policy.exploration:
        case RandomAtFirst(env_steps=warm_up) | GaussianNoise(random_env_steps=warm_up):
            for workers in resources:
                if isinstance(workers, WorkerGroup) and workers.policy is policy:
                    workers.receive(warm_up)  # Exploration follows this count, which a resume restores. Reports do not.


def how_to_clone(trainer: Trainer) -> str:
    """The settings with which `bc` makes a policy that fits the trainer's, as the end of a sentence."""
    from flowrl.policies.policy import Policy

    if not isinstance(policy := trainer.policy, Policy):
        return "fits only a plan for one agent"
    normalizers = {"obs": policy.normalize_obs, "rewards": policy.normalize_rewards_gamma is not None}
    normalizing = " ".join(f"--{'' if on else 'no-'}normalize-{name}" for name, on in normalizers.items())
    if (flags := _network_flags(policy.network)) is None:
        return f"a clone for this plan needs this plan's network, as in bc(config, network=...), and {normalizing}"
    return f"a clone for this plan is made by: flowrl train bc {flags} {normalizing}"


def _network_flags(network: object) -> str | None:
    """None if `bc` has no flags for such a network."""
    from flowrl.policies.networks.built_in import ActorCritic, QActorCritic, QNetwork

    if not isinstance(network, functools.partial):
        return None
    options = dict(network.keywords)
    heads: dict[object, str] = {ActorCritic: "ppo", QNetwork: "dqn"}
    heads[QActorCritic] = "td3" if options.pop("deterministic", False) else "sac"
    if network.func not in heads:
        return None
    flags = ["--head", heads[network.func]]
    if "hidden_sizes" in options:
        flags += ["--hidden-sizes", *options.pop("hidden_sizes")]
    if (cnn := options.pop("cnn", "auto")) != "auto":
        flags += ["--cnn", cnn]
    memory, size = options.pop("memory", "none"), options.pop("memory_size", None)
    if memory != "none":
        flags += ["--memory", memory, *(["--memory-size", size] if size else [])]
    parameters = inspect.signature(vars(network.func)["__init__"]).parameters
    defaults = {name: one.default for name, one in parameters.items()}
    return " ".join(map(str, flags)) if all(value == defaults.get(name) for name, value in options.items()) else None
