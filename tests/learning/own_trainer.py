"""A trainer as a user would write one, from public names alone: REINFORCE in NumPy, for the network `Linear`."""

import contextlib

import numpy as np

import flowrl


class Reinforce(flowrl.Resource, flowrl.Trainer):
    def __init__(self, policy, learning_rate=0.01):
        super().__init__("learner")
        self.policy, self.learning_rate = policy, learning_rate

    def start(self):
        (inputs,), actions = self.policy.spaces.observation_space.shape, self.policy.spaces.action_space.n
        self.actor, self.updates = np.zeros((inputs, actions), np.float32), 0

    def learner_for(self, policy, context):
        return contextlib.nullcontext(self if policy == self.policy.name else None)

    def train(self, batch):
        obs, action, reward = batch.obs[:-1][batch.valid], batch.action[batch.valid], batch.reward[batch.valid]
        odds = np.exp(obs @ self.actor)
        score = np.eye(odds.shape[1])[action] - odds / odds.sum(axis=1, keepdims=True)
        gradient = obs.T @ (score * reward[:, None]) / len(obs)
        self.actor = (self.actor + self.learning_rate * gradient).astype(np.float32)
        self.updates += 1
        return {"gradient_norm": float(np.linalg.norm(gradient))}, {}

    def weights_for(self, policy):
        return flowrl.Weights(self.updates, {"actor": self.actor, "critic": np.zeros_like(self.actor[:, 0])}, {})

    def get_state(self):
        return {"actor": self.actor, "updates": self.updates}

    def set_state(self, state):
        self.actor, self.updates = state["actor"], state["updates"]
