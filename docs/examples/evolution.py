"""Evolution strategies (Salimans et al., 2017) on actors of your own: `flowrl train evolution:plan`.
One round of `SyncGather` is a generation, in which each `Player` tries eight perturbations of a linear policy."""

from typing import Any

import gymnasium as gym
import numpy as np

import flowrl


class Player:  # Plays CartPole with a linear policy, whose weights are [action, observation].
    def __init__(self, index: int) -> None:
        self.env, self.index = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")), index

    def receive(self, key: str, state: dict[str, Any]) -> None:  # Seeded here, so restarts and resumes repeat exactly.
        self.mean, self.rng = state["mean"], np.random.default_rng([state["seed"], state["generation"], self.index])

    def try_candidates(self) -> list[tuple[Any, flowrl.Episode]]:
        noises = 0.1 * self.rng.standard_normal((4, *self.mean.shape))
        return [(noise, self.play(self.mean + noise)) for noise in (*noises, *-noises)]

    def play(self, weights: Any) -> flowrl.Episode:
        obs, info = self.env.reset(seed=int(self.rng.integers(2**31)))
        while "episode" not in info:
            obs, *_, info = self.env.step(np.argmax(weights @ obs))
        return flowrl.Episode(info["episode"]["r"], info["episode"]["l"], self.index)


class Evolve(flowrl.Operator[list[Any], Any]):  # Takes one generation's trials, and yields the new mean.
    def __init__(self, players: flowrl.Actors) -> None:
        self.players = players

    def setup(self, context: flowrl.Context) -> None:
        self.set_state({"mean": np.zeros((2, 4)), "generation": 0, "seed": context.seed})

    def process(self, trials: list[Any]) -> Any:
        noises, episodes = zip(*trials, strict=True)
        returns = np.array([episode.total_reward for episode in episodes])
        step = np.tensordot((returns - returns.mean()) / (returns.std() + 1e-8), noises, 1) / len(trials)
        self.set_state(self.state | {"mean": self.state["mean"] + step, "generation": self.state["generation"] + 1})
        self.context.record("episodes", episodes)
        self.context.count("env_steps", sum(episode.length for episode in episodes))
        self.context.count("episodes", len(episodes))
        self.context.count("updates")
        yield self.state["mean"]

    def get_state(self) -> dict[str, Any]:
        return self.state

    def set_state(self, state: dict[str, Any]) -> None:
        self.state = state
        self.players.publish("search", state)


def plan(*, num_workers: int = 2) -> flowrl.Stream[Any]:
    players = flowrl.Actors(Player, count=num_workers)
    trials = flowrl.ParallelCalls(players, "try_candidates") | flowrl.SyncGather() | flowrl.Flatten()
    return trials | flowrl.Chunk(8 * num_workers) | Evolve(players)
