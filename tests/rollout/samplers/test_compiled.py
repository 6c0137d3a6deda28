"""The compiled sampler against the same envs in Python, and against known values."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from flowrl import EnvFactory, Outputs, Policy, RolloutWorkers
from flowrl.envs.previous import Previous
from flowrl.policies.encoding.actions import ActionDecoder
from flowrl.rollout.samplers.compiled.actions import as_previous, decode
from flowrl.testing.batches import check_batch
from tests.envs.compiled.toys import Counter, Keys, changed
from tests.plans import toys
from tests.plans.toys import Linear, compilations, same
from tests.rollout.harness import Greedy, episodes_of, sample


def workers_of(env, network=Linear, exploration=None, *, envs=2, **options):
    policy = Policy(env, network, exploration=exploration or Greedy())
    return RolloutWorkers(env, policy, envs_per_worker=envs, executor="inline", **options)


def made_by(env, count=1, length=8, *arguments, **options):
    with workers_of(env, *arguments, **options) as workers:
        return sample(workers, count, length)


class PythonCounter(toys.Counter):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"cost": 10 * self.obs[0]}


class CountingFromSeven(nnx.Module):
    """Takes the actions 0 and 1 in turn, by its memory."""

    def __init__(self, observation_space, action_space, rngs):
        self.unused = nnx.Param(jnp.zeros(()))

    def initial_state(self):
        return jnp.float32(7)

    def __call__(self, inputs):
        return Outputs(flowrl.Categorical(jax.nn.one_hot(inputs.state.astype(int) % 2, 2)), state=inputs.state + 1)


@pytest.mark.parametrize(("length", "limit"), [(3, None), (9, 5), (5, 5)], ids=["ends", "is cut off", "both"])
def test_a_counter_gives_the_same_rows_and_episodes_as_in_python(length, limit):
    def in_python():
        return gym.wrappers.TimeLimit(PythonCounter(length), limit or 100)

    def run(env, **options):
        factory = EnvFactory(env, observe_previous=True, info_fields=["cost"], **options)
        return made_by(factory, 3, 7, CountingFromSeven, info_keys=["cost"])

    kwargs = {"length": float(length), "max_episode_steps": limit}
    expected, steps = run(in_python), min(length, limit or length)
    for fragments in (run(Counter, kwargs=kwargs), run(Counter, kwargs=kwargs, native_vector=False)):
        assert episodes_of(fragments) == episodes_of(expected)
        for one, other in zip(fragments, expected, strict=True):
            check_batch(batch := one.batch)
            assert same(dict(batch.fields), dict(other.batch.fields))
            assert (batch.origins, one.env_steps) == (other.batch.origins, other.env_steps)
            assert_array_equal(batch.state[batch.valid], 7 + batch.obs["obs"][:-1][batch.valid, 0])
    assert {episode[:2] for episode in episodes_of(expected)} == {(steps * (steps + 1) / 2, steps)}
    assert episodes_of(expected)[0].info == {"cost": 10 * steps}


def test_rewards_with_an_axis_of_their_own_get_one_axis_for_envs():
    env = changed(lambda env, state, obs, reward, ended, info: (state, obs, reward[None], ended[None], info))
    (made,) = made_by(env, length=5, envs=3)
    assert made.batch.reward.tolist() == [[step] * 3 for step in range(1, 6)]
    assert [episode.total_reward for episode in made.episodes] == [15] * 3


def keys_plan(batches, *, seed=0, executor="inline", **kwargs):
    env = EnvFactory(Keys, kwargs=kwargs)
    policy = Policy(env, Linear)
    workers = RolloutWorkers(env, policy, num_workers=2, envs_per_worker=16, executor=executor, seed=seed)
    learner = flowrl.Learner(policy, flowrl.PPOLoss(), optax.sgd(0.0), prepare=flowrl.GAE())
    rollouts = flowrl.ParallelRollouts(workers, fragment_length=6) | flowrl.SyncGather() | flowrl.Tap(batches.append)
    trained = rollouts | flowrl.ConcatBatches(rows=192) | flowrl.TrainOneStep(learner)
    return trained | flowrl.BroadcastWeights(learner, workers)


def keys_in(batches):
    """Every key that an env was given. A fragment's first observation repeats the last, unless the envs began there."""
    return np.concatenate([batch.obs[bool(batch.origins[0].first_row) :].reshape(-1, 2) for batch in batches])


def test_no_key_is_used_twice_among_workers_seeds_and_resumes_and_new_kwargs_arrive(tmp_path):
    first, resumed, again, other = [], [], [], []
    with flowrl.start(keys_plan(first), run_dir=tmp_path) as run:
        next(run), next(run)
        run.save()
    with flowrl.start(keys_plan(resumed, pay=2.0), run_dir=tmp_path, resume=True) as run:
        next(run), next(run)
    list(keys_plan(again) | flowrl.Take(2)), list(keys_plan(other, seed=1) | flowrl.Take(2))
    keys = keys_in(first + resumed + other)
    assert len(np.unique(keys, axis=0)) == len(keys) >= 3 * 32 * 13
    assert len(np.unique(np.concatenate([batch.action.T for batch in first[:2]]), axis=0)) > 16
    assert all(same(dict(one.fields), dict(two.fields)) for one, two in zip(first[:4], again[:4], strict=True))
    assert [set(batches[-1].reward[batches[-1].valid]) for batches in (first, resumed)] == [{1}, {2}]


@pytest.mark.slow
def test_ray_workers_make_the_same_fragments(ray):
    inline, on_ray = [], []
    list(keys_plan(inline) | flowrl.Take(2)), list(keys_plan(on_ray, executor=ray) | flowrl.Take(2))
    assert all(same(dict(one.fields), dict(two.fields)) for one, two in zip(inline[:4], on_ray[:4], strict=True))


def test_floats_and_the_time_limit_change_with_no_compilation_and_other_attributes_with_one():
    scaled = changed(lambda env, state, obs, reward, *rest: (state, obs, reward * env.scale, *rest), scale=1)
    with workers_of(EnvFactory(scaled, kwargs={"max_episode_steps": 9})) as workers:
        sample(workers, 2, 6)
        with compilations() as compiled:
            workers.set_env_params(length=3)
            assert {episode.length for episode in episodes_of(sample(workers, 3, 6)[1:])} == {3}
            workers.set_env_params(max_episode_steps=2)
            assert {episode.length for episode in episodes_of(sample(workers, 3, 6)[1:])} == {2}
        assert compiled == []
        workers.set_env_params(scale=10)
        assert {episode.total_reward for episode in episodes_of(sample(workers, 3, 6)[1:])} == {30}


class Masked(flowrl.JaxEnv):
    """Observes the action that it got, of which -1 is never allowed. Its last observation allows none."""

    observation_space = Dict(got=Discrete(3, start=-1), action_mask=MultiBinary(3))
    action_space = Discrete(3, start=-1)
    stuck_at = 4

    def reset(self, key):
        return 0, {"got": 0, "action_mask": [0, 1, 1]}

    def step(self, key, state, action):
        mask = jnp.array([0, 1, 1]) * (state + 1 < self.stuck_at)
        return state + 1, {"action_mask": mask, "got": action}, 0.0, state == 3, {}


class Prefers(nnx.Module):
    def __init__(self, observation_space, action_space, rngs):
        self.q = nnx.Param(jnp.array([100.0, 1.0, 2.0]))

    def __call__(self, inputs):
        q = jnp.broadcast_to(self.q[...], (len(inputs.obs["got"]), 3))
        return Outputs(flowrl.Categorical(q), q=q)


def test_random_exploration_keeps_to_the_mask_and_to_the_spaces_start():
    batch = made_by(Masked, 1, 40, Prefers, flowrl.EpsilonGreedy(start=1.0))[0].batch
    assert set(batch.obs["got"][1:][batch.valid]) == {0, 1}
    assert_array_equal(batch.obs["got"][1:][batch.valid], batch.action[batch.valid] - 1)


def nan_at_seven(field):
    def step(env, state, obs, reward, ended, info):
        spoil = jnp.where(state[0] == 7, jnp.nan, 1.0)
        values = {"obs": obs, "reward": reward, "cost": info["cost"]}
        values[field] *= spoil
        return state, values["obs"], values["reward"], ended, {"cost": values["cost"]}

    return EnvFactory(changed(step), kwargs={"length": 20.0}, info_fields=["cost"])


def shifted(env, state, obs, *rest):
    return state, {**obs, "got": obs["got"] + 5 * (state == 2)}, *rest


@pytest.mark.parametrize(
    ("env", "network", "message"),
    [
        *(
            (nan_at_seven(name), Linear, f"env 0 returned nan in '{name}' at step 7")
            for name in ("obs", "reward", "cost")
        ),
        (changed(base=Masked, stuck_at=2), Prefers, "the action_mask of env 0 allows no action at step 2"),
        (changed(shifted, base=Masked), Prefers, "env 0 returned 6 in 'obs/got' at step 2 .* outside its space"),
    ],
)
def test_a_value_that_cannot_be_trained_on_is_named_with_its_env_and_step(env, network, message):
    with pytest.raises(flowrl.FlowrlError, match=f"Changed: {message}"):
        made_by(env, 2, 4, network)


def test_what_an_env_gives_after_its_end_is_never_seen():
    def step(env, state, obs, reward, ended, info):
        spoil = jnp.where(state[0] > state[1], jnp.nan, 1.0)
        return state * spoil, obs * spoil, reward * spoil, ended, info

    assert {episode[:2] for episode in episodes_of(made_by(changed(step), length=12))} == {(15, 5)}


def test_noise_that_lingers_runs_on_across_fragments_and_begins_anew_with_each_episode():
    env = EnvFactory(changed(action_space=Box(-1, 1, (1,))), kwargs={"length": 3.0})
    noise = flowrl.OrnsteinUhlenbeckNoise(std=0.01, theta=0.0)  # A random walk, whose variance counts its steps.
    actions = np.concatenate([one.batch.action for one in made_by(env, 4, 2, Linear, noise, envs=4000)])
    assert_allclose((actions[[0, 1, 2, 4, 5, 6], :, 0] / 0.01).var(axis=1), [1, 2, 3, 1, 2, 3], rtol=0.1)


@pytest.mark.parametrize(
    "space",
    [
        Box(300, 500, (1,)),
        Box(-np.inf, np.inf, (2, 2), np.float64),
        Box(0, 10, (), np.int64),
        Dict(
            z=Discrete(3, start=-1), a=Tuple([MultiBinary(2), Box(-1, 0, (1, 2)), MultiDiscrete([2, 2], start=[7, 0])])
        ),
    ],
)
def test_actions_are_decoded_as_on_the_host(space):
    decoder, rng = ActionDecoder(space), np.random.default_rng(0)
    parts = rng.integers(2, size=(9, len(decoder.choices))), rng.normal(0, 1.5, (9, decoder.continuous))
    actions = np.concatenate(parts, axis=1, dtype=np.float32)
    found = jax.jit(lambda actions: (given := decode(space, actions), as_previous(space, given)))(actions)
    expected = decoder.decode(actions), Previous(space, space).encode(decoder.decode(actions))
    jax.tree.map(lambda one, other: assert_allclose(one, other, 1e-5, 1e-6), found, expected)
    assert jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype.kind), found) == jax.tree.map(
        lambda leaf: (leaf.shape, leaf.dtype.kind), expected
    )


def in_bytes(step=lambda state: 0, reset=lambda env: 0, ended=lambda state: state[0] == state[1], space=None):
    """A counter whose observations are int32, in a narrower space."""
    return changed(
        lambda env, state, obs, reward, _, info: (state, jnp.int32(step(state))[None], reward, ended(state), info),
        lambda env, state, obs: (state, jnp.int32(reset(env))[None]),
        observation_space=space or Box(0, 255, (1,), np.uint8),
    )


CHANGED_BY_A_CAST = {
    r"step\(\) returned 300 as int32 in 'obs', but a cast to its space's uint8 .* Box": in_bytes(lambda s: 100 * s[0]),
    r"reset\(\) returned -256 as int32 in 'obs', .* MultiDiscrete": in_bytes(
        reset=lambda env: -256, space=MultiDiscrete([4], np.int8)
    ),
    r"step\(\) returned nan as float32 in 'terminated', but it must be a bool": in_bytes(
        ended=lambda state: jnp.where(state[0] == 3, jnp.nan, 0.0)
    ),
}


@pytest.mark.parametrize("message", CHANGED_BY_A_CAST)
def test_a_value_that_a_cast_would_change_is_an_error_in_training_and_step_by_step(message):
    where = "at step 3 " if message.startswith("step") else ""
    with pytest.raises(flowrl.FlowrlError, match=f"Changed: in env 0 {where}of worker 0, {message}"):
        made_by(CHANGED_BY_A_CAST[message])
    view = EnvFactory(CHANGED_BY_A_CAST[message]).make_single(0, 0)
    with pytest.raises(flowrl.FlowrlError, match=f"Changed: {message}"):
        _ = view.reset(seed=0), [view.step(0) for _ in range(3)]


def test_casts_are_watched_in_later_resets_but_not_after_an_end():
    env = in_bytes(lambda s: 51 * s[0], lambda env: 50 * env.length, lambda s: (s[0] - 4).clip(0) ** 2)
    with workers_of(env) as workers:
        assert sample(workers, 1, 8)[0].batch.obs[:, 0, 0].tolist() == [250, 51, 102, 153, 204, 255, 250, 51, 102]
        workers.set_env_params(length=6.0)
        with pytest.raises(flowrl.FlowrlError, match=r"reset\(\) returned 300 as int32"):
            sample(workers, 1, 8)
