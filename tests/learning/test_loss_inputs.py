"""What reaches a loss: each value as it was made, in its own row, whichever way the loss is called."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from flowrl import Batch, Learner, NStepReturns, Policy, Spaces, Weights
from flowrl.learning.transitions import as_transitions, in_rows_of
from flowrl.learning.updates.minibatches import Layout
from flowrl.policies.encoding.narrowing import Narrowing
from flowrl.testing import FakeLearner, fake_batches
from tests.learning.test_learner import TwoNumbers, make, paying
from tests.plans.toys import Linear

FAKE_SPACES = Spaces(Box(-99, 99, (4,)), Discrete(2))


def seen(batch, read, space=FAKE_SPACES.observation_space):
    """What `read` finds in the batch inside a compiled call."""
    model = Policy(Spaces(space, Discrete(2)), TwoNumbers).model
    blank = {path: np.zeros(()) for path in model.shapes}
    return model.compile(lambda _, batch: read(batch))(Weights(0, blank, {}), batch)


def with_fields(**fields):
    return Batch(obs=np.zeros((2, 2, 4), np.float32), reward=np.ones((1, 2), np.float32), **fields)


@pytest.mark.parametrize(("dtype", "value"), [(np.int64, -(2**40)), (np.uint64, 2**63), (np.uint32, 4e9)])
def test_a_large_observation_keeps_its_value(dtype, value):
    space = Dict(count=Box(0, 9, (1,), dtype), choice=Discrete(3, start=2**40 - 1))
    obs = {"count": np.full((2, 1, 1), value, dtype), "choice": np.array([[2**40], [2**40 + 1]])}
    found = seen(Batch(obs=obs, reward=[[0.0]]), lambda batch: batch.obs, space)
    assert_allclose(found["count"], value)
    assert found["choice"][:, 0].tolist() == [[0, 1, 0], [0, 0, 1]]


def test_the_learner_and_its_handle_see_a_large_observation():
    def loss(model, batch, context):
        return 0 * batch.reward * model.actor[...], {"obs": batch.obs[:-1, :, 0]}, {"obs": batch.obs[:-1, :, 0]}

    batch = Batch(obs=np.full((2, 1, 1), 3 * 10**9), reward=[[0.0]])
    with make(loss) as learner:
        assert learner.outputs(learner.weights(), batch)["obs"].item() == 3e9
        assert learner.gradients(learner.weights(), batch).metrics["main"]["obs"] == 3e9
        assert learner.train(batch)[0]["obs"] == 3e9


def test_an_observation_beyond_float32_is_refused_by_name():
    narrowing = Narrowing(Dict(mass=Box(-np.inf, np.inf, (1,), np.float64)))
    with pytest.raises(ValueError, match=r"obs/mass holds the float64 value 1e\+40"):
        narrowing.observations({"mass": np.array([[1e40]])})


@pytest.mark.parametrize("value", [2**31, np.uint64(2**32), 1e39])
@pytest.mark.parametrize(
    "use", [lambda x: x[0], lambda x: x == 1, lambda x: jnp.ones(2) * x, jnp.log, jnp.asarray, lambda x: x.sum()]
)
def test_a_field_beyond_32_bits_is_refused_by_name_where_it_is_used(value, use):
    with pytest.raises(ValueError, match=r"'info/stamp' has \w+64 values"):
        seen(with_fields(info={"stamp": np.full((1, 2), value)}), lambda batch: use(batch.info["stamp"]))


def test_a_field_beyond_32_bits_does_no_harm_where_it_is_not_used_or_only_in_filler():
    batch = with_fields(info={"stamp": np.full((1, 2), 2**40), "level": np.array([[7, 2**40]])}, valid=[[1, 0]])
    assert seen(batch, lambda batch: batch.info["level"])[0, 0] == 7
    with make(minibatches=2, shuffle="rows") as learner:
        assert learner.train(paying([[1, 1]], stamp=np.full((1, 2), 2**40)))[0]["reward"] == 1


def test_a_batch_that_fits_is_not_copied():
    batch = with_fields(level=np.array([[7, 8]]), bonus=np.array([[0.1, np.inf]]))
    assert Narrowing(FAKE_SPACES.observation_space).batch(batch) is batch


def numbered(**fields):
    """Three rows and two columns, in which each value is 10 * row + column."""
    numbers = 10 * np.arange(4)[:, None] + np.arange(2)
    return Batch(obs=numbers, reward=numbers[:-1], by_column=numbers[:1], by_obs={"own": numbers}, **fields)


def test_single_rows_get_their_own_columns_value_and_their_successors():
    batch = numbered(steps=[[2, 1], [2, 2], [1, 1]])
    layout = Layout(3, 2, 1, 1, 2, by_rows=True, devices=1)
    shuffled = jax.jit(lambda fields, chosen: layout.select(fields, chosen).fields)(batch.fields, np.arange(6)[::-1])
    for rows in (Batch(**jax.device_get(shuffled)), as_transitions(batch)):
        row, column = np.divmod(rows.reward[0], 10)
        assert_array_equal(rows.by_column, [column])
        assert_array_equal(rows.obs, [rows.reward[0], rows.reward[0] + 10 * batch.steps[row, column]])
        assert_array_equal(rows.by_obs["own"], rows.obs)
        assert "steps" not in rows
    assert_array_equal(in_rows_of(batch, as_transitions(batch).reward), batch.reward)


def test_initial_priorities_come_from_the_rows_as_replay_will_give_them():
    class Successors(FakeLearner):
        def outputs(self, weights, batch):
            return {"td_error": batch.importance_weight * np.where(batch.valid, batch.obs[1:, :, 3], np.nan)}

    stored, replay = [], flowrl.ReplayBuffer(100)
    source = flowrl.Stream(fake_batches(2)) | NStepReturns(3, 0.5) | flowrl.InitialPriorities(Successors())
    list(source | flowrl.Tap(stored.append) | flowrl.StoreToReplay(replay))
    for batch in stored:
        assert_array_equal(batch.priority, np.where(batch.valid, batch.obs[:-1, :, 3] + batch.steps, 0))


def next_row_loss(model, batch, context):
    target = batch.reward + batch.discount * batch.obs[1:, :, 3]
    return (flowrl.unroll(model, batch).value - target) ** 2, {}, {"target": target}


def steps_loss(model, batch, context):
    later = jnp.take_along_axis(batch.obs[..., 3], jnp.arange(batch.length)[:, None] + batch.steps, 0, mode="clip")
    target = batch.reward + batch.discount * later
    return (flowrl.unroll(model, batch).value - target) ** 2, {}, {"target": target}


@pytest.mark.parametrize("loss", [next_row_loss, steps_loss])
def test_a_loss_on_n_step_fragments_bootstraps_from_the_right_row_with_or_without_steps(loss):
    batch = next(NStepReturns(3, 0.5)(fake_batches(1)))
    wanted = batch.reward + batch.discount * (batch.obs[:-1, :, 3] + batch.steps)
    with Learner(Policy(FAKE_SPACES, Linear), loss, optax.sgd(0.1), num_devices=1) as learner:
        for outputs in (learner.outputs(learner.weights(), batch), learner.train(batch)[1]):
            assert_allclose(outputs["target"][batch.valid], wanted[batch.valid])


def test_a_recurrent_loss_that_ignores_steps_is_warned_of_once(caplog):
    def network(*arguments):
        return flowrl.ActorCritic(*arguments, hidden_sizes=(), memory="gru", memory_size=2)

    fragment = fake_batches(1)[0].replace(state={"hidden": np.zeros((4, 2, 2), np.float32)})
    batch = next(NStepReturns(3, 0.5)([fragment]))
    objective = Learner(Policy(FAKE_SPACES, network), next_row_loss, optax.sgd(0.1))._objective
    assert objective.for_loss(batch) is objective.for_loss(batch) is batch
    assert caplog.text.count("reads batch.discount but not batch.steps") == 1
