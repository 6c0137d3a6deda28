"""Subclasses that were written for the first release, whose members later built-in ones must not disturb."""

import dataclasses

import cloudpickle
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flowrl
import flowrl_plans
from flowrl.testing import FakeLearner, FakeWorkers, fake_batches
from tests.plans.toys import CONTINUOUS, PLANS, Linear, settings_for
from tests.runs.make_saved import config_class
from tests.runs.test_formats import SETTINGS

RELEASED = {
    flowrl.Config: "check columns fragment_rows make_env make_evaluation make_executor make_kind make_learner "
    "make_loss make_network make_optimizer make_placement make_policy make_replay make_sequences make_workers "
    "refuse_idle round_rows",
    flowrl.Operator: "advice check context driver_only finished flush get_state held named process set_state "
    "setup uses",
    flowrl.Resource: "acquire check check_state close get_state handle handle_version name receive release running "
    "seed set_state start thread_safe wait_until_ready",
}
SPACES = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(3)


class Users:
    """A user's own member, which flowrl must leave alone."""

    def __bool__(self):
        raise AssertionError("a user's own member was read")


def with_later_names(cls, released):
    """A subclass that has its own member for each one that came later."""
    names = {name for name in dir(cls) if not name.startswith("_")} - set(released)
    assert names
    return type(cls.__name__, (cls,), dict.fromkeys(names, Users()))


def plan_of(name, cls, **parts):
    settings = settings_for(name, env="Pendulum-v1" if name in CONTINUOUS else "CartPole-v1") if name in PLANS else {}
    return getattr(flowrl_plans, name)(cls(**settings), **parts)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_config_may_have_any_later_name(name):
    cls = config_class(name)
    own = with_later_names(cls, [*RELEASED[flowrl.Config].split(), *SETTINGS[name]])
    assert plan_of(name, own).stage_names == plan_of(name, cls).stage_names


class OldOverrides:
    def make_learner(self, policy, loss, optimizer=None, **options):
        assert "loss_schedules" not in options
        return super().make_learner(policy, loss, optimizer, **options)

    def make_network(self, built_in, own=None, *fields):
        assert built_in in (flowrl.ActorCritic, flowrl.QNetwork) or self.env == "Pendulum-v1"
        return super().make_network(built_in, own, *fields)

    def make_optimizer(self, *, every_updates=1):
        return optax.sgd(0.1)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_plan_calls_released_methods_as_it_did(name):
    cls = config_class(name)
    assert plan_of(name, type("Mine", (OldOverrides, cls), {})).stage_names == plan_of(name, cls).stage_names


def test_an_override_may_make_its_own_learner_and_choose_the_exploration():
    class Mine(flowrl_plans.A2CConfig):
        def make_policy(self, network):
            return super().make_policy(network, exploration=flowrl.Exploration())

        def make_learner(self, policy, loss, optimizer=None, **options):
            return flowrl.Learner(policy, loss, optax.sgd(0.1), name="mine", **options)

    config = cloudpickle.loads(cloudpickle.dumps(Mine()))
    assert "mine" in flowrl_plans.a2c(config).resources


def test_schedules_pass_through_an_override():
    class Mine(flowrl_plans.A2CConfig):
        def make_learner(self, *arguments, **options):
            return super().make_learner(*arguments, **options)

    plan = flowrl_plans.a2c(Mine(), schedules={"value_weight": optax.constant_schedule(0.1)})
    assert list(plan.resources["learner"].steps["main"].loss.schedules) == ["value_weight"]


def test_an_operator_and_a_resource_may_have_any_later_name(tmp_path):
    class Counts(with_later_names(flowrl.Resource, RELEASED[flowrl.Resource].split())):
        holds_weights = False

    class Passes(with_later_names(flowrl.Operator, RELEASED[flowrl.Operator].split())):
        def __init__(self, *held):
            self.resources, self.packer = held, Users()

        def process(self, item):
            yield item

    def plan(*held):
        learner = FakeLearner()
        workers = FakeWorkers(learner.policy)
        return (
            flowrl.ParallelRollouts(workers, fragment_length=2)
            | flowrl.SyncGather()
            | Passes(learner, *held)
            | flowrl.SelectPolicies("policy")
            | flowrl.TrainOneStep(learner)
            | flowrl.BroadcastWeights(learner, workers)
        )

    flowrl.train(plan(), stop_updates=2, run_dir=tmp_path, progress=False)
    outcome = flowrl.train(plan(Counts("counts")), stop_updates=4, run_dir=tmp_path, resume=True, progress=False)
    assert outcome.report["updates"] == 4


@pytest.mark.slow
def test_a_learner_may_have_the_names_of_a_trainer(tmp_path):
    later = {name for name in vars(flowrl.Trainer) if name[0] != "_"} - {"keep_target", "check_batch_shape"}
    own = type("Own", (flowrl.Learner,), dict.fromkeys(later, Users()))

    class Mine(flowrl_plans.A2CConfig):
        def make_learner(self, policy, loss, optimizer=None, **options):
            return own(policy, loss, optax.sgd(0.1), **options)

    plan = flowrl_plans.a2c(Mine(envs_per_worker=2, fragment_length=2), network=Linear)
    outcome = flowrl.train(plan, stop_updates=2, run_dir=tmp_path, progress=False)
    assert flowrl.load_policy(outcome.checkpoint / "policies" / "policy.flowrl").updates == 2


@pytest.mark.parametrize(("bases", "calls"), [((), 0), ((flowrl.Trainer,), 1)])
def test_a_subclass_that_names_trainer_overrides_its_methods(bases, calls):
    sent = []
    learner = type("Own", (FakeLearner, *bases), {"send_weights": lambda self, workers: sent.append(workers)})()
    list(flowrl.BroadcastWeights(learner, FakeWorkers(learner.policy))([0]))
    assert len(sent) == calls


def test_a_buffer_may_have_its_own_hindsight_and_a_batch_its_own_has_info():
    replay = flowrl.ReplayBuffer(100)
    replay.hindsight = 0.8
    batches = [batch.replace(has_info=batch.valid) for batch in fake_batches(2)]
    with replay:
        list((flowrl.NStepReturns(n=2, gamma=0.5) | flowrl.StoreToReplay(replay))(batches))
        sample = replay.call(0, "sample", 8).result()
    assert sample.has_info.all()
    assert "one_step" not in sample


def test_a_network_may_have_its_own_quantiles_and_norms():
    class Layers(flowrl.MLP):
        def __init__(self, sizes, rngs):
            super().__init__(sizes, rngs)
            self.norms = self.input_norms = nnx.List([nnx.LayerNorm(5, rngs=rngs)])

    class Mine(flowrl.QNetwork):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.mlp, self.quantiles = Layers((2, 8, 4), arguments[-1]), 2

    outputs = jax.eval_shape(lambda: Mine(*SPACES, nnx.Rngs(0))(flowrl.Inputs(jnp.zeros((7, 2)))))
    assert (outputs.q.shape, outputs.quantiles) == ((7, 3), None)


def test_a_network_may_map_over_its_inputs():
    class ByRow(Linear):
        def __call__(self, inputs):
            return flowrl.Outputs(q=jax.vmap(lambda row: row.obs @ self.actor[...])(inputs))

    policy = flowrl.Policy(flowrl.Spaces(*SPACES), ByRow, exploration=flowrl.EpsilonGreedy())
    policy.check_acting()
    assert not policy.model.stateful
    assert jax.tree.map(np.negative, flowrl.Inputs(np.ones(1), training=True)).training is True


def test_dropout_that_could_never_draw_stays_off():
    class Pretrained(Linear):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.dropout = nnx.Dropout(0.5, deterministic=True)

        def __call__(self, inputs):
            return super().__call__(inputs._replace(obs=self.dropout(inputs.obs)))

    assert not any(flowrl.Policy(flowrl.Spaces(*SPACES), Pretrained).model.randomness)


def test_an_exploration_need_not_be_a_subclass():
    members = ("reads", "level_name", "check", "levels", "noise", "explore", "greedy")
    like = flowrl.EpsilonGreedy()
    own = dataclasses.make_dataclass("Own", members)(*(getattr(like, name) for name in members))
    workers = flowrl.RolloutWorkers("CartPole-v1", policy := flowrl.Policy("CartPole-v1", Linear, exploration=own))
    learner = flowrl.Learner(policy, flowrl.DQNLoss(), optax.sgd(0.1))
    with learner, workers:
        learner.send_weights(workers)
        assert workers.call(0, "sample", 3).result().batch.action.shape == (3, 1)
