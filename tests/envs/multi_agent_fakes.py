"""Multi-agent envs with known answers, and ways to run them."""

import itertools

import gymnasium as gym
import numpy as np
import optax
from gymnasium.spaces import Box, Discrete

import flowrl
from tests.plans.toys import Linear

SPACES = flowrl.Spaces(Box(0, 100, (2,), np.float32), Discrete(2))


class Staggered:
    """Each agent lives from one step to another. It observes [its steps so far, its life's length], in one array."""

    def __init__(self, lives=((0, 2), (0, 4), (0, 6)), fresh_ids=False):
        self.lives, self.ids = lives, itertools.count() if fresh_ids else itertools.repeat(0)
        self.possible_agents = [] if fresh_ids else [f"agent_{index}" for index in range(len(lives))]
        self.state_space = Box(0, 100, (1,), np.float32)

    def observation_space(self, agent):
        return SPACES.observation_space

    def action_space(self, agent):
        return SPACES.action_space

    def state(self):
        return np.float32([self.steps])

    def reset(self, seed=None, options=None):
        first = next(self.ids) * len(self.lives)
        self.steps, self.spans = 0, {f"agent_{first + index}": life for index, life in enumerate(self.lives)}
        self.obs = {agent: np.float32([0, end - start]) for agent, (start, end) in self.spans.items()}
        self.agents = [agent for agent, (start, _) in self.spans.items() if start == 0]
        return {agent: self.obs[agent] for agent in self.agents}, {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.steps += 1
        for agent in actions:
            self.obs[agent][0] += 1
        ended = {agent: self.steps == self.spans[agent][1] for agent in actions}
        self.agents = [agent for agent, (start, end) in self.spans.items() if start <= self.steps < end]
        observations = {agent: self.obs[agent] for agent in [*actions, *self.agents]}
        return observations, {agent: self.pay(agent, action) for agent, action in actions.items()}, ended, {}, {}

    def pay(self, agent, action):
        return float(self.obs[agent][0])

    def close(self):
        pass


class PaysForOne(Staggered):
    """Two agents, for one step. Action 1 pays 1."""

    def __init__(self):
        super().__init__(((0, 1), (0, 1)))

    def pay(self, agent, action):
        return float(np.asarray(action).item() > 0.5)


class Unlike(PaysForOne):
    """The agents have different spaces, and one has a mask that forbids its last action."""

    def action_space(self, agent):
        return Discrete(3) if agent == "agent_0" else Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], {"agent_0": {"action_mask": [1, 1, 0]}}

    def pay(self, agent, action):
        assert action in self.action_space(agent)
        assert agent != "agent_0" or action != 2
        return super().pay(agent, action)


def regress(model, batch, context):
    """Moves the value, with a target network's in it."""
    later = 0 if context.target_model is None else flowrl.unroll(context.target, batch).value
    return (flowrl.unroll(model, batch).value - batch.reward - later / 2) ** 2, {}, {"td_error": batch.reward}


def make_store(**options):
    return flowrl.PolicyStore(flowrl.Learner(flowrl.Policy(SPACES, Linear), regress, optax.adam(0.01)), **options)


def rollouts(env, store, *, length=4, envs=1, **options):
    env = env if isinstance(env, flowrl.EnvFactory) else flowrl.EnvFactory(env)
    workers = flowrl.RolloutWorkers(env, store, envs_per_worker=envs, **{"executor": "inline", **options})
    return flowrl.ParallelRollouts(workers, fragment_length=length)


def training(env, store, **options):
    source = rollouts(env, store, **options)
    return source | flowrl.SyncGather() | flowrl.TrainOneStep(store) | flowrl.BroadcastWeights(store, source.actors)


def seats_from_data(agents, rng, roster):
    return dict(zip(agents, itertools.cycle(roster.data["seats"])))


class FirstAllowed(flowrl.Exploration):
    def explore(self, outputs, noise, levels):
        return outputs.distribution.mode(), {}


def flat(observation_space, action_space, rngs):
    module = flowrl.ActorCritic(observation_space, action_space, rngs, hidden_sizes=())
    module.actor.layers[0].kernel[...] *= 0
    return module


def with_box_actions(kind):
    return type(kind.__name__, (kind,), {"action_space": lambda self, agent: gym.spaces.Box(0, 1, (1,))})
