"""State that copies of an env could share, or that wrappers and methods keep out of sight."""

import contextlib
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

from flowrl.envs.check.single_agent import SingleAgentCheck
from flowrl.envs.factory import EnvFactory
from flowrl.envs.remote.multi_agent_host import MultiAgentEnvHost
from flowrl.errors import ConfigError
from tests.envs.scripted import Scripted, ScriptedParallel, ScriptedTurns, hosted, step_once, synchronous
from tests.envs.validation.test_contract import Native


def checked(maker):
    check = SingleAgentCheck(EnvFactory(maker))
    check.play(episodes=1, max_episode_steps=2, max_s=60)
    return check


def test_one_instance_serves_one_copy_at_a_time():
    one = Scripted()
    for maker in (lambda: one, lambda: wrappers.TimeLimit(one, 5), synchronous("NextStep", lambda: one)):
        factory = EnvFactory(maker)
        with pytest.raises(ConfigError, match="same env instance"):
            factory.make(2)
        with contextlib.closing(factory.make(1)), pytest.raises(ConfigError, match="same env instance"):
            factory.make(1)  # As an evaluation worker in the same process would.
        factory.make(1).close()
        assert checked(maker).faults["instance"].is_error


def test_one_instance_of_an_env_with_many_agents_is_refused_too():
    one = ScriptedParallel()
    factory = EnvFactory(lambda: one)
    with (
        contextlib.closing(MultiAgentEnvHost(factory, (), "envs", 0, 0, 0)),
        pytest.raises(ConfigError, match="same env"),
    ):
        MultiAgentEnvHost(factory, (), "envs", 0, 1, 0)


def test_each_copy_gets_arguments_of_its_own(caplog):
    table, got = np.zeros(3), []
    table.flags.writeable = False
    kwargs = {"level": {"walls": []}, "table": table, "rng": np.random.default_rng(0), "lock": threading.Lock()}
    factory = EnvFactory(lambda **own: got.append(own) or Scripted(), kwargs=kwargs)
    factory.make(3).close()
    got[0]["level"]["walls"].append(1)
    assert got[1]["level"] == factory.kwargs["level"] == {"walls": []}
    assert got[1]["table"] is table
    assert len({own["rng"].random() for own in got}) == 3
    assert ["'lock' cannot be copied" in text for text in caplog.messages] == [True]


def arguments_of_three(**kwargs):
    got = []
    EnvFactory(lambda **own: got.append(own) or Scripted(), kwargs=kwargs).make(3).close()
    return got


class Holder:
    def __init__(self, held):
        self.held = held

    def get(self):
        return self.held


@pytest.mark.parametrize(
    "rng",
    [
        np.random.default_rng(0),
        np.random.RandomState(0),
        np.random.random.__self__,
        random.Random(0),
        random.SystemRandom(),
    ],
)
def test_copies_draw_different_numbers_from_a_generator_inside_an_argument(rng):
    assert len({own["levels"].held[0].random() for own in arguments_of_three(levels=Holder([rng]))}) == 3


def test_a_callback_is_shared_unless_its_owner_is_an_argument_too():
    recorder, level = Holder([]), Holder([])
    own = arguments_of_three(callback=recorder.get, read=level.get, level=level)[1]
    assert own["callback"]() is recorder.held
    assert own["read"]() is own["level"].held is not level.held


def test_a_method_of_an_argument_that_cannot_be_copied_still_works():
    simulator = Holder(threading.Lock())
    assert arguments_of_three(simulator=simulator, read=simulator.get)[1]["read"]() is simulator.held


def test_a_large_array_is_shared_with_a_warning(caplog):
    table = np.zeros(2_000_000)
    assert arguments_of_three(data=Holder(table))[1]["data"].held is table
    assert ["16 MB" in text and "flags.writeable = False" in text for text in caplog.messages] == [True]


class Locking(gym.Wrapper):
    def __init__(self, env, lock):
        super().__init__(env)
        lock.acquire()


def test_a_registered_wrapper_may_take_what_cannot_be_copied(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(wrappers, "Locking", Locking, raising=False)
    wrapper = gym.envs.registration.WrapperSpec("Locking", "gymnasium.wrappers:Locking", {"lock": lock})
    EnvFactory(gym.envs.registration.EnvSpec("Locked-v0", Scripted, additional_wrappers=(wrapper,))).make(1).close()
    assert lock.locked()


def in_vector(wrapper, *arguments):
    return lambda num_envs: wrapper(synchronous("NextStep")(num_envs), *arguments)


@pytest.mark.parametrize(
    ("maker", "wrapper", "setting"),
    [
        (lambda: wrappers.TimeLimit(wrappers.NormalizeObservation(Scripted()), 5), "NormalizeObs", "normalize_obs"),
        (lambda: wrappers.NormalizeReward(Scripted()), "NormalizeReward", "normalize_rewards"),
        (lambda: wrappers.ClipReward(Scripted(), -1, 1), "ClipReward", "clip_rewards"),
        (lambda: wrappers.TransformReward(Scripted(), abs), "TransformReward", "normalize_rewards"),
        (in_vector(wrappers.vector.NormalizeObservation), "NormalizeObservation", "normalize_obs"),
        (in_vector(wrappers.vector.NormalizeReward), "NormalizeReward", "normalize_rewards"),
        (in_vector(wrappers.vector.ClipReward, -1, 1), "ClipReward", "clip_rewards"),
        (synchronous("NextStep", lambda: wrappers.NormalizeReward(Scripted())), "NormalizeReward", "normalize_rewards"),
    ],
)
def test_a_wrapper_that_normalizes_or_rescales_is_named_once_with_flowrls_setting(maker, wrapper, setting, caplog):
    factory = EnvFactory(maker)
    _ = factory.spaces
    factory.make(2).close()
    assert [wrapper in text and setting in text for text in caplog.messages] == [True]
    assert any(wrapper in fault.problem and not fault.is_error for fault in checked(maker).faults.values())


@pytest.mark.parametrize(
    ("attributes", "running"),
    [
        ({"stats": wrappers.utils.RunningMeanStd()}, True),
        ({"mean": 0, "count": 0}, True),
        ({"mean": 2, "std": 1}, False),
    ],
)
def test_running_statistics_are_told_from_fixed_ones(attributes, running, caplog):
    wrapper = gym.Wrapper(Scripted())
    vars(wrapper).update(attributes)
    EnvFactory(lambda: wrapper).make(1).close()
    assert ("keeps running statistics" in caplog.text) == running


def test_other_wrappers_pass_in_silence(caplog):
    EnvFactory(lambda: wrappers.RecordEpisodeStatistics(wrappers.FrameStackObservation(Scripted(), 2))).make(1).close()
    assert not caplog.records


class Alternating(Scripted):
    """Allows the action `steps % 2`. It has no mask once it has terminated, after three steps."""

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return super().reset()

    def step(self, action):
        self.steps += 1
        return np.zeros(3, np.float32), 0.0, self.steps == 3, False, {}

    def action_masks(self):
        assert self.steps < 3
        return [self.steps % 2 == 0, self.steps % 2 == 1]


class AlternatingNative(Native):
    steps = 0

    def step(self, actions):
        self.steps += 1
        return super().step(actions)

    def action_masks(self):
        return np.tile(np.arange(2) == self.steps % 2, (self.num_envs, 1))


@pytest.mark.parametrize(
    "maker",
    [
        Alternating,
        lambda: wrappers.TimeLimit(Alternating(), 9),
        gym.envs.registration.EnvSpec("Alternating-v0", Alternating, vector_entry_point=Native),
        *(synchronous(mode, Alternating) for mode in gym.vector.AutoresetMode),
        AlternatingNative,
    ],
)
def test_an_action_masks_method_gives_the_masks(maker):
    with contextlib.closing(EnvFactory(maker).make(2)) as env:
        obs, allowed = env.layout.zeros(2), []
        env.reset(0, obs)
        for _ in range(3):
            allowed.append(env.masks.current[1].tolist())
            env.step(np.zeros(2, int), obs)
    assert allowed == [[True, False], [False, True], [True, False]]
    assert checked(maker).mask_sources == {"action_masks()"}


def test_a_synchronous_vector_env_still_reaches_the_attributes_of_its_envs():
    class Reaching(gym.vector.SyncVectorEnv):
        def action_masks(self):
            self.envs[1].steps = 1
            return np.stack([env.action_masks() for env in self.envs])

    vector = Reaching([Alternating] * 2)
    with contextlib.closing(EnvFactory(lambda num_envs: vector).make(2)) as env:
        env.reset(0, env.layout.zeros(2))
    assert [one.unwrapped.steps for one in vector.envs] == [one.steps for one in vector.envs] == [0, 1]


@pytest.mark.parametrize("kind", [ScriptedParallel, ScriptedTurns])
@pytest.mark.parametrize("method", [lambda self, agent: [0, 1], lambda self: [0, 1], lambda self: {"only": [0, 1]}])
def test_an_action_masks_method_gives_each_agents_mask(kind, method):
    (step,), *_ = hosted(MultiAgentEnvHost, type("Masked", (kind,), {"action_masks": method}), {"only": 1})
    assert step.mask.tolist() == [False, True]


def test_an_action_masks_method_for_other_actions_is_named_and_not_used(caplog):
    factory = EnvFactory(lambda: wrappers.TransformAction(Alternating(), lambda action: 0, gym.spaces.Discrete(5)))
    with contextlib.closing(factory.make(2)) as env:
        env.reset(0, env.layout.zeros(2))
    assert env.masks.current is None
    assert ["action_masks is not used" in text for text in caplog.messages] == [True]


@pytest.mark.slow
def test_masks_and_wrappers_are_found_in_the_processes_of_an_async_vector_env(caplog):
    def make(num_envs):
        return gym.vector.AsyncVectorEnv([lambda: wrappers.NormalizeObservation(Alternating())] * num_envs)

    with contextlib.closing(EnvFactory(make).make(2)) as env:
        env.reset(0, env.layout.zeros(2))
    assert env.masks.current.tolist() == [[True, False]] * 2
    assert ["normalize_obs" in text for text in caplog.messages] == [True]


@pytest.mark.slow
def test_an_async_vector_env_is_not_asked_for_the_mask_of_an_env_that_has_terminated():
    def make(num_envs):
        return gym.vector.AsyncVectorEnv([Alternating, lambda: wrappers.TimeLimit(Alternating(), 1)])

    with contextlib.closing(EnvFactory(make).make(2)) as env:
        env.reset(0, obs := env.layout.zeros(2))
        for _ in range(3):
            _, terminated, _ = env.step(np.zeros(2, int), obs)
    assert (terminated.tolist(), env.masks.current.tolist()) == ([True, False], [[True, True], [False, True]])


def test_an_action_masks_array_that_reset_sets_is_named(caplog):
    class Setting(Scripted):
        def reset(self, *, seed=None, options=None):
            self.action_masks = np.array([1, 0])
            return super().reset()

    step_once(Setting)
    assert ["action_masks is not used" in text for text in caplog.messages] == [True]
