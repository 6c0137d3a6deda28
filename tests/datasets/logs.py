"""Small datasets. Plain Minari writes them, so that no test of reading leans on flowrl's own writer."""

import functools
import json
import pathlib
import tempfile

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import flowrl
from flowrl.envs.spaces import map_space

NUMBER, TWO = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)
OFFLINE = {
    "bc": "CartPole-v1",
    "marwil": "CartPole-v1",
    "iql": "CartPole-v1",
    "cql": "Pendulum-v1",
    "td3_bc": "Pendulum-v1",
}


def episode(rewards, end="terminations", first=0, **fields):
    """Its observations count up from `first`."""
    steps, last = len(rewards), np.arange(len(rewards)) == len(rewards) - 1
    own = {
        "observations": np.arange(first, first + steps + 1, dtype=np.float32)[:, None],
        "actions": np.arange(steps) % 2,
        "rewards": np.array(rewards, float),
        **{flag: last & (flag == end) for flag in ("terminations", "truncations")},
    }
    return own | fields


def drawn(observation_space, action_space, steps=6, seed=0):
    """An episode of random values of any spaces."""

    def stacked(space, rows):
        space.seed(seed)
        return map_space(lambda _, *leaves: np.stack(leaves), space, *(space.sample() for _ in range(rows)))

    values = {"observations": stacked(observation_space, steps + 1), "actions": stacked(action_space, steps)}
    return episode(np.random.default_rng(seed).normal(size=steps), **values)


def store(folder, episodes, observation_space=NUMBER, action_space=TWO, data_format="hdf5", jpeg=False):
    (folder := pathlib.Path(folder)).mkdir(parents=True, exist_ok=True)
    storage = MinariStorage.new(folder / "data", observation_space, action_space, None, data_format, jpeg_encoding=jpeg)
    storage.update_episodes([EpisodeBuffer(**one) for one in episodes])
    return str(folder)


def edit_metadata(folder, **changes):
    """None removes a key."""
    path = pathlib.Path(folder, "data", "metadata.json")
    path.write_text(json.dumps({k: v for k, v in (json.loads(path.read_text()) | changes).items() if v is not None}))


def source(path, network=flowrl.ActorCritic, policy=None, **options):
    dataset = flowrl.Dataset(path)
    return flowrl.ReadDataset(
        dataset, policy or flowrl.Policy(dataset.spaces, network), **{"batch_size": 256, **options}
    )


def sample(path, **options):
    return next(iter(source(path, **options)))


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="flowrl-logs-")


@functools.cache
def logs_of(env_id):
    """A dataset with an env's spaces, which lasts as long as the process."""
    env = gym.make(env_id)
    both = env.observation_space, env.action_space
    return store(pathlib.Path(_folder().name, env_id), [drawn(*both, steps=20, seed=seed) for seed in range(2)], *both)


def needed_by(plan):
    """The settings without which a built-in plan cannot be made."""
    return {"dataset": logs_of(OFFLINE[plan]), "env": OFFLINE[plan]} if plan in OFFLINE else {}
