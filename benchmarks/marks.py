"""The returns that the plans must reach, and what counts as reaching one."""

from __future__ import annotations

import statistics
from typing import Any, NamedTuple

Run = dict[str, Any]
"""`env_steps`, `score` and `elapsed_s` at the end, and `curve`: pairs of the first two on the way."""


class Mark(NamedTuple):
    """One line of the table.

    Attributes:
        preset: Without one, the plan has its defaults.
        must_fail: Runs the preset without memory, which must never reach the return.
        deviation: For a published figure. Runs then use all their steps, and the mean of their last returns may
            be this far below it.
    """

    env: str
    plan: str
    mean_return: float
    within_env_steps: int
    preset: str | None = None
    must_fail: bool = False
    deviation: float | None = None

    @property
    def key(self) -> str:
        return f"{self.env} {self.plan}{' without memory' if self.must_fail else ''}"

    def flags(self) -> list[str]:
        """For `flowrl train`."""
        flags = [self.plan, "--env", self.env, "--stop-env-steps", str(self.within_env_steps)]
        flags += [] if self.preset is None else ["--preset", self.preset]
        flags += ["--memory", "none"] if self.must_fail else []
        return flags + ([] if self.deviation else ["--stop-return", str(self.mean_return)])

    def reached(self, run: Run) -> bool:
        return bool(run["score"] >= self.mean_return and run["env_steps"] <= self.within_env_steps)

    def holds(self, runs: list[Run]) -> bool:
        if self.deviation:
            return bool(statistics.mean(run["score"] for run in runs) >= self.mean_return - self.deviation)
        return all(self.reached(run) != self.must_fail for run in runs)


NO_VELOCITY = "flowrl/CartPoleNoVelocity-v1"

MARKS = (
    *(Mark("CartPole-v1", plan, 450, 200_000) for plan in ("ppo", "dqn")),
    *(Mark("CartPole-v1", plan, 450, 1_000_000) for plan in ("appo", "impala", "apex", "a2c", "a3c", "pg")),
    *(Mark("Pendulum-v1", plan, -200, 20_000) for plan in ("sac", "td3", "ddpg")),
    *(Mark("Pendulum-v1", plan, -250, 400_000) for plan in ("ppo", "appo", "apex-ddpg")),
    *(
        Mark(NO_VELOCITY, plan, 350, 1_000_000, f"{plan}-cartpole-memory", must_fail)
        for must_fail in (False, True)
        for plan in ("ppo", "appo", "r2d2")
    ),
    Mark("flowrl/PendulumNoVelocity-v1", "sac", -300, 100_000, "sac-pendulum-memory"),
    *(Mark("LunarLander-v3", plan, 200, 2_000_000, f"{plan}-box2d") for plan in ("ppo", "appo", "apex")),
    # CleanRL's published results for PPO.
    Mark("Hopper-v4", "ppo", 2383, 1_000_000, "ppo-mujoco", deviation=272),
    Mark("HalfCheetah-v4", "ppo", 1443, 1_000_000, "ppo-mujoco", deviation=46),
    Mark("Walker2d-v4", "ppo", 2288, 1_000_000, "ppo-mujoco", deviation=572),
)
