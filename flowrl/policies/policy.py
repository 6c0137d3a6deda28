"""The resource that ties an env's spaces to a network, a way to explore, and normalizers."""

from __future__ import annotations

import functools
from typing import Self

import gymnasium as gym
import jax
import numpy as np
from flax import nnx

from flowrl.batch import DEFAULT_POLICY
from flowrl.dataflow.resource import Resource
from flowrl.envs.factory import EnvFactory, EnvLike, Spaces
from flowrl.envs.notices import Notices
from flowrl.errors import ConfigError, check_fraction
from flowrl.policies.exploration import Exploration
from flowrl.policies.model import Model
from flowrl.policies.moments import Moments
from flowrl.policies.network import Network
from flowrl.policies.weights import Params, weights_key
from flowrl.trees import Array, State, Tree
from flowrl.visibility import internal, internal_attributes

VARIANCE_FLOOR = 1e-8


@internal_attributes("moments")
class Policy(Resource):
    """Describes what workers act with and a learner trains: a network, a way to explore, and normalizers.

    The learner holds the weights, and the policy holds the normalizers' statistics. Those statistics come from workers
    or from a dataset, so a policy that is trained only on batches from a source of your own sees unscaled observations.
    A run that starts from such a policy with `init_from` keeps the observations unscaled, and says so. Its normalizer
    of rewards starts afresh.

    Args:
        env: The env whose spaces the policy has, in any form that `RolloutWorkers` takes, or just the `Spaces`.
        network: A `Network`, which makes the Flax NNX module. Pass the class or a function, not a module.
        exploration: How workers choose actions. By default, they sample from the network's distribution.
        normalize_obs: Whether the network sees observations standardized by those of all workers so far. Images and
            discrete parts are left as they are.
        normalize_rewards_gamma: If given, the loss sees rewards divided by the standard deviation of the return with
            this discount. Reported returns stay the env's own.
        name: The resource's name, which the policy's batches carry.

    Attributes:
        moments: The normalizers' `Moments`, under `return` and each normalized leaf's path, such as `obs`.

    Raises:
        ConfigError: `network` cannot make a module, or `normalize_rewards_gamma` is not between 0 and 1.
    """

    thread_safe = True
    holds_weights = True

    def __init__(
        self,
        env: EnvLike | Spaces,
        network: Network,
        *,
        exploration: Exploration | None = None,
        normalize_obs: bool = False,
        normalize_rewards_gamma: float | None = None,
        name: str = DEFAULT_POLICY,
    ) -> None:
        super().__init__(name)
        if not callable(network) or isinstance(network, nnx.Module):
            raise ConfigError(
                "network must make a module when called with (observation_space, action_space, rngs); "
                "pass the class or a function, not a module"
            )
        if normalize_rewards_gamma is not None:
            check_fraction("Policy", "normalize_rewards_gamma", normalize_rewards_gamma)
        if not isinstance(env, Spaces | EnvFactory):  # The workers describe it again, and give its warnings.
            factory = EnvFactory(env)
            env = factory.reporting_to(Notices(factory.label, silent=True))
        self._env = env
        self.network = network
        self.exploration = exploration or Exploration()
        self.normalize_obs = normalize_obs
        self.normalize_rewards_gamma = normalize_rewards_gamma
        self.moments: dict[str, Moments] = {}

    @property
    def spaces(self) -> Spaces:
        """The spaces of the observations that the policy sees, and of its actions."""
        return self._env if isinstance(self._env, Spaces) else self._env.spaces

    @property
    @internal
    def weights_key(self) -> str:
        """The key under which its weights are published to workers."""
        return weights_key(self.name)

    @functools.cached_property
    @internal
    def model(self) -> Model:
        """The network as pure functions."""
        return Model(self.network, self.spaces)

    def check(self) -> None:
        _ = self.model

    @internal
    def check_acting(self) -> None:
        """Raises `ConfigError` unless the network's outputs give actions that fit the env."""
        model, reads, rows = self.model, self.exploration.reads, 3
        self.exploration.check(self.spaces.action_space)

        def act(params: Params) -> Tree:
            outputs = model.blank_outputs(params, rows)
            if outputs._asdict()[reads] is None:
                raise ConfigError(f"the network must return Outputs({reads}=...) for this plan to act with it")
            space = self.spaces.action_space
            scores = outputs.q if reads == "q" else getattr(outputs.distribution, "logits", None)
            if isinstance(space, gym.spaces.Discrete) and scores is not None and scores.shape[-1] != space.n:
                raise ConfigError(f"the network scores {scores.shape[-1]} actions, but the env has {space}")
            return self.exploration.greedy(outputs)

        shape = jax.eval_shape(act, model.shapes).shape[1:]
        if shape != model.decoder.shape:
            raise ConfigError(
                f"the network's actions have the shape {shape}, but {self.spaces.action_space} "
                f"needs {model.decoder.shape}"
            )

    def start(self) -> None:
        self.moments = self._empty_moments()

    def handle(self) -> Self:
        handle = self.without_state("network", "exploration", "normalize_obs", "normalize_rewards_gamma", "model")
        handle._env = self.spaces
        handle.moments = self._empty_moments()
        return handle

    def receive(self, message: dict[str, Moments]) -> None:
        self.moments = {name: moments.merge(message[name]) for name, moments in self.moments.items()}

    @internal
    def scales(self) -> dict[str, Array]:
        """The normalizers as they stand, in the form that compiled code takes."""
        scales = {}
        for name, moments in self.moments.items():
            scale = np.array((moments.variance + VARIANCE_FLOOR) ** -0.5, np.float32)
            if name == "return":
                scales["reward_scale"] = scale
            else:
                scales |= {f"{name}_mean": np.array(moments.mean, np.float32), f"{name}_scale": scale}
        for array in scales.values():
            array.flags.writeable = False  # They go into snapshots, which inline workers share with the learner.
        return scales

    def get_state(self) -> dict[str, State]:
        return {name: moments._asdict() for name, moments in self.moments.items()}

    def check_state(self, state: dict[str, State]) -> None:
        own = self._empty_moments()
        for name in sorted(own.keys() | state.keys()):
            setting = {"obs": "observations", "return": "rewards"}.get(name, f"observations ({name})")
            if (name in state) != (name in own):
                raise ConfigError(f"the saved policy did {'' if name in state else 'not '}normalize {setting}")
            if (shape := np.shape(state[name]["mean"])) != own[name].mean.shape:
                raise ConfigError(f"its observations had the shape {shape}, and now have {own[name].mean.shape}")

    def set_state(self, state: dict[str, State]) -> None:
        self.moments = {name: Moments(**moments) for name, moments in state.items()}

    def _empty_moments(self) -> dict[str, Moments]:
        shapes = self.model.encoder.normalizable if self.normalize_obs else {}
        moments = {path: Moments.empty(shape) for path, shape in shapes.items()}
        if self.normalize_rewards_gamma is not None:
            moments["return"] = Moments.empty()
        return moments
