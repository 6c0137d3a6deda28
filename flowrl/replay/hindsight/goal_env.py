"""What a goal env says of steps towards goals that it never had."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import gymnasium as gym
import numpy as np

from flowrl.dataflow.failure import describe
from flowrl.envs.factory import EnvFactory
from flowrl.envs.notices import Notices
from flowrl.envs.spaces import Space, leaf_spaces
from flowrl.errors import ConfigError, NonFiniteError
from flowrl.trees import Array, Tree, map_leaves, named_leaves

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"

AGREEING_ROWS = 256
"""A function is taken for vectorized once it has given this many rows the values that single calls give."""

GoalFunction: TypeAlias = Callable[[Tree, Tree, object], Tree]


class StepInfo(dict[str, object]):
    """The kept part of a step's info. Reading any other key raises, since a default would be silently wrong."""

    def __init__(self, kept: Collection[str], values: dict[str, object]) -> None:
        super().__init__(values)
        self._kept = kept

    def __missing__(self, key: str) -> object:
        self._require(key)
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        self._require(key)
        return super().__contains__(key)

    def get(self, key: str, default: object = None) -> object:
        self._require(key)
        return super().get(key, default)

    def _require(self, key: object) -> None:
        if key not in self._kept:
            raise ConfigError(
                f"hindsight: the env reads info[{key!r}] to judge a goal, but batches do not have it; "
                f"add {key} to info_fields"
            )


class GoalEnv:
    """A copy of the env, which is reset once and asked for rewards and ends."""

    def __init__(self, factory: EnvFactory) -> None:
        self._label = factory.label
        with contextlib.ExitStack() as cleanup:
            env = factory.reporting_to(Notices(factory.label, silent=True)).make_single(0, 0)
            if not isinstance(env, gym.Env):
                raise ConfigError(f"hindsight needs a goal env of Gymnasium's, and {self._label} is none")
            cleanup.callback(env.close)
            if not env.has_wrapper_attr("compute_reward"):
                raise ConfigError(
                    f"hindsight needs a goal env, and {self._label} has no "
                    "compute_reward(achieved_goal, desired_goal, info)"
                )
            self._env, self._first_obs = env, copy.deepcopy(env.reset(seed=0)[0])
            self._reward = _ForManyRows(env.get_wrapper_attr("compute_reward"))
            self._terminated: _ForManyRows | None = None
            if env.has_wrapper_attr("compute_terminated"):
                self._terminated = _ForManyRows(env.get_wrapper_attr("compute_terminated"))
            cleanup.pop_all()

    def rewards(self, achieved: Tree, desired: Tree, infos: Sequence[StepInfo]) -> Array:
        rewards = self._reward(achieved, desired, infos)
        if not (finite := np.isfinite(rewards)).all():
            raise NonFiniteError(f"hindsight: compute_reward of {self._label} returned {rewards[~finite][0]}")
        return rewards

    def terminations(self, achieved: Tree, desired: Tree, infos: Sequence[StepInfo]) -> Array | None:
        """None if the env does not say."""
        if self._terminated is not None:
            try:
                return self._terminated(achieved, desired, infos).astype(bool)
            except NotImplementedError:  # As in the base class of Gymnasium-Robotics.
                self._terminated = None
        return None

    def try_one_step(self, info_keys: Collection[str], notices: Notices) -> None:
        """Raises `ConfigError` if the env cannot judge its own step. Warns if it judges that unlike `step`."""
        self._env.action_space.seed(0)
        try:
            obs, reward, _, _, info = self._env.step(self._env.action_space.sample())
        except Exception:  # The action may be a forbidden one. Any other fault is for the workers to report.
            return
        infos = [StepInfo(info_keys, {key: info[key] for key in info_keys if key in info})] * 2
        # An env may move its goal in the step that reaches it.
        achieved, desired = map_leaves(
            lambda *both: np.array(both), (obs[ACHIEVED], obs[DESIRED]), (obs[ACHIEVED], self._first_obs[DESIRED])
        )
        try:
            computed = self.rewards(achieved, desired, infos)
            self.terminations(achieved, desired, infos)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"hindsight: {self._label} could not judge its own step: {describe(error)}") from error
        if not np.isclose(computed, np.ravel(np.asarray(reward)), rtol=1e-4, atol=1e-6).any():
            notices.warn(
                "hindsight",
                f"a step paid {reward}, but compute_reward gives {computed[0]} for it, "
                "so rows with new goals are paid on another scale",
                "Give a wrapper that changes rewards or goals a compute_reward of its own.",
            )

    def has_one_goal(self) -> bool:
        """Whether several resets all give the same desired goal."""
        first, later = self._first_obs[DESIRED], (self._env.reset(seed=seed)[0][DESIRED] for seed in range(1, 9))
        return all(same for goal in later for _, same in named_leaves(map_leaves(np.array_equal, first, goal)))

    def close(self) -> None:
        self._env.close()


def check_goal_env(factory: EnvFactory) -> None:
    """Raises `ConfigError` unless goals can be swapped in this env's observations."""
    if factory.agent_spaces is not None:
        raise ConfigError(f"hindsight needs a goal env with one agent, and {factory} has many")
    space = factory.spaces.observation_space
    if not isinstance(space, gym.spaces.Dict) or not {ACHIEVED, DESIRED} <= space.spaces.keys():
        raise ConfigError(
            f"hindsight needs a goal env, whose observations are a Dict with {ACHIEVED} and {DESIRED}, "
            f"such as flowrl/BitFlip-v1; those of {factory} are {space}"
        )
    if _shapes(space[ACHIEVED]) != _shapes(space[DESIRED]):
        raise ConfigError(
            f"hindsight puts an {ACHIEVED} in place of the {DESIRED}, but in {factory} they are "
            f"{space[ACHIEVED]} and {space[DESIRED]}; give them one shape"
        )
    if factory.observe_previous:
        raise ConfigError("hindsight cannot go with observe_previous, which shows rewards for the old goal")
    if factory.only_vector:
        raise ConfigError(f"hindsight asks a single env for rewards, but {factory} comes only as a vector env")


def _shapes(space: Space) -> dict[str, tuple[int, ...] | None]:
    return {path: leaf.shape for path, leaf in leaf_spaces(space)}


class _ForManyRows:
    """Calls one of the env's functions row by row, until it has shown that it can take all rows at once."""

    def __init__(self, function: GoalFunction) -> None:
        self._function = function
        self._may_be_vectorized, self._agreed_rows = True, 0
        self._compiles = False  # JAX does so for each new number of rows, so it gets only powers of two.

    def __call__(self, achieved: Tree, desired: Tree, infos: Sequence[StepInfo]) -> Array:
        at_once = self._at_once(achieved, desired, infos) if self._may_be_vectorized else None
        if at_once is not None and self._agreed_rows >= AGREEING_ROWS:
            return at_once
        achieved, desired = map_leaves(np.copy, (achieved, desired))  # The env may write to them.
        values = [self._function(_row(achieved, row), _row(desired, row), info) for row, info in enumerate(infos)]
        singly = np.array(values, np.float64).reshape(len(infos))
        self._may_be_vectorized = at_once is not None and np.allclose(at_once, singly)
        self._agreed_rows += len(infos) if len(infos) > 1 else 0
        return singly

    def _at_once(self, achieved: Tree, desired: Tree, infos: Sequence[StepInfo]) -> Array | None:
        count = len(infos)
        rows = np.arange(1 << (count - 1).bit_length() if self._compiles else count) % count
        achieved, desired = map_leaves(lambda leaf: leaf[rows], (achieved, desired))
        try:
            values = self._function(achieved, desired, np.array(infos, object)[rows])
            self._compiles = not isinstance(values, np.ndarray | list)
            return np.asarray(values, np.float64).reshape(len(rows))[:count]
        except Exception:  # If the fault is not in taking many rows, a single call raises it again.
            return None


def _row(tree: Tree, row: int) -> Tree:
    return tree[row] if type(tree) is np.ndarray else map_leaves(operator.itemgetter(row), tree)
