"""What the manual says of the built-in plans and presets is what they are."""

import ast
import inspect
import re
import textwrap

import pytest

import flowrl
import flowrl_plans
from flowrl.cli.main import main
from flowrl_plans.td3 import TD3Config
from tests.docs.test_pages import PAGES, ROOT
from tests.plans.toys import CONFIGS, PLANS

INDEX = (ROOT / "docs" / "plans.md").read_text()
DRAWINGS = [
    found
    for page in PAGES
    for found in re.findall(r"```console\n\$ flowrl graph (\S+)\n(.*?)```", page.read_text(), re.S)
]
PRESETS = sorted((ROOT / "plans" / "flowrl_plans" / "presets").glob("*.yaml"))
HELPERS = {"a2c(": flowrl_plans.a2c, "td3(": flowrl_plans.td3, "make_td3_learner(": TD3Config.make_td3_learner}
HELPERS["make_actor_critic("] = flowrl_plans.A2CConfig.make_actor_critic
HELPERS["make_advantages("] = flowrl_plans.A2CConfig.make_advantages
HELPERS["make_store("] = flowrl_plans.PPODQNConfig.make_store
HELPERS["make_league("] = flowrl_plans.LeagueConfig.make_league
HELPERS["make_learners("] = flowrl_plans.LeagueConfig.make_learners


def wiring_lines(function):
    source = textwrap.dedent(inspect.getsource(function))
    definition = ast.parse(source).body[0]
    body = source.splitlines()[definition.body[bool(ast.get_docstring(definition))].lineno - 1 :]
    return len(body) + sum(wiring_lines(helper) for call, helper in HELPERS.items() if call in "".join(body))


def test_each_plans_lines_are_listed_and_are_at_most_half_of_rllib_flows():
    listed = re.findall(r"(?m)^\| \[`([\w-]+)`\].* \| (\d+) \|", INDEX)
    counted = {name: wiring_lines(getattr(flowrl_plans, name)) for name in (*PLANS, "ppo_dqn", "league")}
    assert {name.replace("-", "_"): int(lines) for name, lines in listed} == counted
    assert all(
        counted[name] <= theirs / 2 for name, theirs in {"ppo": 32, "dqn": 52, "apex": 97, "impala": 101}.items()
    )


@pytest.mark.parametrize(("name", "drawing"), DRAWINGS, ids=[name for name, _ in DRAWINGS])
def test_a_drawing_is_current(name, drawing, capsys):
    assert main(["graph", name]) == 0
    assert capsys.readouterr().out.partition("resources\n")[0] == drawing.partition("resources\n")[0]


@pytest.mark.parametrize("file", PRESETS, ids=lambda file: file.stem)
def test_a_preset_is_listed_and_makes_a_sound_plan(file):
    assert f"`{file.stem}`" in INDEX
    name, settings = file.stem.partition("-")[0], flowrl.load_preset(file.stem)
    if file.stem.endswith(("box2d", "mujoco")):  # The tests do without those extras.
        settings["env"] = "CartPole-v1" if file.stem.endswith("box2d") else "Pendulum-v1"
    if file.stem.endswith("atari") and "capacity" in settings:  # And without that much memory.
        settings["capacity"] = settings["warmup_rows"]
    getattr(flowrl_plans, name)(CONFIGS[name](**settings)).check()
