import json
import xml.etree.ElementTree

import numpy as np
import pytest

from flowrl.cli.main import main
from flowrl.runs.curves import PastRun, align, group_runs, label_groups


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_run(folder, seed=0, points=((10, 1), (20, 2)), metric="episode_return_mean", **settings):
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps({"seed": seed}))
    if settings:
        (folder / "config.json").write_text(json.dumps({"seed": seed, "env": "CartPole-v1", **settings}))
    reports = [{"elapsed_s": x / 10, "env_steps": x, "updates": x, "never": None, metric: y} for x, y in points]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(report) + "\n" for report in reports) + '{"elapsed')
    return PastRun.read(folder.relative_to(folder.parent))


def test_runs_that_differ_only_in_seed_are_grouped_and_labelled_by_what_differs(tmp_path):
    runs = [
        make_run(tmp_path / "a", 0, plan="ppo", learning_rate=3e-4, clip=0.2, stop_updates=5),
        make_run(tmp_path / "b", 0, plan="ppo", learning_rate=1e-3, clip=0.2),
        make_run(tmp_path / "c", 1, plan="ppo", learning_rate=3e-4, clip=0.2, stop_updates=9),
        make_run(tmp_path / "d", 0, plan="dqn", learning_rate=1e-2),
    ]
    groups = group_runs(runs)
    assert [[run.path.name for run in group] for group in groups] == [["a", "c"], ["b"], ["d"]]
    assert label_groups(groups) == ["ppo, learning_rate=0.0003", "ppo, learning_rate=0.001", "dqn"]
    assert label_groups(groups[:2]) == ["learning_rate=0.0003", "learning_rate=0.001"]
    assert label_groups(groups[:1]) == ["ppo"]


def test_runs_without_settings_are_grouped_only_by_their_paths(tmp_path):
    groups = group_runs([make_run(tmp_path / f"{name}-{seed}", seed) for name in ("v1", "v2") for seed in (1, 2)])
    assert (label_groups(groups), [len(group) for group in groups]) == (["v1-*", "v2-*"], [2, 2])


def test_curves_are_interpolated_but_never_extended(tmp_path):
    long = make_run(tmp_path / "a", points=[(0, None), (10, 0), (30, 9), (30, 4)])
    short = make_run(tmp_path / "b", points=[(10, 1), (20, 1)])
    xs, ys = align([run.curve("env_steps", "episode_return_mean") for run in (long, short)])
    np.testing.assert_array_equal([xs, *ys], [[10, 20, 30], [0, 2, 4], [1, 1, np.nan]])


def test_the_picture_has_a_band_and_names_stay_text(tmp_path, capsys):
    metric = r"$\bad{$/loss"
    for name, seed, plan in (("a", 0, "_x$^$"), ("b", 1, "_x$^$"), ("c", 0, "<b>\x1b")):
        make_run(tmp_path / name, seed, metric=metric, plan=plan)
    (tmp_path / "job.log").touch()
    assert (
        main(["plot", "a", "b", "c", "./a", "job.log", "--metric", metric, "--x", "elapsed_s", "--out", "o/p.svg"]) == 0
    )
    picture = xml.etree.ElementTree.parse("o/p.svg").getroot()
    assert {metric, "_x$^$ (2 runs)", r"<b>\x1b", "seconds", "CartPole-v1"} <= set(picture.itertext())
    assert any("FillBetween" in node.get("id", "") for node in picture.iter())
    assert "left out: job.log is a file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a gone", "there is no folder gone"),
        (".", "for the runs in it, give *"),
        ("a --metric episode_return", "did you mean 'episode_return_mean'?"),
        ("a --x steps", "no run reports 'steps'"),
        ("a --metric never", "no run has a value of never"),
        ("a --out a.txt", "--out must end in .png, .svg or .pdf"),
        ("a --out a/run.json/a.png", "cannot write a/run.json/a.png"),
    ],
)
def test_a_mistake_is_named(tmp_path, capsys, arguments, message):
    make_run(tmp_path / "a")
    assert main(["plot", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
