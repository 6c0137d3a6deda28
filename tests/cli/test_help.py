import re
import subprocess
import sys

import pytest

from flowrl.cli.main import COMMANDS, main
from flowrl.cli.registry import find_plan, registered
from flowrl.cli.train import Overrides
from flowrl.runs.config.base import config_fields
from flowrl.runs.config.options import RunOptions
from tests.datasets.logs import OFFLINE


@pytest.fixture
def explained(capsys, monkeypatch):
    """What the help says of each flag, after its name and placeholder."""
    monkeypatch.setenv("COLUMNS", "1000")

    def read(*command):
        with pytest.raises(SystemExit, match="0"):
            main([*command, "--help"])
        entries = re.findall(r"(?m)^  (--[\w-]+)(?: \S+)*(?:\n {4,}| {2,})?(.*)", capsys.readouterr().out)
        return dict(entries)

    return read


@pytest.mark.parametrize("plan", registered())
def test_a_plans_help_explains_each_setting_with_its_default(plan, explained):
    flags = explained("train", plan)
    for config_class in (find_plan(plan).config_class, RunOptions, Overrides):
        for field in config_fields(config_class):
            text = flags[f"--{field.name.replace('_', '-')}"]
            assert re.fullmatch(r"\S.{8,}\. (Default:|By default).+\.", text), field.name


@pytest.fixture
def groups(capsys):
    """The flags under each of the help's titles."""

    def read(*command):
        with pytest.raises(SystemExit, match="0"):
            main([*command, "--help"])
        sections = re.findall(r"(?m)^(\w[^\n]*):\n((?:  .*\n)+)", capsys.readouterr().out)
        return {title: re.findall(r"(?m)^  (--[\w-]+)", text) for title, text in sections}

    return read


@pytest.mark.parametrize("plan", registered())
def test_no_built_in_setting_is_left_without_a_group(plan, groups):
    found = groups("train", plan)
    left = {title: found[title] for title in (f"settings of {plan}", "the run", "actors", "options") if title in found}
    assert left == {}, "add these to the groups in flowrl/cli/flags.py"
    title, flags = next(iter(found.items()))
    assert (title, flags[0]) == ("most used", "--dataset" if plan.replace("-", "_") in OFFLINE else "--env")
    assert len(flags) <= 12


OWN_PLANS = """
import dataclasses, flowrl, flowrl_plans

class Mine(flowrl_plans.DQNConfig):
    bonus: float = flowrl.option(0.1, "The weight of the bonus.")
    noisy: bool = flowrl.option(False, "Add noise to the rewards.")
    gamma: float = 0.9

@dataclasses.dataclass
class Plain:
    capacity: int = 3

def mine(config: Mine): ...
def plain(config: Plain): ...
"""


def test_a_users_own_settings_come_right_after_the_most_used(groups, tmp_path, monkeypatch):
    (tmp_path / "grouped_plans.py").write_text(OWN_PLANS)
    monkeypatch.syspath_prepend(tmp_path)
    mine, plain = groups("train", "grouped_plans:mine"), groups("train", "grouped_plans:plain")
    assert list(mine)[:2] == ["most used", "settings of grouped_plans:mine"]
    assert sorted(mine["settings of grouped_plans:mine"]) == ["--bonus", "--noisy"]
    assert "--gamma" in mine["the algorithm"]
    assert list(plain.items())[1] == ("settings of grouped_plans:plain", ["--capacity"])
    assert "--seed" in plain["most used"]


def test_defaults_are_the_plans_own_and_are_shown_as_they_would_be_typed(explained):
    flags = explained("train", "appo")
    defaults = [flags[flag].partition("Default: ")[2] for flag in ("--num-workers", "--hidden-sizes", "--stop-return")]
    assert defaults == ["2.", "64 64.", "none."]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_explains_its_flags(command, explained):
    assert [flag for flag, text in explained(command).items() if not text] == []


def test_the_top_level_help_loads_no_library():
    script = (
        "import sys; before = set(sys.modules); from flowrl.cli.main import main; main(['--help'])\n"
        "print(sorted({name.partition('.')[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("['flowrl', 'lazy_loader']\n")
