"""The MBPO example: its rows come from the model that it has learned, and they save env steps."""

import json
import pathlib

import gymnasium as gym
import numpy as np
import pytest

import flowrl
from docs.examples import mbpo
from flowrl_plans import SACConfig

SAC_RUNS = pathlib.Path(__file__).parents[2] / "benchmarks" / "results" / "learning" / "Pendulum-v1-sac.json"


class Slide(gym.Env):
    """Moves by a tenth of its action, and pays its position before the move."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.uniform(-1, 1, 1).astype(np.float32), 0
        return self.position, {}

    def step(self, action):
        reward, self.position, self.steps = float(self.position[0]), self.position + action / 10, self.steps + 1
        return self.position, reward, False, self.steps == 5, {}


@pytest.mark.slow
def test_rollouts_follow_the_learned_dynamics_from_real_states_and_the_agent_draws_as_many_rows():
    config = SACConfig(env=Slide, hidden_sizes=(8,), batch_size=32, rows_per_env_step=32, eval_every_updates=0)
    real, made, drawn = [], [], []
    plan = mbpo.plan(config).insert_before("Fork", flowrl.Tap(real.append))
    plan = plan.insert_after("Imagine", flowrl.Tap(made.append))
    plan = plan.insert_before("imagined/TrainOneStep", flowrl.Tap(drawn.append))
    assert {result.policy for result in plan | flowrl.Take(72)} == {"policy"}
    assert len(made) == 12 * mbpo.HORIZON
    assert len(drawn) == sum(batch.valid_rows for batch in made) // drawn[0].rows

    np.testing.assert_array_equal(made[-5].obs[0], real[11].obs[0])
    np.testing.assert_array_equal(made[-4].obs[0], made[-5].obs[1])
    rows = made[-1]
    assert np.abs(rows.obs[1] - rows.obs[0] - rows.action[0] / 10).mean() < 0.03
    assert np.abs(rows.reward[0] - rows.obs[0, :, 0]).mean() < 0.03
    assert (rows.discount == np.float32(config.gamma)).all()


@pytest.mark.parametrize("setting", [{"n_step": 3}, {"memory": "gru"}, {"priority_alpha": 0.5}])
def test_replay_of_anything_but_single_uniform_steps_is_refused(setting):
    with pytest.raises(flowrl.ConfigError, match="single steps"):
        mbpo.plan(SACConfig(**setting))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_it_solves_pendulum_in_fewer_env_steps_than_sac(seed):
    sac_steps = json.loads(SAC_RUNS.read_text(encoding="utf-8"))[str(seed)]["env_steps"]
    outcome = flowrl.train(mbpo.plan(SACConfig(seed=seed)), stop_return=-200, stop_env_steps=sac_steps, progress=False)
    steps, score = outcome.report["env_steps"], outcome.report["eval_return_mean"]
    print(f"seed {seed}: {score:.0f} after {steps} env steps; sac takes {sac_steps}")
    assert score >= -200
    assert steps < sac_steps
