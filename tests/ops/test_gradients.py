import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flowrl
from flowrl import (
    ActorCritic,
    AsyncGather,
    Batch,
    BroadcastWeights,
    ConfigError,
    Learner,
    ParallelRollouts,
    Policy,
    StageError,
    SyncGather,
    Take,
    TrainOneStep,
    WiringError,
)
from flowrl.learning.gradients import Gradients
from flowrl.ops.gradients import ApplyGradients, AverageGradients, ComputeGradients
from flowrl.testing import PROBES, FakeLearner, FakeWorkers, check_probe, fake_batches, run_plan

NETWORK = functools.partial(ActorCritic, hidden_sizes=(16,))


def actor_critic_loss(model, batch, context):
    outputs = flowrl.unroll(model, batch)
    value_loss = 0.5 * (outputs.value - batch.value_target) ** 2
    return value_loss - outputs.distribution.log_prob(batch.action) * batch.advantage, {"value_loss": value_loss}, {}


def make_learner(env="CartPole-v1", loss=actor_critic_loss, optimizer=None, **options):
    prepare = flowrl.GAE(gamma=0.5, standardize=False)
    return Learner(Policy(env, NETWORK), loss, optimizer or optax.sgd(0.1), prepare=prepare, **options)


def a3c(learner, workers):
    return (
        ParallelRollouts(workers, fragment_length=16)
        | ComputeGradients(learner)
        | AsyncGather(max_in_flight=1)
        | ApplyGradients(learner)
        | BroadcastWeights(learner, workers)
    )


def test_compute_average_apply_equals_training_on_the_joined_batch():
    parts = fake_batches(3, episode_length=3)
    parts[1] = parts[1].replace(valid=parts[1].valid & [True, False])
    parts[2] = parts[2].replace(valid=np.zeros((4, 2), bool))
    assert [part.valid_rows for part in parts] == [7, 3, 0]
    learner = make_learner()
    with learner:
        start = learner.get_state()
        (apart,) = (ComputeGradients(learner) | AverageGradients(3) | ApplyGradients(learner))(parts)
        weights = learner.weights()
        learner.set_state(start)
        (joined,) = TrainOneStep(learner)([Batch.concatenate(parts)])
    assert apart.updates == joined.updates == 1
    assert apart.metrics == pytest.approx(joined.metrics, rel=1e-5)
    for path, array in learner.weights().params.items():
        np.testing.assert_allclose(weights.params[path], array, atol=1e-6)
    assert any(np.abs(array - start["params"][path]).max() > 0.01 for path, array in weights.params.items())


def test_a3c_learns():
    probe = PROBES["matching_action"]
    learner = make_learner(probe, optimizer=optax.adam(0.01))
    workers = flowrl.RolloutWorkers(probe, learner.policy, num_workers=2, envs_per_worker=4, executor="inline")
    check_probe(a3c(learner, workers), gamma=0.5, updates=300)


def test_the_lag_is_the_updates_since_the_workers_previous_gradients():
    learner = FakeLearner()
    plan = a3c(learner, FakeWorkers(learner.policy)) | Take(5)
    assert [result.weights_lag for result in run_plan(plan, order=[0, 0, 0, 1, 0])] == [0, 0, 0, 3, 1]


def test_gradients_travel_from_ray_workers(ray):
    def final_weight(executor):
        learner = FakeLearner()
        plan = a3c(learner, FakeWorkers(learner.policy, executor=executor)).replace("AsyncGather", SyncGather())
        assert len(list(plan.insert_after("SyncGather", AverageGradients(2)) | Take(3))) == 3
        return learner.w

    assert final_weight(ray) == final_weight("inline") > 0


def test_policies_are_averaged_apart_and_keep_the_oldest_version():
    def gradients(policy, slope, rows, version):
        return Gradients(policy, {"main": {"w": slope}}, {"main": {"gradient_norm": abs(slope)}}, rows, version)

    items = [gradients("a", 4.0, 1, 5), gradients("b", 9.0, 0, 0), gradients("a", -4.0, 3, 2)]
    assert list(AverageGradients(2)(items)) == [gradients("a", -2.0, 4, 2), gradients("b", 0.0, 0, 0)]


def test_each_batch_gets_a_key_of_its_own():
    class NotesSeeds(FakeLearner):
        def gradients(self, weights, batch, seed=0):
            return super().gradients(weights, batch)._replace(rows=seed)

    assert len({gradients.rows for gradients in ComputeGradients(NotesSeeds())(fake_batches(4))}) == 4


@pytest.mark.parametrize("stage", [ComputeGradients, ApplyGradients])
@pytest.mark.parametrize("options", [{"epochs": 2}, {"minibatches": 2}])
def test_a_learner_with_several_updates_for_each_batch_is_refused(stage, options):
    with pytest.raises(ConfigError, match="set both to 1, or use TrainOneStep"):
        stage(make_learner(**options))


def test_a_target_network_is_refused():
    learner = FakeLearner()
    with pytest.raises(WiringError, match=r"ComputeGradients: UpdateTargetNetwork .* use TrainOneStep"):
        (a3c(learner, FakeWorkers(learner.policy)) | flowrl.UpdateTargetNetwork(learner)).check()

    def loss(model, batch, context):
        return jnp.abs(flowrl.unroll(context.target, batch).value), {}, {}

    with pytest.raises(StageError, match=r"reads context\.target, but .* use TrainOneStep"):
        list(ComputeGradients(make_learner(loss=loss))(fake_batches(1)))


def test_computing_gradients_does_not_count_as_training():
    learner = FakeLearner()
    with pytest.raises(WiringError, match="nothing in this plan trains learner"):
        a3c(learner, FakeWorkers(learner.policy)).replace("ApplyGradients", ComputeGradients(learner)).check()


def test_wrong_items_are_refused():
    learner, batches = FakeLearner(), fake_batches(1)
    with pytest.raises(StageError, match="put ComputeGradients before it"):
        list(ApplyGradients(learner)(batches))
    with pytest.raises(StageError, match=r"SelectPolicies\('policy'\)"):
        list((ComputeGradients(FakeLearner(policy="other")) | ApplyGradients(learner))(batches))
    with pytest.raises(StageError, match="updates_per_sample=1"):
        list(ComputeGradients(learner)([Batch(**batches[0].fields, blocks=2)]))
