import json
import re

import gymnasium as gym
import pytest

from flowrl import ConfigError, EnvFactory, RemoteEnvs, RolloutWorkers
from flowrl.cli.main import main
from flowrl_plans import PPOConfig
from tests.envs.fakes import Counter
from tests.envs.multi_agent_fakes import Staggered, make_store, rollouts
from tests.rollout.harness import make_policy, sample

HERE = __name__


def pay_one(env):
    return gym.wrappers.TransformReward(env, lambda reward: 1.0)


def doubled(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


def doubled_together(env):
    return gym.wrappers.vector.TransformReward(env, lambda rewards: 2 * rewards)


def pay_seven(env):
    env.pay = lambda agent, action: 7.0
    return env


def forgetful(env):
    pass


def counters(num_envs):
    return gym.vector.SyncVectorEnv([lambda: pay_one(Counter())] * num_envs)


def rewards(workers):
    with workers:
        ((batch,), *_), *_ = sample(workers)
    return set(batch.reward[batch.valid].tolist())


@pytest.mark.parametrize("remote_envs", [None, RemoteEnvs()])
@pytest.mark.parametrize(
    ("maker", "wrappers", "paid"),
    [
        (Counter, [f"{HERE}:pay_one", doubled], 2),
        (Counter, [doubled, pay_one], 1),
        (counters, [f"{HERE}:doubled_together"], 2),
    ],
)
def test_the_first_wrapper_is_the_innermost(maker, wrappers, paid, remote_envs):
    env = EnvFactory(maker, wrappers=wrappers)
    workers = RolloutWorkers(env, make_policy(), envs_per_worker=2, remote_envs=remote_envs, executor="inline")
    assert rewards(workers) == {paid}


def test_an_id_with_a_native_vector_env_is_wrapped_one_by_one():
    env = EnvFactory("CartPole-v1", wrappers=["gymnasium.wrappers:TimeAwareObservation"])
    assert env.spaces.observation_space.shape == (5,)


def test_an_env_with_many_agents_takes_wrappers_of_its_own_kind():
    assert rewards(rollouts(EnvFactory(Staggered, wrappers=[pay_seven]), make_store()).actors) == {7}


@pytest.mark.parametrize(
    ("maker", "wrapper", "reason"),
    [
        (Counter, "FlattenObservation", "write 'FlattenObservation' as module:name"),
        (Counter, "gymnasium.wrappers:FlattenObservations", "did you mean 'FlattenObservation'"),
        (Counter, "gymnasium.wrappers:TimeLimit", "given only the env, but also needs max_episode_steps; name a"),
        (Staggered, doubled, "doubled cannot wrap Staggered: it raised"),
        (Counter, "gymnasium.wrappers.vector:FlattenObservation", "it is for vector envs"),
        (Counter, f"{HERE}:HERE", "is not a class or a function"),
        (Counter, forgetful, "must return the wrapped env, but returned None"),
        (counters, "gymnasium.wrappers:FlattenObservation", "takes those of gymnasium.wrappers.vector"),
        (Staggered, "gymnasium.wrappers:FlattenObservation", "for one env with one agent"),
    ],
)
def test_a_wrapper_that_does_not_fit_is_refused_with_the_reason(maker, wrapper, reason):
    with pytest.raises(ConfigError, match=reason):
        _ = EnvFactory(maker, wrappers=[wrapper]).agent_spaces


def test_a_subclass_keeps_its_own_field_of_that_name():
    class Own(PPOConfig):
        wrappers: int = 3

    assert Own().make_env().wrappers == ()


def test_check_env_plays_the_wrapped_env(capsys):
    assert main(["check-env", "CartPole-v1", "--wrappers", "gymnasium.wrappers:TimeAwareObservation"]) == 0
    assert re.search(r"\(5,\)", capsys.readouterr().out)


def evaluated(capsys, run_dir, *flags):
    capsys.readouterr()
    assert main(["eval", str(run_dir), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_eval_and_its_video_use_the_wrappers_of_the_runs_config_file(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(f"plan: pg\nhidden_sizes: [4]\nwrappers: [{HERE}:doubled]\n")
    run_dir = tmp_path / "run"
    assert (
        main(["train", "--config", str(tmp_path / "run.yaml"), "--run-dir", str(run_dir), "--stop-updates", "0"]) == 0
    )
    assert json.loads((run_dir / "config.json").read_text())["wrappers"] == [f"{HERE}:doubled"]
    for flags, paid in [([], 2), (["--wrappers"], 1), (["--video", str(tmp_path / "a.gif")], 2)]:
        figures = evaluated(capsys, run_dir, "--episodes", "1", *flags)
        assert figures["episode_return_mean"] == paid * figures["episode_length_mean"]


@pytest.mark.slow
def test_minigrid_is_learned_from_one_command_and_eval_needs_no_flag(tmp_path, capsys):
    pytest.importorskip("minigrid")
    command = "train ppo --env MiniGrid-Empty-5x5-v0 --wrappers minigrid.wrappers:ImgObsWrapper --stop-return 0.9"
    assert main([*command.split(), "--stop-env-steps", "200000", "--run-dir", str(tmp_path)]) == 0
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert min(last["episode_return_mean"], evaluated(capsys, tmp_path)["episode_return_mean"]) >= 0.9
