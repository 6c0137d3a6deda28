"""What an env returns is held to its spaces, in every way of stepping it."""

import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from flowrl.envs import masks
from flowrl.envs.factory import EnvFactory
from flowrl.envs.layout import Layout
from flowrl.envs.masks import flatten_mask
from flowrl.envs.multi_agent import as_multi_agent
from flowrl.envs.notices import Notices
from flowrl.errors import FlowrlError, NonFiniteError
from flowrl.rollout.samplers.rows import Rows
from tests.envs.scripted import BOX, WAYS, Scripted, step_once, synchronous

BYTES = Box(0, 255, (2,), np.uint8)
NESTED = Dict(a=Tuple([Discrete(2), Box(0, 1, (2,))]))
BROKEN = [
    ({"obs": np.float32([1])}, "obs has the shape (1,), but its space needs the shape (3,)"),
    ({"obs": 0.5, "terminated": True}, "obs has the shape ()"),
    ({"first": np.zeros(2)}, "reset() returned an observation that does not fit"),
    ({"obs": None}, "obs is None"),
    ({"obs": ["1", "2", "3"]}, "needs numbers"),
    ({"obs": [1j, 0, 0]}, "needs numbers"),
    ({"obs": [0, [1, 2], 3]}, "needs numbers"),
    ({"obs": np.array([0, 1e300, 0])}, "holds 1e+300 as float64, which a cast to its space's float32"),
    ({"space": BYTES, "obs": np.array([1, 300])}, "holds 300 as int64, which a cast to its space's uint8"),
    ({"space": BYTES, "obs": [-1, 0]}, "holds -1"),
    ({"space": BYTES, "obs": np.float32([0.5, 1])}, "holds 0.5 as float32"),
    ({"space": BYTES, "obs": [np.nan, 1]}, "holds nan"),
    ({"space": Discrete(2), "obs": 0.5}, "holds 0.5"),
    ({"space": Discrete(2), "obs": 2}, "is 2, outside the range of its space, Discrete(2)"),
    ({"space": Discrete(2), "obs": -1, "truncated": True}, "is -1, outside"),
    ({"space": Discrete(2), "first": 2}, "obs from reset() is 2"),
    ({"space": MultiDiscrete([2, 5]), "obs": [2, 2]}, "is [2, 2], outside"),
    ({"space": NESTED, "obs": {}}, "obs lacks the key 'a'"),
    ({"space": NESTED, "obs": {"a": (0,)}}, "obs/a must be a tuple of 2 parts"),
    ({"space": NESTED, "obs": {"a": (0, [1])}}, "obs/a/1 has the shape (1,)"),
    ({"space": NESTED, "obs": {"a": (3, [1, 1])}}, "obs/a/0 from step()"),
    ({"reward": np.ones(2)}, "must be a single number, but it is array([1., 1.])"),
    ({"reward": None}, "must be a single number, but it is None"),
    ({"reward": "1"}, "must be a single number"),
    ({"terminated": "False"}, "terminated from step() must be a bool, but it is 'False'"),
    ({"truncated": 0.5}, "truncated from step() must be a bool"),
    ({"terminated": np.array([True, False])}, "terminated from step() must be a bool"),
]


@pytest.mark.parametrize("way", WAYS)
def test_a_value_that_would_be_changed_is_refused_by_name(way):
    for parts, message in BROKEN:
        with pytest.raises(FlowrlError, match=f"(Scripted\\w*|make): .*{re.escape(message)}"):
            WAYS[way](**parts)


@pytest.mark.parametrize("way", WAYS)
def test_a_value_in_another_form_keeps_its_value(way, caplog):
    for space, obs in [
        (BOX, np.array([0.1, 5, -5])),
        (BOX, [1, 2, 3]),
        (BOX, np.array([1, 2.5, 3], object)),
        (BOX, np.float32([[1, 2, 3]])),
        (Box(0, 1, (1,)), 0.5),
        (BYTES, [255.0, 0.0]),
        (Discrete(2), True),
        (Discrete(2), 1.0),
    ]:
        np.testing.assert_allclose(np.ravel(WAYS[way](space=space, obs=obs)[0]).astype(float), np.ravel(obs).tolist())
    for reward in (np.full(1, 2.0), [2], np.array(2), np.float16(2)):
        assert WAYS[way](reward=reward)[1] == 2
    for flag in (1, 1.0, np.True_, np.array([True])):
        assert WAYS[way](terminated=flag, truncated=0)[2:] == (True, False)
    assert not caplog.records


@pytest.mark.parametrize("way", WAYS)
def test_a_fault_that_does_not_harm_training_is_warned_of_once(way, caplog):
    for parts, message in [
        ({"space": Dict(a=Discrete(2)), "obs": {"a": 1, "b": 2}}, "keys that its space lacks: b"),
        ({"space": Discrete(2), "obs": 2, "terminated": True}, "is 2, outside"),
        ({"space": MultiBinary(2), "obs": [-1, 1]}, "is [-1, 1], outside"),
        ({"truncated": None}, "truncated from step() must be a bool, but it is None"),
        ({"terminated": 2}, "It counts as True"),
        ({"terminated": []}, "It counts as False"),
    ]:
        caplog.clear()
        WAYS[way](**parts)
        assert [message in text for text in caplog.messages] == [True]


class Native(gym.vector.VectorEnv):
    single_action_space = Discrete(2)

    def __init__(self, num_envs, space=BOX, mode="NextStep", **parts):
        self.num_envs, self.single_observation_space, self.parts = num_envs, space, parts
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode(mode)}
        self.zeros = Layout(space).zeros(num_envs)

    def reset(self, *, seed=None, options=None):
        return self.zeros, {}

    def step(self, actions):
        no = np.zeros(self.num_envs, bool)
        usual = {"obs": self.zeros, "reward": np.zeros(self.num_envs), "terminated": no, "truncated": no, "info": {}}
        return tuple(self.parts.get(name, value) for name, value in usual.items())


def test_a_native_vector_env_may_not_give_one_value_for_all_its_envs():
    ends = {"mode": "SameStep", "truncated": np.ones(2, bool)}
    for parts, message in [
        ({"obs": np.zeros(3)}, "obs has the shape (3,), but its space needs the shape (2, 3)"),
        ({"space": Discrete(2), "obs": np.array([0, 7])}, "is 7, outside"),
        ({"reward": 1.0}, "one number for each env"),
        ({"terminated": np.array([True])}, "terminated from step() must have the shape (2,)"),
        ({"terminated": np.array([0, 0.5])}, "must be a bool, but it is 0.5"),
        (ends, "needs info['final_obs']"),
        ({**ends, "info": {"final_obs": np.zeros((2, 1))}}, "final_obs has the shape (1,)"),
    ]:
        with pytest.raises(FlowrlError, match=f"Native: .*{re.escape(message)}"):
            step_once(Native, **parts)
    with pytest.raises(FlowrlError, match="one number for each env"):
        step_once(Native, count=4, reward=np.ones((2, 2)))
    assert step_once(Native, reward=np.ones((2, 1)), terminated=[1, 0], truncated=False)[1:] == (1, True, False)


class Old(Scripted):
    def step(self, action):
        return np.zeros(3), 0.0, False, {}


@pytest.mark.parametrize("maker", [Old, lambda: gym.wrappers.TimeLimit(Old(), 9), synchronous("NextStep", Old)])
def test_a_step_of_four_values_is_explained_through_any_wrapper(maker):
    with pytest.raises(FlowrlError, match=r"step\(\) must return \(observation, .*old Gym API"):
        step_once(maker)


def test_an_envs_own_failure_to_unpack_is_not_blamed_on_the_old_api():
    class Buggy(Scripted):
        def step(self, action):
            _x, _y, _vx, _vy, _angle = range(4)

    with pytest.raises(ValueError, match=r"^not enough values to unpack"):
        step_once(Buggy)


def test_a_mask_of_counts_allows_what_is_not_0_and_warns_once(caplog):
    masks._warn_of_counts.cache_clear()
    assert flatten_mask([3, 0, 1]).tolist() == flatten_mask([2.0, 0.0, 1.0]).tolist() == [True, False, True]
    assert ["only 0 and 1" in text for text in caplog.messages] == [True]
    with pytest.raises(FlowrlError, match="only 0 and 1"):
        flatten_mask([0, 1, 2], strict=True)


def test_a_mask_of_logits_or_probabilities_is_refused():
    for mask in ([0, -1], [0, np.inf], [0.0, -np.inf], [0.5, 1], [np.nan, 1]):
        with pytest.raises(FlowrlError, match="only 0 and 1"):
            flatten_mask(mask)
    assert flatten_mask([-0.0, 1.0]).tolist() == [False, True]


def test_a_reward_that_float32_cannot_hold_is_refused():
    rows = Rows(1, Layout(BOX), Layout(BOX).zeros(1), None, np.ones(1, bool))
    rows.reward[0] = 1e39
    with pytest.raises(NonFiniteError, match=r"returned 1e\+39 in 'reward'"):
        rows.check_finite(0, 0)


def test_copies_with_other_spaces_are_warned_of(caplog):
    factory = EnvFactory(lambda env_index: Scripted(Discrete(2 + env_index)))
    _ = factory.spaces
    factory.make(3).close()
    assert ["Discrete(3)" in text for text in caplog.messages] == [True]


class Duel:
    """Three moves pay their mover 10. With the fourth, `a` wins 1 from `b`."""

    def __init__(self, clears=True, zeroes=True):
        self.clears, self.zeroes = clears, zeroes

    def reset(self, seed=None):
        self.agents, self.moves = ["a", "b"], 0
        self.rewards, self.sums = {"a": 0, "b": 0}, {"a": 0, "b": 0}

    @property
    def agent_selection(self):
        return "ab"[self.moves % 2]

    def last(self):
        return 0, self.sums[self.agent_selection], self.moves >= 4, False, {}

    def step(self, action):
        mover = self.agent_selection
        self.sums[mover] *= not self.zeroes
        if action is None:
            self.agents.remove(mover)
            self.rewards = {agent: 0 if self.clears else self.rewards[agent] for agent in self.agents}
        else:
            self.rewards = {"a": 1, "b": -1} if self.moves == 3 else {"a": 0, "b": 0, mover: 10}
        self.moves += 1
        for agent, reward in self.rewards.items():
            self.sums[agent] += reward


@pytest.mark.parametrize(
    ("options", "returns", "warning"),
    [({}, [21, 9], None), ({"clears": False}, [21, 9], "counts it once"), ({"zeroes": False}, [31, 19], "last()'s")],
)
def test_a_turn_based_env_that_pays_a_reward_twice_is_noticed(options, returns, warning, caplog):
    env = as_multi_agent(Duel(**options), Notices("Duel"))
    steps = env.reset(0)
    while not env.over:
        steps += env.step({"a": 0, "b": 0})
    assert [sum(step.reward for step in steps if step.agent == agent) for agent in "ab"] == returns
    assert [warning in text for text in caplog.messages] == [True] * bool(warning)
