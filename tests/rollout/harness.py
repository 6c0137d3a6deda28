"""Runs workers on counter envs, and checks their fragments against the layout of a batch."""

import itertools

import jax.numpy as jnp
import numpy as np
from flax import nnx

from flowrl import Outputs, Policy, RolloutWorkers
from flowrl.envs.factory import EnvFactory, Spaces
from flowrl.envs.remote.actors import RemoteEnvs
from flowrl.policies.distributions import Categorical
from flowrl.policies.exploration import Exploration
from flowrl.policies.networks.action_head import ActionHead
from flowrl.policies.weights import Weights
from tests.envs.fakes import ACTION, KINDS, SEED, STEP, Counter, in_every_mode

SPACES = Spaces(Counter.observation_space, Counter.action_space)


class Logits(nnx.Module):
    """Has no preference until it is given other weights."""

    def __init__(self, observation_space, action_space, rngs):
        self.logits = nnx.Param(jnp.zeros(5))

    def __call__(self, inputs):
        logits = jnp.broadcast_to(self.logits[...], (len(inputs.obs), 5))
        state = None if inputs.state is None else inputs.state + 1
        return Outputs(distribution=Categorical(logits), state=state, extra=inputs.obs[:, STEP])


class CountingFromSeven(Logits):
    def initial_state(self):
        return jnp.float32(7)


class TakingTurns(Exploration):
    """Varies the action by step and column. Compiling a random generator would be most of each test's time."""

    def noise(self, outputs, key):
        return jnp.arange(len(outputs.distribution.logits))

    def explore(self, outputs, noise, levels):
        turn = (noise + outputs.extra.astype(int)) % 5
        return jnp.argmax(outputs.distribution.logits + (jnp.arange(5) == turn[:, None]), axis=-1), {}


def make_policy(network=Logits, *, random=False):
    return Policy(SPACES, network, exploration=None if random else TakingTurns())


def always(action):
    """Weights whose version is the one action that they take."""
    return Weights(action, {"logits": np.where(np.arange(5) == action, 0, -100).astype(np.float32)}, {})


def make_workers(kind="plain", network=Logits, *, kwargs=None, envs=3, executor="inline", random=False, **options):
    env = EnvFactory(KINDS[kind], kwargs=kwargs)
    policy = make_policy(network, random=random)
    return RolloutWorkers(env, policy, envs_per_worker=envs, executor=executor, **options)


def sample(workers, count=1, length=8, worker=0):
    return [workers.call(worker, "sample", length).result() for _ in range(count)]


def episodes_of(fragments):
    return [episode for fragment in fragments for episode in fragment.episodes]


def restarts_in(fragments):
    return sum(fragment.counts.get("env_restarts", 0) for fragment in fragments)


def check_layout(fragments, episode_length=5):
    """Every valid row is a true step of one env, no step is lost or repeated, and episodes are whole."""
    batches = [fragment.batch for fragment in fragments]
    for before, after in itertools.pairwise(batches):
        assert after.obs.shape == before.obs.shape
        assert after.origins[0].first_row == before.origins[0].first_row + before.length
        np.testing.assert_array_equal(after.obs[0], before.obs[-1])
        np.testing.assert_array_equal(after.is_first[0], before.is_first[-1])
    for batch in batches:
        valid, obs, successor = batch.valid, batch.obs[:-1], batch.obs[1:]
        assert batch.env_steps == valid.sum()
        np.testing.assert_array_equal(successor[valid, SEED], obs[valid, SEED])
        np.testing.assert_array_equal(successor[valid, STEP], obs[valid, STEP] + 1)
        np.testing.assert_array_equal(successor[valid, ACTION], batch.action[valid])
        np.testing.assert_array_equal(batch.is_first, batch.obs[..., STEP] == 0)
        np.testing.assert_array_equal(batch.terminated, valid & (successor[..., STEP] == episode_length))
        np.testing.assert_array_equal(batch.reward, valid)
        assert not batch.truncated.any()
        assert ((successor == obs).all(axis=-1) | batch.is_first[1:])[~valid].all()
    episodes = episodes_of(fragments)
    assert len(episodes) == sum(batch.terminated.sum() for batch in batches)
    assert all(episode.length == episode.total_reward == episode_length for episode in episodes)


def seeds_by_column(fragments):
    """The seeds of the envs that stepped in each column."""
    seeds = np.concatenate([fragment.batch.obs[:-1, :, SEED] for fragment in fragments])
    valid = np.concatenate([fragment.batch.valid for fragment in fragments])
    return [set(column[rows].tolist()) for column, rows in zip(seeds.T, valid.T, strict=True)]


class Indifferent(nnx.Module):
    def __init__(self, observation_space, action_space, rngs):
        self.head = ActionHead(action_space)
        self.unused = nnx.Param(jnp.zeros(()))

    def __call__(self, inputs):
        return Outputs(self.head(jnp.zeros((len(inputs.obs["step"]), self.head.size))))


class Greedy(Exploration):
    """Draws nothing, so that no random generator is compiled."""

    def noise(self, outputs, key):
        return jnp.zeros(1)

    def explore(self, outputs, noise, levels):
        return self.greedy(outputs), {}


PLACES = {"local": None, "lockstep": RemoteEnvs(), "async": RemoteEnvs(asynchronous=True)}
PLACES["two on an actor"] = RemoteEnvs(asynchronous=True, envs_per_actor=2)
EVERYWHERE = [*((kind, "local") for kind in KINDS), ("plain", "async"), ("SameStep", "lockstep")]
EVERYWHERE += [("plain", "two on an actor")]
"""Every way in which envs are stepped."""


def env_indices(kind, place):
    """What the two envs of `greedy_workers` take their index to be. A remote vector env holds only an env 0."""
    return np.array([0, kind == "plain" or place == "local"])


def greedy_workers(env_class, network, kind="plain", place="local", *, previous=False, kwargs=None, **options):
    env = EnvFactory(in_every_mode(env_class)[kind], kwargs=kwargs, observe_previous=previous)
    policy = Policy(env, network, exploration=Greedy(), normalize_obs=options.pop("normalize_obs", False))
    return RolloutWorkers(env, policy, envs_per_worker=2, executor="inline", remote_envs=PLACES[place], **options)
