import json
import sys

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from flowrl.cli.evaluation.video import FilmedEnv
from flowrl.cli.main import main
from tests.runs import toys

pytestmark = pytest.mark.filterwarnings(r"ignore:os\.fork")  # Reading a video back forks.


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    return toys.train(toys.ppo(), run_dir=tmp_path_factory.mktemp("run"), stop_updates=0).run_dir


class Red(CartPoleEnv):
    """It takes no render_mode, and its pictures have an odd size."""

    def __init__(self):
        super().__init__()

    def render(self):
        return np.full((15, 21, 3), (255, 0, 0), np.uint8)


class Blind(Red):
    render = gym.Env.render


class Dark(Red):
    def render(self):
        return None


def evaluate(run_dir, video, *flags):
    return main(["eval", str(run_dir), "--episodes", "2", "--json", "--video", str(video), *flags])


def frames(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    width, height = next(reader)["size"]
    return [np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader]


def test_every_step_of_every_episode_is_filmed_and_the_figures_stay_the_same(run_dir, tmp_path, capsys):
    assert main(["eval", str(run_dir), "--episodes", "2", "--json"]) == 0
    assert evaluate(run_dir, tmp_path / "new" / "a:b.mp4") == 0
    plain, filmed = map(json.loads, capsys.readouterr().out.splitlines())
    seen = frames(tmp_path / "new" / "a:b.mp4")
    assert (filmed, len(seen), seen[0].shape) == (plain, 2 * (plain["episode_length_mean"] + 1), (400, 600, 3))
    assert np.abs(seen[0].astype(int) - seen[-1]).max() > 100


@pytest.mark.parametrize("name", ["a.mp4", "a.webm", "a.GIF"])
def test_each_format_keeps_the_colours(run_dir, tmp_path, name):
    assert evaluate(run_dir, tmp_path / name, "--env", f"{__name__}:Red") == 0
    np.testing.assert_allclose(frames(tmp_path / name)[0][5, 5], (255, 0, 0), atol=12)


def test_a_game_is_filmed(tmp_path, capsys):
    toys.train(toys.ppo(env="pettingzoo/classic/tictactoe_v3"), run_dir=tmp_path / "run", stop_updates=0)
    assert (
        evaluate(tmp_path / "run", tmp_path / "a.mp4", "--opponent", "random", "--env-kwargs", "{screen_height: 90}")
        == 0
    )
    assert len(frames(tmp_path / "a.mp4")) == 2 * (json.loads(capsys.readouterr().out)["episode_length_mean"] + 1)


def test_an_atari_game_is_shown_as_the_policy_sees_it():
    env = FilmedEnv("ALE/Pong-v5", {})
    obs = env.spaces.observation_space.sample()
    np.testing.assert_array_equal(env.picture(obs)[::4, ::4, 1], obs[-1])


@pytest.mark.parametrize(("env", "reason"), [("Blind", "raised NotImplementedError"), ("Dark", "returned NoneType")])
def test_an_env_that_cannot_render_is_named_and_an_earlier_video_stays(run_dir, tmp_path, capsys, env, reason):
    (tmp_path / "a.mp4").write_text("earlier")
    assert evaluate(run_dir, tmp_path / "a.mp4", "--env", f"{__name__}:{env}") == 2
    assert f"{env} cannot be filmed, because its render() {reason}" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_an_unknown_format_and_a_missing_extra_are_named(run_dir, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert (evaluate(run_dir, tmp_path / "a.avi"), evaluate(run_dir, tmp_path / "a.mp4")) == (2, 2)
    unknown, missing = capsys.readouterr().err.splitlines()
    assert "must end in .mp4, .webm, .gif" in unknown
    assert "pip install '/path/to/flowrl[video]'" in missing
