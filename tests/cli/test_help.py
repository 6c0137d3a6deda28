import re
import subprocess
import sys

import pytest

from flowrl.cli.main import COMMANDS, main
from flowrl.cli.registry import find_plan, registered
from flowrl.cli.train import Overrides
from flowrl.runs.config.base import config_fields
from flowrl.runs.config.options import RunOptions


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
