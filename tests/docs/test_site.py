"""What `make docs` builds from. Its strict mode checks the navigation and the links."""

import importlib
import pathlib
import re

from docs.tools import public, reference
from flowrl.cli.main import COMMANDS

ROOT = pathlib.Path(__file__).parents[2]


def test_the_api_reference_has_each_public_name_once_and_no_empty_topic():
    pages = reference.pages()
    listed = [name for page in pages.values() for name in re.findall(r"(?m)^ +heading: (\S+)", page)]
    names = [f"{module}.{name}" for module in public.MODULES for name in importlib.import_module(module).__all__]
    assert sorted(listed) == sorted(names)
    assert [topic for topic, page in pages.items() if ":::" not in page] == []
    assert [page for page in pages.values() if re.search(r"members: .*[ \[]_", page)] == []


def test_the_page_of_operators_has_a_row_for_every_public_stage_and_no_other():
    rows = re.findall(r"(?m)^\| \[`(\w+)`\]\S+ \| (.*)", reference.operators_page())
    assert sorted(name for name, _ in rows) == sorted(reference.public_stages()), (
        "see STAGES in docs/tools/reference.py"
    )
    assert dict(rows)["BroadcastWeights"].endswith(". | Driver |")
    assert dict(rows)["Map"].endswith(". | Anywhere |")


def test_the_page_of_commands_has_the_help_of_each():
    page = reference.commands_page()
    assert re.findall(r"(?m)^usage: flowrl (\S+)", page) == ["COMMAND", *COMMANDS]
    assert "--clip X" in page


def test_every_public_class_and_function_has_a_docstring():
    defined = {name: value for name, value in public.public_api().items() if hasattr(value, "__qualname__")}
    assert [
        name for name, value in defined.items() if value.__module__.startswith("flowrl") and not value.__doc__
    ] == []


def test_the_manual_and_its_examples_import_only_from_public_modules():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("docs/examples/*.py")]:
        imported = re.findall(r"(?m)^ *(?:from|import) (flowrl[\w.]*)", page.read_text(encoding="utf-8"))
        assert set(imported) <= set(public.MODULES), page.name


def test_the_overview_names_every_stage_for_those_who_build_no_site():
    rows = re.findall(r"(?m)^\| .* \| (`.*)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"))
    assert [re.findall(r"\w+", row) for row in rows] == [names.split() for names in reference.STAGES.values()]
