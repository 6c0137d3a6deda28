import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

from flowrl import (
    ConfigError,
    EnvFactory,
    NStepReturns,
    RemoteEnvs,
    ReplayBuffer,
    RolloutWorkers,
    Sequences,
    StageError,
    StoreToReplay,
)
from flowrl.envs.infos.fields import InfoFields
from flowrl_plans import DQNConfig
from tests.envs.fakes import STEP, Counter, in_every_mode
from tests.envs.multi_agent_fakes import Staggered, make_store, rollouts
from tests.rollout.harness import make_policy, sample
from tests.rollout.samplers.test_multi_agent import PaysEveryone


class Costly(Counter):
    """Costs 1, 2, 3, and 99 at a reset. Its second copy has longer episodes, so that the copies reset apart."""

    def __init__(self, env_index=0, cost=None, **options):
        super().__init__(length=3 + env_index, **options)
        self.cost, self.place = cost, np.zeros(2, np.int64)

    def reset(self, *, seed=None, options=None):
        self.place[:] = 99
        return super().reset(seed=seed)[0], {"cost": 99, "half": 99, "place": self.place, "rare": 99}

    def step(self, action):
        obs, *outcome, _ = super().step(action)
        step = int(obs[STEP])
        self.place[:] = step, -step
        info = {"cost": step if self.cost is None else self.cost, "half": 0 if step == 1 else 0.5, "place": self.place}
        return obs, *outcome, info | ({"rare": True} if step == 2 else {"rare": None} if step == 3 else {})


MAKERS = in_every_mode(Costly)


def batches(kind="plain", fields=("cost",), *, count=3, length=4, envs=2, remote=False, restart=False, **kwargs):
    env = EnvFactory(MAKERS[kind], kwargs=kwargs, info_fields=fields)
    options = {"remote_envs": RemoteEnvs() if remote else None, "on_env_error": "restart" if restart else "fail"}
    with RolloutWorkers(env, make_policy(), envs_per_worker=envs, executor="inline", **options) as workers:
        return [batch for fragments in sample(workers, count, length) for batch in fragments.batches]


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("kind", MAKERS)
def test_rows_have_the_info_of_their_own_step_and_never_a_resets(kind, remote):
    made = batches(kind, ["cost", "half", "place:2", "rare"], remote=remote)
    assert [cost for batch in made for cost in batch.cost[batch.valid[:, 0], 0]][:6] == [1, 2, 3, 1, 2, 3]
    for batch in made:
        step = np.where(batch.valid, batch.obs[1:, :, STEP], 0)
        assert batch.cost.dtype == np.float32
        assert_equal((batch.cost, batch.half, batch.place), (step, (step > 1) / 2, np.stack([step, -step], axis=-1)))
        assert_equal((batch.rare, batch.has_info["rare"]), (step == 2, step == 2))
        assert_array_equal(batch.has_info["cost"], batch.valid)


@pytest.mark.parametrize("kind", ["plain", "SameStep"])
def test_the_step_that_restarts_an_env_has_no_info(kind, tmp_path):
    (batch,) = batches(kind, count=1, envs=1, restart=True, folder=tmp_path, fault="raise", at=2)
    assert (batch.cost[:, 0].tolist(), batch.has_info["cost"][:, 0].tolist()) == ([1, 0, 1, 2], [1, 0, 1, 1])


class CostlyTogether(Staggered):
    def __init__(self, cost=1):
        super().__init__(((0, 3), (1, 3)))
        self.cost = cost

    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], {"agent_0": {"cost": 99}}

    def step(self, actions):
        observations, *outcome, _ = super().step(actions)
        return (
            observations,
            *outcome,
            {agent: {"cost": self.cost * obs[0] or 99} for agent, obs in observations.items()},
        )


class CostlyInTurns(PaysEveryone):
    def last(self):
        return *super().last()[:-1], {"cost": self.moves}


def by_column(env, **options):
    with rollouts(env, make_store(), executor="inline", **options).actors as workers:
        made = [batch for fragments in sample(workers, 4, 3) for batch in fragments.batches]
    for batch in made:  # In both envs, the cost is the first entry of the observation that it comes with.
        assert_equal((batch.cost, batch.has_info["cost"]), (batch.obs[1:, :, 0] * batch.valid, batch.valid))
    return made[0].cost.T.tolist()


@pytest.mark.parametrize("remote_envs", [None, RemoteEnvs()])
def test_each_agent_gets_the_info_that_comes_with_its_next_observation(remote_envs):
    together, in_turns = (EnvFactory(maker, info_fields=["cost"]) for maker in (CostlyTogether, CostlyInTurns))
    assert by_column(together, remote_envs=remote_envs) == [[1, 2, 3]]
    assert by_column(in_turns, columns=3, remote_envs=remote_envs) == [[3, 6, 9], [4, 7, 9], [5, 8, 9]]


def replayed(stages, **options):
    with ReplayBuffer(100, **options) as replay:
        list((stages | StoreToReplay(replay))(batches(fields=["cost", "rare", "place:2"], envs=1, length=2, count=6)))
        replay.set_state(replay.get_state())
        return replay.call(0, "sample", 120).result()


def test_three_step_returns_sum_the_cost_across_fragments_and_replay_keeps_it():
    batch = replayed(NStepReturns(3, 0.5))
    fields = batch.one_step["cost"], batch.cost, batch.place[..., 1], batch.rare, batch.has_info["rare"]
    assert set(zip(batch.obs[0, :, STEP], *(field[0] for field in fields), strict=True)) == {
        (0, 1, 1 + 2 / 2 + 3 / 4, -2.75, 0.5, True),
        (1, 2, 2 + 3 / 2, -3.5, 1, True),
        (2, 3, 3, -3, 0, False),
    }


def test_replayed_sequences_keep_the_cost_of_each_row():
    batch = replayed(Sequences(1), sequence_length=2)
    assert_array_equal(batch.cost, np.where(batch.stepped, batch.obs[1:, :, STEP], 0))
    assert_array_equal(batch.has_info["cost"], batch.stepped)


def test_traced_infos_get_the_same_fields():
    layout, valid = InfoFields(["cost", "place:2", "absent"]), np.array([[True], [False]])
    values = {"cost": np.array([[[1]], [[99]]]), "place": np.ones((2, 1, 2)), "other": np.ones((2, 1))}
    packed = np.zeros((2, 1, layout.width))
    for key in ("cost", "place"):
        layout.write(packed[0], key, values[key][0])
    assert_equal(jax.device_get(jax.jit(layout.fields)(values, jnp.asarray(valid))), layout.unpack(packed))
    assert_equal(layout.fields(values, valid), layout.unpack(packed))


@pytest.mark.parametrize("kind", ["plain", "SameStep"])
@pytest.mark.parametrize(
    ("cost", "reason"),
    [
        (np.nan, "env 0 returned nan in 'info/cost' at step 1 of worker 0"),
        (1e300, "in 'info/cost'"),
        ("high", r"info\['cost'\] must hold numbers"),
        ([1, 2, 3], r"has the shape \(3,\).*name it there as cost:3"),
    ],
)
def test_a_value_that_does_not_fit_is_an_error_that_names_the_key(kind, cost, reason):
    with pytest.raises(StageError, match=reason):
        batches(kind, cost=cost)


def test_a_nan_names_the_agent():
    with pytest.raises(StageError, match="agent 'agent_0' of env 0 of worker 0 got nan in 'info/cost'"):
        by_column(EnvFactory(CostlyTogether, kwargs={"cost": np.nan}, info_fields=["cost"]))


def test_a_key_that_never_comes_is_warned_of(caplog):
    batches(fields=["cots"], count=1, length=700)
    assert (
        "steps had info['cots'], which info_fields names. Of the keys that they had, did you mean 'cost'?"
        in caplog.text
    )


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["reward"], "batches use the name 'reward' already"),
        (["length"], "batches use the name 'length' already"),
        (["cost", "cost:2"], "given twice"),
        (["cost:0"], "a key and a shape"),
        (["cost:9999x9999"], "at most 1,048,576 entries"),
    ],
)
def test_bad_names_are_refused_at_once(names, reason):
    with pytest.raises(ConfigError, match=reason):
        DQNConfig(info_fields=names)


def test_a_native_vector_env_gives_arrays_without_flags():
    class Native(gym.vector.VectorWrapper):
        def step(self, actions):
            obs, *outcome, _ = super().step(actions)
            return obs, *outcome, {"cost": obs[:, STEP] + 10}

    env = EnvFactory(lambda num_envs: Native(MAKERS["NextStep"](num_envs)), info_fields=["cost"], observe_previous=True)
    stepped = env.make(2)
    stepped.reset(0, obs := stepped.layout.zeros(2))
    costs = []
    for _ in range(4):
        stepped.step(np.zeros(2, int), obs)
        costs.append(env.info_fields.unpack(stepped.infos.current)["cost"].tolist())
    stepped.close()
    assert costs == [[11, 11], [12, 12], [13, 13], [0, 14]]
