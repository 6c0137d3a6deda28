"""What pip installs works by itself, outside the checkout."""

import json
import os
import pathlib
import subprocess
import sys
import tomllib

import pytest

ROOT = pathlib.Path(__file__).parents[1]


@pytest.mark.parametrize(
    "source", [ROOT, pytest.param(f"git+{ROOT.as_uri()}", marks=pytest.mark.slow)], ids=["wheel", "git"]
)
def test_an_installed_flowrl_has_its_plans_presets_and_public_names_and_trains_on_ray(tmp_path, source):
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    script = (
        "import flowrl, flowrl.testing, flowrl_plans\n"
        "from flowrl.cli.main import main\n"
        "for package in (flowrl, flowrl.testing, flowrl_plans):\n"
        f"    assert package.__file__.startswith({str(site)!r}), package.__file__\n"
        "    assert all(getattr(package, name) for name in package.__all__)\n"
        "main(['plans'])\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(site)}
    listed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    plans, _, presets = listed.partition("\n\n")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert [line.split()[0] for line in plans.splitlines()] == sorted(project["entry-points"]["flowrl.plans"])
    shipped = sorted(path.stem for path in (ROOT / "plans" / "flowrl_plans" / "presets").glob("*.yaml"))
    assert [line.split()[0] for line in presets.splitlines()[1:]] == shipped
    assert sorted(path.name for path in site.iterdir() if "." not in path.name) == ["bin", "flowrl", "flowrl_plans"]

    command = "train apex --env CartPole-v1 --num-workers 1 --num-shards 1 --stop-updates 4 --run-dir run"
    subprocess.run([site / "bin" / "flowrl", *command.split()], cwd=tmp_path, env=environment, check=True)
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])["updates"] >= 4
