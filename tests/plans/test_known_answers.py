"""Each built-in plan as a whole, inline, on problems whose answers are known."""

import dataclasses
import itertools

import gymnasium as gym
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flowrl
from flowrl import StageError, Take, Tap
from flowrl.losses.td import unsquash
from tests.docs.test_metrics import unexplained
from tests.plans.toys import (
    CONTINUOUS,
    MODES,
    PLANS,
    Q_LEARNING,
    SYNCHRONOUS,
    Linear,
    compilations,
    counters,
    linear_for,
    make_plan,
    same,
    spoiled,
)

DECAY_UPDATES = 8


@dataclasses.dataclass
class Observed:
    name: str
    envs: list
    batches: list = dataclasses.field(default_factory=list)
    results: list = dataclasses.field(default_factory=list)
    weights: list = dataclasses.field(default_factory=list)
    compiled: list = dataclasses.field(default_factory=list)
    report: dict = dataclasses.field(default_factory=dict)


QUICK = list(zip(PLANS, itertools.cycle(["SameStep", "plain", "Disabled", "NextStep"])))
OTHERS = [pytest.param(pair, marks=pytest.mark.slow) for pair in itertools.product(PLANS, MODES) if pair not in QUICK]


@pytest.fixture(scope="module", params=QUICK + OTHERS, ids="-".join)
def run(request):
    """Forty batches on two workers, with the built-in network and optimizer, normalizers and schedules."""
    name, mode = request.param
    env, made = counters(mode, plan=name)
    plan = make_plan(
        name,
        env=env,
        num_workers=2,
        hidden_sizes=(),
        **({"memory_size": 4} if name == "r2d2" else {}),
        normalize_obs=True,
        normalize_rewards=True,
        gamma=0.5,
        learning_rate=0.01,
        decay_updates=DECAY_UPDATES,
        final_learning_rate=0.0,
        epsilon_env_steps=500,
    )
    observed = Observed(name, made)
    keep = observed.batches.append  # A function, so that the copy of the stage on an inline worker shares it.
    plan = plan.insert_before("ComputeGradients" if name == "a3c" else "TrainOneStep", Tap(lambda batch: keep(batch)))
    with compilations() as compiled:

        def watch(result):
            observed.results.append(result)
            observed.weights.append(plan.resources["learner"].weights().params)
            observed.compiled.append(len(compiled))

        observed.report = flowrl.train(plan | Tap(watch) | Take(40), progress=False).report
    return observed


def test_every_trained_row_has_its_true_successor_and_reward(run):
    assert len(run.batches) >= 40
    for batch in run.batches:
        rows, columns = np.nonzero(batch.valid)
        later = rows + (batch.steps[batch.valid] if "steps" in batch else 1)
        (start, length), (end, same_length) = batch.obs[rows, columns].T, batch.obs[later, columns].T
        assert_array_equal(length, same_length)
        assert np.all((start < end) & (end <= start + (3 if "discount" in batch else 1)))
        paid = sum(np.where(start + k < end, 0.5**k * (start + k + 1), 0) for k in range(3))
        assert_array_equal(batch.reward[batch.valid], paid)
        if "discount" in batch:
            discount = np.where((end == 3) & (length == 3), 0, 0.5 ** (end - start))
            assert_array_equal(batch.discount[batch.valid], discount)


def test_the_manual_explains_every_key_of_the_reports(run):
    assert unexplained(run.report) == []


def test_reports_count_real_steps_and_whole_episodes(run):
    episodes = {(episode.length, episode.total_reward) for result in run.results for episode in result.episodes}
    assert episodes == {(3, 6), (5, 15)}
    unreported = sum(env.step_calls for env in run.envs) - run.report["env_steps"]
    assert 0 <= unreported <= (0 if run.name in SYNCHRONOUS else 2 * 2 * 16)  # Replies may still be on their way.
    assert run.report["trained_rows"] == sum(batch.valid_rows for batch in run.batches[:40])


def test_weights_stop_changing_once_the_learning_rate_reaches_zero(run):
    changed = [not same(before, after) for before, after in itertools.pairwise(run.weights)]
    assert changed == [result.updates <= DECAY_UPDATES for result in run.results[1:]]


def test_nothing_compiles_after_warm_up(run):
    assert run.compiled[0] > 0
    assert run.compiled[-1] == run.compiled[9]


class TwoTasks(gym.Env):
    """Either a chain of 4 steps whose last pays its action, or state 5, which pays 1 until a time limit of 5."""

    observation_space = gym.spaces.Discrete(6)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length, truncate):
        self.chain = length == 4

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0 if self.chain else 5, {}

    def step(self, action):
        self.steps += 1
        if self.chain:
            return self.steps, float(self.steps == 4) * np.asarray(action).item(), self.steps == 4, False, {}
        return 5, 1.0, False, self.steps == 5, {}


@pytest.fixture(scope="module", params=[*PLANS, "discrete sac"])
def table(request):
    """What a plan learns about the two tasks, with a network and an optimizer of the user's own."""
    name = request.param.removeprefix("discrete ")
    step_size = 0.05 if name == "r2d2" else 0.2  # Rescaled, a value of 10 is about a quarter of that.
    plan = make_plan(
        name,
        env=counters(lengths=(4, 5), kind=TwoTasks, plan=request.param)[0],
        network=linear_for(name),
        temperature=1e-3,
        temperature_rate=0.0,
        action_noise=0.9,  # With actions at one bound alone, a critic's slope would be arbitrary.
        **({"n_step": 1} if name in CONTINUOUS else {}),
        optimizer=optax.adam(optax.linear_schedule(step_size, 0, 400), b2=0.9),
        envs_per_worker=4,
        fragment_length=4,
        gamma=0.9,
        batch_size=32,
        rows_per_env_step=8.0,
        epsilon_alpha=0.0,
    )
    flowrl.train(plan, stop_updates=400, progress=False)
    params = plan.resources["learner"].weights().params
    if name in Q_LEARNING:
        q = np.asarray(unsquash(params["actor"])) if name == "r2d2" else params["actor"]
        return q.max(axis=1), q[3, 1] - q[3, 0]
    if request.param == "discrete sac":
        return params["critic"].max(axis=1), jax.nn.softmax(params["actor"][3])[1]
    if name in CONTINUOUS:
        action = np.tanh(params["actor"][:, 0])
        return params["critic"][:, 0] + params["critic"][:, 1] * action, action[3]
    return params["critic"], jax.nn.softmax(params["actor"][3])[1]


def test_the_value_of_an_endless_reward_is_not_cut_short_by_a_time_limit(table):
    assert table[0][5] == pytest.approx(10, abs=0.2)


def test_the_last_action_of_an_episode_as_long_as_a_fragment_is_learned(table):
    values, preference = table
    assert preference == pytest.approx(1, abs=0.05)
    # The states in between have the exploring last action in their 3-step returns.
    assert_allclose(values[[0, 3]], [0.9**3, 1], atol=0.1)


@pytest.mark.parametrize(
    ("name", "workers", "envs", "shards"),
    [
        ("dqn", 2, 3, 1),
        ("apex", 2, 2, 3),
        ("r2d2", 2, 2, 2),
        pytest.param("dqn", 1, 1, 1, marks=pytest.mark.slow),
        pytest.param("apex", 1, 8, 1, marks=pytest.mark.slow),
        pytest.param("apex", 5, 1, 2, marks=pytest.mark.slow),
    ],
)
def test_replay_makes_a_quarter_of_an_update_for_each_env_step_past_warm_up(name, workers, envs, shards):
    sizes = {"num_workers": workers, "envs_per_worker": envs, "num_shards": shards, "updates_per_sample": 4}
    plan = make_plan(
        name, env=counters()[0], network=Linear, warmup_rows=300, batch_size=8, rows_per_env_step=2.0, **sizes
    )
    report = flowrl.train(plan, stop_env_steps=4300, progress=False).report
    # A round is every open request's fragment and the rows held for n-step returns, and a sample from each shard.
    one_round = 0.25 * workers * envs * ((1 if name == "dqn" else 2) * 8 + 2) + 4 * shards
    assert abs(report["updates"] - 1000) <= one_round
    assert report["updates"] <= 0.25 * (report["env_steps"] - 300)


@pytest.mark.parametrize(("name", "field"), list(zip(PLANS, itertools.cycle(["reward", "obs"]))))
def test_a_nan_from_an_env_stops_the_run_before_it_is_trained_on(name, field):
    plan = make_plan(name, env=counters(lengths=(20,), kind=spoiled(field), plan=name)[0], network=linear_for(name))
    with pytest.raises(StageError, match=f"env 0 returned nan in '{field}' at step 7 of worker 0"):
        list(plan | Take(1))
    assert plan.resources["learner"].updates == 0


@pytest.mark.parametrize("name", ["ppo", "appo", "dqn", "apex"])
def test_a_non_finite_loss_names_the_stage_and_publishes_nothing(name, monkeypatch):
    def fails_third(model, batch, context):
        value = flowrl.unroll(model, batch).value
        return value / (context.updates != 2), {}, {"td_error": batch.reward}

    plan = make_plan(name, env=counters()[0], network=Linear, loss=fails_third)
    published, publish = [], flowrl.RolloutWorkers.publish
    monkeypatch.setattr(flowrl.RolloutWorkers, "publish", lambda *args: (published.append(args[2]), publish(*args)))
    with pytest.raises(StageError, match=r"TrainOneStep failed: training after update 2 gave .*loss = "):
        list(plan | Take(5))
    weights = [value for value in published if isinstance(value, flowrl.Weights)]
    assert [snapshot.version for snapshot in weights] == [0, 1, 2]
    assert same(plan.resources["learner"].get_state()["params"], weights[-1].params)
    assert np.isfinite(weights[-1].params["critic"]).all()


@pytest.mark.parametrize(("workers", "envs"), [(8, 2), (2, 4)])
def test_apex_spreads_its_epsilons_over_workers_or_with_few_over_envs(workers, envs):
    sizes = {"num_workers": workers, "envs_per_worker": envs}
    plan = make_plan("apex", env=counters()[0], network=Linear, epsilon_base=0.4, epsilon_alpha=7.0, **sizes)
    with plan.resources["workers"] as group:
        levels = np.concatenate(group.call_all("exploration_levels"))
    assert_allclose(levels, np.repeat(0.4 ** np.arange(1, 9), workers * envs // 8), rtol=1e-6)


def test_dqns_epsilon_follows_the_steps_of_all_workers_together():
    schedule = {"epsilon_start": 1.0, "epsilon_end": 0.0, "epsilon_env_steps": 320}
    env, _ = counters(lengths=(999,))
    plan = make_plan("dqn", env=env, network=Linear, num_workers=2, warmup_rows=4000, **schedule)
    with plan.resources["workers"] as group:
        flowrl.train(plan, stop_env_steps=160, progress=False)
        assert_allclose(group.call_all("exploration_levels"), 0.5)
