"""The policy on a worker whose envs have one agent."""

from __future__ import annotations

from flowrl.batch import Batch
from flowrl.dataflow.resource import Payload
from flowrl.policies.inference.runner import LoadedWeights, PolicyRunner
from flowrl.policies.policy import Policy
from flowrl.policies.weights import Weights
from flowrl.rollout.context import WorkerContext
from flowrl.rollout.statistics import Statistics
from flowrl.trees import Array


class SinglePolicy:
    """What a sampler acts with. `PolicyCache` has the same methods, for many agents.

    Attributes:
        weights: This request's weights.
        loaded: The same, ready for `runner`.
        levels: This request's exploration levels, one for each env.
    """

    weights: Weights
    loaded: LoadedWeights
    levels: Array

    def __init__(self, context: WorkerContext, policy: Policy) -> None:
        self.name, self.spaces = policy.name, policy.spaces
        self._context, self._policy, self._seed = context, policy, context.seed("actions")
        self.runner = PolicyRunner(policy, context.spec.num_envs, self._seed, on_gpu=context.spec.act_on_gpu)
        self._statistics = Statistics(policy)
        self._has_weights = False

    def receive(self, key: str, value: Payload) -> None:
        """Takes a published value, if it is meant for the policy."""
        if key == self._policy.weights_key:  # A user's own learner may give any object with these attributes.
            self.weights = Weights(value.version, value.params, value.scales)
            self.loaded, self._has_weights = self.runner.load(self.weights), True

    def begin_request(self) -> Array:
        """Settles the weights and the exploration levels. Returns the levels to report."""
        policy = self._policy
        if not self._has_weights:  # Nothing broadcasts, so it makes up its own.
            self.receive(policy.weights_key, Weights(0, policy.model.initial_params(self._seed), policy.scales()))
        self.levels = self._context.levels(policy.exploration)
        return self.levels

    def reseed(self) -> None:
        """Starts the random numbers of acting afresh, after a resume."""
        self.runner.seed_noise(self._context.seed("actions"))

    def statistics(self, batch: Batch) -> object:
        """The message for the normalizers on the driver, or None if there are none."""
        return self._statistics.of(batch) or None
