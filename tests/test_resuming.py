"""`make test-slow` and `make bench` go on where they were interrupted."""

import os
import pathlib
import shutil
import subprocess
import sys

from benchmarks.harness.field import WORKLOADS

ROOT = pathlib.Path(__file__).parents[1]
CONFTEST = """
from resuming import Resuming

def pytest_configure(config):
    config.pluginmanager.register(Resuming(config))
"""
TESTS = """
import os, pytest

@pytest.mark.parametrize("name", "abc")
def test_it(name):
    with open("ran", "a") as file:
        file.write(name)
    if name == os.environ["DIES"]:
        os._exit(9)
    assert name != os.environ["FAILS"]
"""


def test_only_tests_that_have_not_passed_run_again_until_all_have(tmp_path):
    shutil.copy(ROOT / "tests" / "resuming.py", tmp_path)
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_some.py").write_text(TESTS)

    def run(*flags, dies="", fails=""):
        (tmp_path / "ran").write_text("")
        environment = {"DIES": dies, "FAILS": fails, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", *flags]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        return (tmp_path / "ran").read_text(), done.returncode

    assert [run(dies="b"), run(fails="b"), run(), run()] == [("ab", 9), ("bc", 1), ("b", 0), ("abc", 0)]
    assert run(fails="b") == ("abc", 1)
    (tmp_path / "mended.py").write_text("mended = True")
    assert run(fails="a") == ("bac", 1)
    assert [run("-k", "[b]"), run()] == [("", 0), ("ab", 0)]


def test_make_bench_repeats_no_finished_step_until_all_are_finished_or_the_code_changes(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    for name in ("pyproject.toml", "constraints.txt", ".venv/.installed"):
        (tmp_path / name).touch()
    (python := tmp_path / ".venv" / "bin" / "python").write_text('#!/bin/sh\necho "$*" >>ran\n[ "$3" != "$FAILS" ]\n')
    python.chmod(0o755)
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    (tmp_path / "benchmarks" / "results").mkdir(parents=True)

    def run(fails="nothing"):
        (tmp_path / "ran").write_text("")
        subprocess.run(["make", "bench"], cwd=tmp_path, env={"PATH": os.defpath, "FAILS": fails}, capture_output=True)
        return (tmp_path / "ran").read_text().splitlines()

    first = run(fails="dqn")
    (tmp_path / "benchmarks" / "results" / "ppo.json").write_text("{}")
    rest, whole = run(), run()
    assert first[-1] == rest[0] == "benchmarks/throughput.py --only dqn"
    assert first[:-1] + rest == whole
    assert {line.split()[-1] for line in whole if "--only" in line} == set(WORKLOADS)
    run(fails="dqn")
    (tmp_path / "benchmarks" / "throughput.py").write_text("changed = True")
    assert run() == whole
