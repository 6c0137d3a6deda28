"""The built-in networks and plans on nested spaces, masks and pixels."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import flowrl
import flowrl_plans
from tests.plans.toys import CONFIGS, make_plan


class OneStep(gym.Env):
    """Shows a bit, and pays 1 for the answer to it. It refuses actions that are outside its space."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return self.observe(), self.info()

    def step(self, action):
        assert action in self.action_space, action
        return self.observe(), float(self.pay(action)), True, False, {}

    def info(self):
        return {}


class Nested(OneStep):
    observation_space = Dict(
        noise=Box(-5, 5, (2, 2)), hidden=Tuple([MultiBinary(2), Dict(bit=MultiDiscrete([2, 3], start=[-1, 5]))])
    )
    action_space = Dict(
        pick=Discrete(3, start=-1), rest=Tuple([MultiBinary(1), MultiDiscrete([2], start=[7]), Box(300, 500, (1,))])
    )

    def observe(self):
        hidden = (np.ones(2, np.int8), {"bit": np.array([self.bit - 1, 6])})
        return {"hidden": hidden, "noise": self.np_random.uniform(-5, 5, (2, 2)).astype(np.float32)}

    def pay(self, action):
        flag, gear, turn = action["rest"]
        return np.mean([action["pick"] + 1 == self.bit, flag[0] == self.bit, gear[0] - 7 == self.bit, turn[0] > 400])


class NestedBoxes(Nested):
    action_space = Dict(left=Box(300, 500, (1,)), right=Box(-1, 0, (1, 1)))

    def pay(self, action):
        return np.mean([(action["left"][0] > 400) == self.bit, action["right"][0, 0] > -0.5])


class MaskInInfo(OneStep):
    """The action that would pay most is not allowed. The other two are told apart by the bit."""

    observation_space = Discrete(2, start=3)
    action_space = Discrete(3, start=-1)

    def observe(self):
        return 3 + self.bit

    def info(self):
        return {"action_mask": np.array([0, 1, 1], np.int8)}

    def pay(self, action):
        assert action != -1, "a masked action"
        return action == self.bit


class MaskInObservation(MaskInInfo):
    observation_space = Dict(observation=Discrete(2), action_mask=MultiBinary(3))

    def observe(self):
        return {"observation": self.bit, **super().info()}

    def info(self):
        return {}


class Pixels(OneStep):
    """A bright square lies somewhere in the left or the right half of a noisy image."""

    observation_space = Box(0, 255, (2, 16, 16), np.uint8)
    action_space = Discrete(2)

    def observe(self):
        image = self.np_random.integers(40, size=self.observation_space.shape, dtype=np.uint8)
        half = image.shape[-1] // 2
        row, column = self.np_random.integers([2 * half - 4, half - 4])
        image[:, row : row + 4, half * self.bit + column :][:, :, :4] = 255
        return image

    def pay(self, action):
        return action == self.bit


class LargerPixels(Pixels):
    """Large enough for the Nature CNN."""

    observation_space = Box(0, 255, (2, 36, 36), np.uint8)


def mean_reward(policy, env):
    rewards = []
    for seed in range(50):
        policy.reset()
        obs, info = env.reset(seed=seed)
        rewards.append(env.step(policy.act(obs, mask=info.get("action_mask")))[1])
    return np.mean(rewards)


CNN = {"hidden_sizes": (), "learning_rate": 5e-4, "envs_per_worker": 4}
SMALL_NETWORK = {"hidden_sizes": (16,), "learning_rate": 0.01}


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("ppo", Nested, {**SMALL_NETWORK, "normalize_obs": True}),
        pytest.param(
            "sac",
            NestedBoxes,
            {**SMALL_NETWORK, "temperature": 0.05, "batch_size": 64, "rows_per_env_step": 8},
            marks=pytest.mark.slow,
        ),
        ("impala", MaskInInfo, SMALL_NETWORK),
        pytest.param("a3c", MaskInObservation, SMALL_NETWORK, marks=pytest.mark.slow),
        pytest.param("dqn", MaskInInfo, SMALL_NETWORK, marks=pytest.mark.slow),
        ("apex", MaskInObservation, SMALL_NETWORK),
        pytest.param("sac", MaskInInfo, SMALL_NETWORK, marks=pytest.mark.slow),
        pytest.param("r2d2", MaskInInfo, {**SMALL_NETWORK, "memory_size": 4}, marks=pytest.mark.slow),
        pytest.param("appo", Nested, SMALL_NETWORK, marks=pytest.mark.slow),
        pytest.param("a2c", Pixels, CNN, marks=pytest.mark.slow),
        *[pytest.param(name, LargerPixels, CNN, marks=pytest.mark.slow) for name in ("ppo", "dqn")],
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
def test_a_plan_learns_the_answer_and_its_exported_policy_gives_it(name, env, settings, tmp_path):
    plan = make_plan(name, env=env, **{"envs_per_worker": 16, **settings})
    dtypes = set()
    pixels = issubclass(env, Pixels)
    if pixels:
        plan |= flowrl.Tap(lambda result: dtypes.add(result.batch.obs.dtype.name))
    flowrl.train(plan, stop_updates=100 if name == "a2c" else 300, run_dir=tmp_path, progress=False)
    assert mean_reward(flowrl.load_policy(tmp_path), env()) >= 0.95
    assert dtypes == ({"uint8"} if pixels else set())


SMALL_ROUNDS = {"envs_per_worker": 4, "fragment_length": 16}
SMALL_REPLAY = {"capacity": 10_000, "warmup_rows": 500, "batch_size": 64, "rows_per_env_step": 8}
ATARI_SIZES = {
    "ppo": SMALL_ROUNDS,
    "appo": {**SMALL_ROUNDS, "batch_rows": 64},
    "impala": {**SMALL_ROUNDS, "batch_rows": 64},
    "pqn": {**SMALL_ROUNDS, "minibatches": 2},
    "dqn": SMALL_REPLAY,
    "apex": SMALL_REPLAY,
    "r2d2": {**SMALL_REPLAY, "fragment_length": 8, "burn_in": 4},
}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ATARI_SIZES)
def test_an_atari_preset_with_smaller_batches_learns_what_only_the_image_shows(name, tmp_path):
    settings = flowrl.load_preset(f"{name}-atari") | ATARI_SIZES[name] | {"env": LargerPixels, "executor": "inline"}
    plan = getattr(flowrl_plans, name)(CONFIGS[name](**settings))
    flowrl.train(plan, stop_updates=500, run_dir=tmp_path, progress=False)
    assert mean_reward(flowrl.load_policy(tmp_path), LargerPixels()) >= 0.95


def test_pixels_reach_the_learner_as_bytes_and_the_exported_policy_takes_them(tmp_path):
    dtypes = set()
    plan = make_plan("a2c", env=Pixels, **CNN) | flowrl.Tap(lambda result: dtypes.add(result.batch.obs.dtype.name))
    flowrl.train(plan, stop_updates=2, run_dir=tmp_path, progress=False)
    assert dtypes == {"uint8"}
    assert flowrl.load_policy(tmp_path).act(Pixels().reset(seed=0)[0]) in Pixels.action_space
