import importlib
import shutil
import sys
import tempfile

import pytest

from flowrl.runtime import local_modules

FILES = {
    "my_env.py": "import my_sim\ndef later():\n    from my_late import thing\n",
    "my_late.py": "thing = 1",
    "my_sim/__init__.py": "",
    "my_sim/assets/arm.xml": "<arm/>",
    "my_sim/huge.bin": "x" * 200,
    "my_sim/env/pyvenv.cfg": "",
    "my_sim/env/lib/other.py": "",
    "my_sim/runs/a/metrics.jsonl": "",
    "my_sim/runs/a/checkpoints/arrays": "",
    "my_sim/.git/config": "",
    "unused.py": "",
    "json/notes.py": "",
    "data/big.csv": "",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "project"
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.syspath_prepend(root)
    monkeypatch.setattr(local_modules, "MAX_DATA_FILE_BYTES", 100)
    monkeypatch.setattr(local_modules, "_local_roots", lambda: [root])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    importlib.import_module("my_env")
    yield root
    for name in ("my_env", "my_sim", "my_late"):
        sys.modules.pop(name, None)


def test_what_is_imported_travels_and_runs_and_venvs_do_not(project, caplog):
    files = local_modules.collect()[str(project)]
    assert sorted(files) == ["my_env.py", "my_late.py", "my_sim/__init__.py", "my_sim/assets/arm.xml"]
    assert "huge.bin" in caplog.text


def test_a_node_that_sees_the_same_files_uses_them_in_place(project):
    sources = local_modules.collect()
    sys.path.remove(str(project))
    local_modules.install(sources)
    assert sys.path[0] == str(project)


@pytest.mark.parametrize("change", [shutil.rmtree, lambda root: (root / "my_late.py").write_text("thing = 2")])
def test_a_node_without_the_same_files_gets_the_drivers(project, change):
    sources = local_modules.collect()
    change(project)
    local_modules.install(sources)
    assert importlib.import_module("my_late").thing == 1


def test_installed_packages_are_not_local():
    assert not any(pytest.__file__.startswith(f"{root}/pytest/") for root in local_modules._local_roots())
