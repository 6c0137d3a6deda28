"""The built wheel works by itself, outside the checkout."""

import os
import pathlib
import subprocess
import sys
import tomllib

ROOT = pathlib.Path(__file__).parents[1]


def test_the_wheel_has_the_command_the_plans_and_the_public_names(tmp_path):
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, ROOT], check=True)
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
    assert (site / "bin" / "flowrl").exists()
    assert sorted(path.name for path in site.iterdir() if "." not in path.name) == ["bin", "flowrl", "flowrl_plans"]
