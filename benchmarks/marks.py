"""The returns that the plans must reach, and what counts as reaching one."""

from __future__ import annotations

import shlex
import statistics
from typing import Any, NamedTuple

Run = dict[str, Any]
"""`env_steps`, `score` and `elapsed_s` at the end, and `curve`: pairs of the first two on the way.

A run of one of `FIRST_SIGNS` also has `random`, the mean return of random play.
"""


class Mark(NamedTuple):
    """One line of the table.

    Attributes:
        score: The mean return to reach, or with `success_key`, the share of evaluation episodes that succeed.
        preset: Without one, the plan has its defaults.
        settings: More flags for `flowrl train`, as a shell would take them.
        must_fail: The run must never reach the score, which shows that the task needs what it lacks.
        success_key: The key in an episode's last info that says whether it succeeded.
        seeds: Those that are run.
        needs: A module that the env needs, and that the tests' environment may lack.
        logs: A dataset of benchmarks/offline/logs.py, which is written for the run.
        deviation: For another program's figure. Runs then use all their steps, and the mean of their last returns may
            be this far below it.
    """

    env: str
    plan: str
    score: float
    within_env_steps: int
    preset: str | None = None
    settings: str = ""
    must_fail: bool = False
    success_key: str | None = None
    seeds: tuple[int, ...] = (0, 1, 2)
    needs: str | None = None
    deviation: float | None = None
    logs: str | None = None

    @property
    def key(self) -> str:
        return f"{self.env} {self.preset or self.plan} {self.settings}".strip()

    def score_in(self, report: dict[str, Any]) -> float | None:
        """The figure that the mark is for, from a line of metrics.jsonl."""
        if self.success_key is not None:
            return report.get(f"eval_info/{self.success_key}")
        return report.get("eval_return_mean", report["episode_return_mean"])

    def flags(self) -> list[str]:
        """For `flowrl train`."""
        flags = [self.plan, "--env", self.env, "--stop-env-steps", str(self.within_env_steps)]
        flags += [] if self.preset is None else ["--preset", self.preset]
        flags += shlex.split(self.settings)
        if self.success_key is not None:
            return [*flags, "--info-keys", self.success_key]
        return flags + ([] if self.deviation else ["--stop-return", str(self.score)])

    def reached(self, run: Run) -> bool:
        return bool(run["score"] >= self.score and run["env_steps"] <= self.within_env_steps)

    def holds(self, runs: list[Run]) -> bool:
        if self.deviation:
            return bool(statistics.mean(run["score"] for run in runs) >= self.score - self.deviation)
        return all(self.reached(run) != self.must_fail for run in runs)


NO_VELOCITY = "flowrl/CartPoleNoVelocity-v1"
BIT_FLIP, POINT_MAZE = "flowrl/BitFlip-v1", "gymnasium_robotics:PointMaze_UMaze-v3"
MOUNTAIN_CAR = "MountainCarContinuous-v0"
COMPILED_CARTPOLE = {"ppo": 200_000, "appo": 1_000_000, "pqn": 500_000, "dqn": 200_000}

MARKS = (
    *(Mark("CartPole-v1", plan, 450, 200_000) for plan in ("ppo", "dqn")),
    *(
        Mark("CartPole-v1", "dqn", 450, 200_000, settings=settings)
        for settings in ("--quantiles 32", "--noisy --epsilon-start 0 --epsilon-end 0")
    ),
    *(Mark("CartPole-v1", plan, 450, 1_000_000) for plan in ("appo", "impala", "apex", "a2c", "a3c", "pg")),
    Mark("CartPole-v1", "apex", 450, 300_000, "apex-classic"),
    *(Mark("CartPole-v1", "pqn", 450, 500_000, preset) for preset in (None, "pqn-classic")),
    Mark("CartPole-v1", "ppo", 450, 200_000, settings="--num-learners 2"),
    *(Mark("CartPole-v1", plan, 450, 1_000_000, settings="--num-learners 2") for plan in ("appo", "apex")),
    *(Mark("Pendulum-v1", plan, -200, 20_000) for plan in ("sac", "td3", "ddpg", "tqc", "crossq")),
    *(Mark("Pendulum-v1", plan, -250, 400_000) for plan in ("ppo", "appo", "apex-ddpg")),
    *(
        Mark(NO_VELOCITY, plan, 350, 1_000_000, f"{plan}-cartpole-memory", settings, must_fail=bool(settings))
        for settings in ("", "--memory none")
        for plan in ("ppo", "appo", "r2d2")
    ),
    Mark("flowrl/PendulumNoVelocity-v1", "sac", -300, 100_000, "sac-pendulum-memory"),
    *(Mark("LunarLander-v3", plan, 200, 2_000_000, f"{plan}-box2d") for plan in ("ppo", "appo", "apex")),
    Mark(BIT_FLIP, "dqn", 0.9, 100_000, settings="--hindsight --eval-episodes 100", success_key="is_success"),
    Mark(BIT_FLIP, "dqn", 0.1, 100_000, settings="--eval-episodes 100", success_key="is_success", must_fail=True),
    Mark(
        POINT_MAZE,
        "sac",
        0.9,
        100_000,
        settings="--hindsight --eval-episodes 50 --eval-every-updates 5000",
        success_key="success",
        seeds=(0,),
        needs="gymnasium_robotics",
    ),
    Mark(MOUNTAIN_CAR, "sac", 90, 50_000, settings="--dataset mountaincar-expert-v0", logs="mountaincar-expert"),
    Mark(MOUNTAIN_CAR, "sac", 90, 50_000, must_fail=True),
    *(Mark("gymnax/CartPole-v1", plan, 450, steps, needs="gymnax") for plan, steps in COMPILED_CARTPOLE.items()),
    Mark("gymnax/Pendulum-v1", "sac", -200, 20_000, needs="gymnax"),
    # gymnax's published results for PPO.
    *(
        Mark("gymnax/Breakout-MinAtar", plan, 28, 10_000_000, f"{plan}-minatar", needs="gymnax")
        for plan in ("ppo", "pqn")
    ),
    Mark("gymnax/SpaceInvaders-MinAtar", "ppo", 131, 10_000_000, "ppo-minatar-invaders", needs="gymnax"),
    Mark("brax/inverted_pendulum", "ppo", 900, 1_000_000, "ppo-brax", seeds=(0,), needs="brax"),
    Mark("ALE/Pong-v5", "dqn", 15, 3_000_000, "dqn-pong", seeds=(0,)),
    # CleanRL's published results for PPO.
    Mark("Hopper-v4", "ppo", 2383, 1_000_000, "ppo-mujoco", deviation=272),
    Mark("HalfCheetah-v4", "ppo", 1443, 1_000_000, "ppo-mujoco", deviation=46),
    Mark("Walker2d-v4", "ppo", 2288, 1_000_000, "ppo-mujoco", deviation=572),
    # What sbx_learning.py prints, and a tenth of it.
    Mark("HalfCheetah-v5", "sac", 4933, 100_000, "sac-mujoco", seeds=(0,), deviation=493),
)


def _first_sign(preset: str, env: str, score: float, within_env_steps: int, settings: str = "") -> Mark:
    return Mark(env, preset.partition("-")[0], score, within_env_steps, preset, settings, seeds=(0,))


def _on_small_frames(preset: str, settings: str = "") -> Mark:
    """In Kung-Fu Master a reward follows its action at once, so learning shows far sooner than in Pong."""
    settings = f"--env-kwargs '{{img_height: 44, img_width: 44}}' {settings}".strip()
    return _first_sign(preset, "ALE/KungFuMaster-v5", 2_000, 1_000_000, settings)


FIRST_SIGNS = (
    # Gymnasium's thresholds for these two envs.
    _first_sign("ppo-classic", "Acrobot-v1", -100, 200_000),
    _first_sign("dqn-classic", "MountainCar-v0", -110, 200_000),
    _first_sign("td3-mujoco", "Hopper-v5", 500, 300_000),
    _first_sign("tqc-mujoco", "InvertedPendulum-v5", 200, 30_000, "--eval-every-updates 250"),
    _first_sign("crossq-mujoco", "InvertedPendulum-v5", 200, 30_000, "--eval-every-updates 250"),
    *(_on_small_frames(f"{plan}-atari") for plan in ("ppo", "appo", "impala")),
    _on_small_frames("pqn-atari", "--eval-every-updates 640"),
    _on_small_frames("dqn-atari", "--eval-every-updates 2500"),
    # With their own batches, these two make only 1,850 and 185 updates in a million env steps.
    _on_small_frames("apex-atari", "--batch-size 64 --eval-every-updates 500"),
    _on_small_frames("r2d2-atari", "--batch-size 320 --eval-every-updates 100"),
)
"""The presets that have no line in `MARKS`. Each is run on one seed, until it is far above random play."""
