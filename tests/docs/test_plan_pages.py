"""What the manual says of the built-in plans and presets is what they are."""

import ast
import inspect
import re
import textwrap

import pytest

import flowrl
import flowrl_plans
from flowrl.cli.main import main
from tests.datasets.logs import OFFLINE
from tests.docs.test_pages import PAGES, ROOT
from tests.plans.toys import CONFIGS

INDEX = (ROOT / "docs" / "plans.md").read_text()
DRAWINGS = [
    found
    for page in PAGES
    for found in re.findall(r"^\$ flowrl graph ([\w-]+)\n(.*?)^(?:```|\$ )", page.read_text(), re.S | re.M)
]
PRESETS = sorted((ROOT / "plans" / "flowrl_plans" / "presets").glob("*.yaml"))


def wiring_lines(function):
    function = inspect.unwrap(function)
    source = textwrap.dedent(inspect.getsource(function))
    definition = ast.parse(source).body[0]
    body = source.splitlines()[definition.body[bool(ast.get_docstring(definition))].lineno - 1 :]
    calls = [node.func for node in ast.walk(definition) if isinstance(node, ast.Call)]
    called = {function.__globals__.get(call.id) for call in calls if isinstance(call, ast.Name)}
    helpers = [one for one in called if inspect.isfunction(one) and one.__module__.startswith("flowrl_plans")]
    return len(body) + sum(map(wiring_lines, helpers))


def test_each_plans_lines_are_listed_and_are_at_most_half_of_rllib_flows():
    listed = re.findall(r"(?m)^\| `([\w-]+)` .* \| (\d+) \|", INDEX)
    counted = {name: wiring_lines(getattr(flowrl_plans, name)) for name in (*CONFIGS, *OFFLINE, "ppo_dqn", "league")}
    assert {name.replace("-", "_"): int(lines) for name, lines in listed} == counted
    assert all(
        counted[name] <= theirs / 2 for name, theirs in {"ppo": 32, "dqn": 52, "apex": 97, "impala": 101}.items()
    )


@pytest.mark.parametrize(("name", "drawing"), DRAWINGS, ids=[name for name, _ in DRAWINGS])
def test_a_drawing_is_current(name, drawing, capsys):
    assert main(["graph", name]) == 0
    drawn, shown = (text.partition("resources\n")[0] for text in (capsys.readouterr().out, drawing))
    kept = re.split(r"(?m)^[ │]*\.\.\.\n", shown)  # A page trims a drawing with lines of three dots.
    assert re.fullmatch(".*".join(map(re.escape, kept)), drawn, re.S), drawn


@pytest.mark.parametrize("file", PRESETS, ids=lambda file: file.stem)
def test_a_preset_is_listed_and_makes_a_sound_plan(file):
    assert f"`{file.stem}`" in INDEX
    assert file.read_text().partition("\n")[0].endswith("."), "flowrl plans shows only the first line"
    name, settings = file.stem.partition("-")[0], flowrl.load_preset(file.stem)
    if file.stem.endswith(("box2d", "mujoco", "brax")):  # The tests do without those extras.
        settings["env"] = "CartPole-v1" if file.stem.endswith("box2d") else "Pendulum-v1"
    if file.stem.endswith(("atari", "pong")) and "capacity" in settings:  # And without that much memory.
        settings["capacity"] = settings["warmup_rows"]
    getattr(flowrl_plans, name)(CONFIGS[name](**settings)).check()
