"""Every example, as a user has it: one short file in a folder outside the checkout, run by `flowrl train`."""

import ast
import json
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from tests.tiers import quick_only

EXAMPLES = pathlib.Path(__file__).parents[2] / "docs" / "examples"
SMALL = "--num-workers 2 --envs-per-worker 2 --fragment-length 8"
RUNS = {  # Each example's flags, and a figure in the reports that only its own code makes.
    "rnd": (f"{SMALL} --warmup-rows 32 --batch-size 8 --hidden-sizes 4 --eval-every-updates 0", "bonus"),
    "own_network": (f"{SMALL} --width 4 --epochs 1 --minibatches 1", "drift"),
    "curriculum": (f"{SMALL} --epochs 1 --minibatches 1 --hidden-sizes 4 --threshold 0.1", "episode_info/length"),
    "evolution": ("", "episode_return_mean"),
    "maml": ("--num-workers 2 --envs-per-worker 4 --hidden-sizes 4", "return_after"),
    "mbpo": (f"{SMALL} --warmup-rows 500 --batch-size 8 --hidden-sizes 4 --rows-per-env-step 8", "model/updates"),
}
ENVS = {"maml": "reach"}  # The examples that have their env in a second file.
SCRIPTS = ("with_optuna", "with_wandb")  # test_reporter_examples.py runs these.


def test_every_example_is_run_and_listed():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*RUNS, *SCRIPTS, *ENVS.values()}
    page = (EXAMPLES.parent / "write-a-plan.md").read_text(encoding="utf-8")
    assert [name for name in RUNS if f"flowrl train {name}:plan" not in page] == []


@pytest.mark.parametrize("name", [*RUNS, *SCRIPTS, *ENVS.values()])
def test_it_is_under_sixty_lines_of_the_public_api(name):
    source = (EXAMPLES / f"{name}.py").read_text(encoding="utf-8")
    assert len(source.splitlines()) < 60
    nodes = list(ast.walk(ast.parse(source)))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {module for module in modules if module.startswith("flowrl")} <= {"flowrl", "flowrl_plans"}
    assert [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")] == []


@pytest.mark.parametrize("executor", ["inline", pytest.param("ray", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", quick_only(RUNS, "own_network", "evolution"))
def test_it_trains_from_a_folder_of_its_own(name, executor, tmp_path):
    for module in {name, ENVS.get(name, name)}:
        shutil.copy(EXAMPLES / f"{module}.py", tmp_path)
    flags, figure = RUNS[name]
    command = [pathlib.Path(sys.executable).with_name("flowrl"), "train", f"{name}:plan", *flags.split()]
    command += ["--executor", executor, "--stop-env-steps", "600", "--run-dir", "run"]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr

    reports = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert reports[-1]["env_steps"] >= 600
    assert reports[-1]["updates"] > 0
    assert reports[-1]["restarts"] == 0
    assert max(abs(report.get(figure) or 0) for report in reports) > (1 if name == "curriculum" else 0)
