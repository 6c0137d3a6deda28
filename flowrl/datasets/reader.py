"""The resource that holds a dataset in memory for one policy, and draws its batches."""

from __future__ import annotations

import logging

import gymnasium as gym
import jax
import numpy as np

from flowrl.batch import Batch
from flowrl.dataflow.context import derive_seed
from flowrl.datasets.dataset import Dataset
from flowrl.datasets.fit import spaces_misfit
from flowrl.datasets.logged import LoggedData
from flowrl.datasets.samples import Samples
from flowrl.datasets.table import EpisodeTable
from flowrl.datasets.units import check_units, other_action_bounds, units_of
from flowrl.envs.factory import Spaces
from flowrl.envs.previous import ACTION_KEY, OBS_KEY, REWARD_KEY, as_parts
from flowrl.errors import ConfigError, check_count, check_fraction
from flowrl.limits import MAX_ROWS
from flowrl.policies.policy import Policy
from flowrl.trees import State, Tree, map_leaves

logger = logging.getLogger("flowrl")


class DatasetReader(LoggedData):
    """Loads and checks every episode when the run is checked, and gives the policy's normalizers their statistics.

    Each draw depends only on the seed and on the number of draws before it, so a resumed run goes on exactly.
    `ReadDataset` describes the arguments.
    """

    thread_safe = True

    def __init__(
        self,
        dataset: Dataset,
        policy: Policy,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        sequence_length: int | None = None,
        burn_in: int = 0,
        clip_rewards: bool = False,
        seed: int = 0,
        name: str = "dataset",
    ) -> None:
        super().__init__(name)
        self.dataset, self.policy, self.clip_rewards = dataset, policy, clip_rewards
        self.n_step = check_count(name, "n_step", n_step, maximum=MAX_ROWS)
        self.gamma = check_fraction(name, "gamma", gamma)
        if sequence_length is not None:
            sequence_length = check_count(name, "sequence_length", sequence_length, maximum=MAX_ROWS)
        elif burn_in:
            raise ConfigError(f"{name}: burn_in would have no effect without a sequence_length")
        self.sequence_length = sequence_length
        self.burn_in = check_count(name, "burn_in", burn_in, minimum=0, maximum=MAX_ROWS)
        self.seed: int = check_count(name, "seed", seed, minimum=0)
        self.own_spaces = _without_previous(policy.spaces, dataset.spaces)
        self.observe_previous = self.own_spaces != policy.spaces
        if misfit := spaces_misfit(dataset.spaces, self.own_spaces):
            raise ConfigError(f"{dataset!r} does not fit the env or the policy: in episode 0 and all others, {misfit}")
        self._samples: Samples | None = None
        self._state: Tree = None
        self._draws = 0

    def check(self) -> None:
        if self.policy.model.recurrent and self.sequence_length is None:
            raise ConfigError(
                f"{self.name}: the network has memory, so it cannot learn from single transitions; set sequence_length"
            )
        self.policy.check_acting()
        self._loaded()

    def start(self) -> None:
        policy, table, self._draws = self.policy, self._loaded().table, 0
        if policy.moments:
            policy.receive({name: table.moments(name, policy.normalize_rewards_gamma) for name in policy.moments})
        if policy.model.recurrent:
            self._state = jax.eval_shape(lambda params: policy.model.initial_state(params, 1), policy.model.shapes)

    def close(self) -> None:
        self._samples = None

    def sample(self, batch_size: int, blocks: int = 1) -> Batch:
        """Draws `blocks` batches of `batch_size` rows as the columns of one batch. A sequence counts as its length."""
        samples, columns = self._loaded(), blocks * (batch_size // (self.sequence_length or 1))
        rng = np.random.default_rng([derive_seed(self.seed, self.name), self._draws])
        self._draws += 1
        fields = samples.read(rng.integers(samples.count, size=columns))
        if self.policy.normalize_rewards_gamma is not None:  # The learner scales only `reward`.
            fields["return_to_go"] *= self.policy.scales()["reward_scale"]
        if self._state is not None:
            # Logs hold no recurrent state, so each sequence starts as an episode does, from the network's own first.
            fields["is_first"][fields["stepped"].argmax(axis=0), np.arange(columns)] = True
            fields["state"] = map_leaves(lambda like: np.zeros((1, columns, *like.shape[1:]), like.dtype), self._state)
        return Batch.unchecked(fields, self.policy.name, blocks=blocks)

    def get_state(self) -> State:
        return {"draws": self._draws, "steps": self.dataset.steps, "units": units_of(self.policy.spaces)}

    def check_state(self, state: State) -> None:
        check_units(state.get("units", {}), self.policy.spaces)

    def set_state(self, state: State) -> None:
        self._draws = state["draws"]
        if state["steps"] != self.dataset.steps:
            now = f"{self.dataset!r} has {self.dataset.steps:,}"
            logger.warning("the run was trained on %s steps, and %s; it goes on with those", f"{state['steps']:,}", now)

    def _loaded(self) -> Samples:
        if self._samples is None:
            table = EpisodeTable(
                self.dataset, self.own_spaces, observe_previous=self.observe_previous, clip_rewards=self.clip_rewards
            )
            if differing := other_action_bounds(self.dataset.spaces, self.own_spaces):
                logger.warning(
                    "%r has %s; its actions are taken as they are, and not rescaled", self.dataset, differing
                )
            self.masked = table.masks is not None
            self._samples = Samples(
                table, n_step=self.n_step, gamma=self.gamma, sequence_length=self.sequence_length, burn_in=self.burn_in
            )
        return self._samples


def _without_previous(seen: Spaces, logged: Spaces) -> Spaces:
    """The spaces before `observe_previous`, or `seen` itself if that has added nothing which the logs lack."""
    added, parts = {ACTION_KEY, REWARD_KEY}, as_parts(seen.observation_space)
    if not added <= parts.keys() - as_parts(logged.observation_space).keys():
        return seen
    own = {key: part for key, part in parts.items() if key not in added}
    wrapped = own.keys() == {OBS_KEY} and not isinstance(logged.observation_space, gym.spaces.Dict)
    return Spaces(own[OBS_KEY] if wrapped else gym.spaces.Dict(own), seen.action_space)
