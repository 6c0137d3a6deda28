import json
import sys

import pytest

from flowrl.cli.main import main
from flowrl.runs.config.presets import load_preset

PLANS = """
import itertools, flowrl

class Settings(flowrl.Config):
    a: int = 0
    b: int = 0
    c: int = 0
    d: int = 0

class Count(flowrl.Operator):
    def process(self, item):
        self.context.count("updates")
        yield item

def plan(config: Settings):
    return itertools.count() | Count()

def other(config: Settings):
    return itertools.count() | Count()
"""


@pytest.fixture(autouse=True)
def shelf(tmp_path, monkeypatch):
    """An installed package with two plans and a preset."""
    site = tmp_path / "site"
    files = {
        "shelf/__init__.py": PLANS,
        "shelf/presets/tiny-count.yaml": "# Counts to 3.\nplan: shelf:plan\nb: 2\nc: 2\nd: 2\nstop_updates: 3\n",
        "shelf-1.dist-info/METADATA": "Name: shelf\nVersion: 1\n",
        "shelf-1.dist-info/entry_points.txt": "[flowrl.presets]\nshelf = shelf.presets\n",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)
    yield site
    for name in ("shelf", "shelf.presets"):
        sys.modules.pop(name, None)


def stored(tmp_path, *keys):
    settings = json.loads((tmp_path / "run" / "config.json").read_text())
    return [settings[key] for key in keys]


def test_flags_win_over_the_file_over_a_resumed_runs_settings_over_the_preset(tmp_path, capsys):
    resume = ["train", "--preset", "tiny-count", "--run-dir", "run", "--resume"]
    assert main([*resume, "--b", "1", "--c", "1", "--stop-updates", "5"]) == 0
    assert stored(tmp_path, "a", "b", "c", "d", "stop_updates") == [0, 1, 1, 2, 5]
    assert not capsys.readouterr().err
    (tmp_path / "mine.yaml").write_text("c: 3\nd: 3\n")
    assert main([*resume, "--config", "mine.yaml", "--d", "4", "--stop-seconds", "60"]) == 0
    assert stored(tmp_path, "a", "b", "c", "d", "stop_updates") == [0, 1, 3, 4, 5]
    assert "keeps its own b, stop_updates, not the preset's" in capsys.readouterr().err


def test_a_config_file_can_name_a_preset_which_names_the_plan(tmp_path):
    (tmp_path / "mine.yaml").write_text("preset: Tiny_Count\nc: 3\nrun_dir: run\n")
    assert main(["train", "--config", "mine.yaml"]) == 0
    assert stored(tmp_path, "plan", "b", "c") == ["shelf:plan", 2, 3]


def test_graph_takes_a_preset_with_or_without_its_plan(capsys):
    assert main(["graph", "--preset", "tiny-count"]) == 0
    drawn = capsys.readouterr().out
    assert "Count" in drawn
    assert main(["graph", "shelf:plan", "--preset", "tiny-count"]) == 0
    assert capsys.readouterr().out == drawn


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--preset tiny-cont", "unknown preset 'tiny-cont'; did you mean 'tiny-count'?"),
        ("shelf:other --preset tiny-count", "tiny-count is for shelf:plan, not shelf:other"),
        ("--preset tiny-count --config other.yaml", "tiny-count is for shelf:plan, not shelf:other"),
        ("--preset planless", "must name its plan"),
        ("--preset misspelt", "misspelt.yaml: shelf:plan has no setting 'aa'"),
    ],
)
def test_a_wrong_preset_gets_one_line_and_status_2(shelf, tmp_path, capsys, command, message):
    (tmp_path / "other.yaml").write_text("plan: shelf:other\n")
    (shelf / "shelf/presets/planless.yaml").write_text("a: 1\n")
    (shelf / "shelf/presets/misspelt.yaml").write_text("plan: shelf:plan\naa: 1\n")
    assert main(["train", *command.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_plans_lists_presets_after_the_plans_even_if_a_package_is_broken(shelf, capsys):
    with (shelf / "shelf-1.dist-info/entry_points.txt").open("a") as file:
        file.write("broken = shelf.gone\n")
    assert main(["plans"]) == 0
    output, errors = capsys.readouterr()
    assert "tiny-count Counts to 3." in " ".join(output.partition("\n\nPresets")[2].split())
    assert "the presets in shelf.gone cannot be loaded" in errors


def test_load_preset_gives_only_the_fields_of_the_plans_config():
    assert load_preset("tiny-count") == {"b": 2, "c": 2, "d": 2}
