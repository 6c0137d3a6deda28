"""Who runs what: the workloads, their targets, and the settings that each contestant may choose from."""

from __future__ import annotations

import dataclasses
import functools
import pathlib
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import yaml

BENCHMARKS = pathlib.Path(__file__).parent.parent
START_UP_RETURN = 450

Settings: TypeAlias = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Contestant:
    """A program that is timed.

    Attributes:
        role: Targets are set against the fastest `peer`. A `reference` is only shown beside flowrl.
        script: A file in contestants/ and its arguments. With none, it is `flowrl train`.
        flags: For `flowrl train`.
        environment: A file in contestants/pins/. With none, it runs in flowrl's environment.
        stock_ray: Whether it starts Ray in Ray's own way, and so may run only in isolation.
    """

    label: str
    role: Literal["flowrl", "peer", "reference"]
    script: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    environment: str | None = None
    stock_ray: bool = False


CONTESTANTS = {
    "flowrl": Contestant("flowrl", "flowrl"),
    "flowrl-native": Contestant("flowrl, native vector env", "flowrl", flags=("--native-vector", "true")),
    "flowrl-sampler": Contestant("flowrl's sampler", "flowrl", ("sampler.py", "flowrl")),
    "emulator": Contestant("Emulator alone", "reference", ("sampler.py", "emulator")),
    "bare-ppo": Contestant("Bare loop", "reference", ("bare_ppo.py",)),
    "bare-appo": Contestant("Bare loop", "reference", ("bare_appo.py",)),
    "sb3": Contestant("SB3", "peer", ("peer_sb3.py", "stable_baselines3"), environment="sb3"),
    "sbx": Contestant("SBX", "peer", ("peer_sb3.py", "sbx"), environment="sb3"),
    "rejax": Contestant("Rejax", "peer", ("peer_rejax.py",), environment="rejax"),
    "rllib": Contestant("RLlib", "peer", ("peer_rllib.py",), environment="rllib", stock_ray=True),
    "rllib-2.7": Contestant("RLlib (2.7.2)", "peer", ("peer_rllib_apex.py",), environment="rllib-2.7", stock_ray=True),
    "sample-factory": Contestant("Sample Factory", "peer", ("peer_sample_factory.py",), environment="sample-factory"),
    "sample-factory-batched": Contestant(
        "Sample Factory with its envs batched", "peer", ("peer_sample_factory.py",), environment="sample-factory"
    ),
}


@dataclasses.dataclass(frozen=True)
class Workload:
    """One comparison.

    Attributes:
        config: A file in workloads/. With none, flowrl has the defaults of `ppo`.
        candidates: For each contestant, the settings to probe. The first is used without a probe.
        target: The least that flowrl should be of the fastest peer.
        kind: Whether it times training, sampling alone, or process start: to the first update of its `config`, or
            without one to `START_UP_RETURN`.
        stretch: Lengthens the warm-up and the window, where iterations are long.
    """

    name: str
    title: str
    config: str | None
    candidates: Mapping[str, Sequence[Settings]]
    target: float | None = None
    kind: Literal["training", "sampling", "start-up"] = "training"
    stretch: float = 1.0

    @property
    def file(self) -> pathlib.Path:
        return BENCHMARKS / "workloads" / f"{self.config}.yaml"

    @functools.cached_property
    def work(self) -> dict[str, Any]:
        """flowrl's whole config. Peers take their sizes from it, so that the work has one definition."""
        import flowrl_plans

        given = yaml.safe_load(self.file.read_text()) if self.config else {"plan": "ppo", "env": "CartPole-v1"}
        config = typing.get_type_hints(getattr(flowrl_plans, given["plan"]))["config"]()
        defaults = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
        # PyYAML reads 3e-4 as text.
        given = {key: float(value) if isinstance(defaults.get(key), float) else value for key, value in given.items()}
        return {key: dict(value) if isinstance(value, Mapping) else value for key, value in (defaults | given).items()}

    @property
    def rows_per_env_step(self) -> float:
        """How many rows the workload trains on for each env step."""
        return 0.0 if self.kind == "sampling" else float(self.work.get("rows_per_env_step") or self.work["epochs"])


def _each(*changes: Settings, **shared: Any) -> list[Settings]:
    return [shared | change for change in changes]


_AS_IT_IS: list[Settings] = [{}]
_ALL = {"threads": "all"}
_SB3 = _each({}, _ALL, threads=1, subprocesses=False)
_SBX = _each({}, _ALL, _ALL | {"async_dispatch": True}, threads=1, async_dispatch=False, subprocesses=False)
_RLLIB_PPO = _each({"runners": 2}, {"runners": 0}, threads=1)
_RLLIB_REPLAY = [{"threads": 1, "runners": 0}]
_RLLIB_APPO = _each({}, {"learners": 1}, threads=1, runners=2, learners=0, wait_s=0.05)
_REJAX = _each({}, _ALL, threads=1)
_BARE = [{"threads": 1}]
_SERIAL, _PARALLEL = {"serial": True, "splits": 1}, {"serial": False, "splits": 1}

_WORKLOADS = (
    Workload(
        "ppo",
        "PPO, CartPole",
        "ppo",
        {
            "flowrl": _AS_IT_IS,
            "flowrl-native": _AS_IT_IS,
            "bare-ppo": _BARE,
            "sbx": _SBX,
            "sb3": _SB3,
            "rllib": _RLLIB_PPO,
        },
        target=2.5,
    ),
    Workload(
        "ppo-hopper",
        "PPO, Hopper",
        "ppo-hopper",
        {
            "flowrl": _AS_IT_IS,
            "bare-ppo": _BARE,
            "sbx": _each({}, _ALL, {"subprocesses": True}, **_SBX[0]),
            "sb3": _each({}, _ALL, {"subprocesses": True}, **_SB3[0]),
            "rllib": _RLLIB_PPO[:1],
        },
        target=1.8,
    ),
    Workload("ppo-jax", "PPO, compiled CartPole", "ppo-jax", {"flowrl": _AS_IT_IS, "rejax": _REJAX}, target=1.2),
    Workload("ppo-minatar", "PPO, MinAtar", "ppo-minatar", {"flowrl": _AS_IT_IS, "rejax": _REJAX}, target=1.2),
    Workload(
        "appo",
        "APPO, CartPole",
        "appo",
        {
            "flowrl": _AS_IT_IS,
            "flowrl-native": _AS_IT_IS,
            "bare-appo": _AS_IT_IS,
            "sample-factory": _each(
                {}, {"splits": 2}, {"batched": True}, _SERIAL | {"batched": True}, threads=1, batched=False, **_PARALLEL
            ),
            "sample-factory-batched": _each(_PARALLEL, _SERIAL, threads=1, together=True),
            "rllib": _RLLIB_APPO,
        },
    ),
    Workload(
        "apex",
        "Ape-X, CartPole",
        "apex",
        {"flowrl": _AS_IT_IS, "rllib-2.7": _each({"wait_s": 0.05}, {"wait_s": 0.0}, threads=1)},
        target=30,
    ),
    Workload(
        "dqn",
        "DQN, CartPole",
        "dqn",
        {"flowrl": _AS_IT_IS, "sbx": _SBX, "sb3": _SB3, "rllib": _RLLIB_REPLAY},
        target=2,
    ),
    Workload(
        "sac",
        "SAC, Pendulum",
        "sac",
        {"flowrl": _AS_IT_IS, "sbx": _SBX, "sb3": _SB3, "rllib": _RLLIB_REPLAY},
        target=1.1,
    ),
    Workload(
        "appo-pong",
        "APPO, Pong",
        "appo-pong",
        {
            "flowrl": _AS_IT_IS,
            "sample-factory": _each(_PARALLEL, _SERIAL | _ALL, threads=1),
            "rllib": _RLLIB_APPO[:1],
        },
        target=1,
        stretch=2,
    ),
    Workload(
        "pong-sampler",
        "Sampling Pong, on one core",
        "appo-pong",
        {"flowrl-sampler": _AS_IT_IS, "emulator": _AS_IT_IS},
        kind="sampling",
        stretch=0.5,
    ),
    Workload(
        "start-up",
        f"Process start to a return of {START_UP_RETURN}",
        None,
        {"flowrl": _AS_IT_IS, "sbx": _SBX[:1], "sb3": _SB3[:1], "rllib": _RLLIB_PPO[:1]},
        target=1,
        kind="start-up",
    ),
    Workload(
        "first-update",
        "Process start to the first update",
        "ppo-jax",
        {"flowrl": _AS_IT_IS, "rejax": _REJAX[1:]},
        target=2,
        kind="start-up",
    ),
)
WORKLOADS = {workload.name: workload for workload in _WORKLOADS}
