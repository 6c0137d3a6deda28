"""The manual: its Python blocks run, its links lead somewhere, and the operator reference is complete."""

import inspect
import pathlib
import re
import sys
import types

import pytest

import flowrl
from flowrl.dataflow.plan.schedules import Schedule
from flowrl.dataflow.plan.step import Step

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^(?P<indent> *)```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^(?P=indent)```", re.M | re.S)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def python_blocks(page):
    """Each block, compiled so that a traceback shows the page's own lines."""
    text = page.read_text(encoding="utf-8")
    for block in FENCE.finditer(text):
        if block["language"] == "python":
            code = re.sub(f"^{block['indent']}", "", block["code"], flags=re.M)
            yield compile("\n" * text.count("\n", 0, block.start("code")) + code, str(page), "exec")


def run_page(page, monkeypatch):
    """Runs the blocks as one script, and each test function right after the block that defines it."""
    script = types.ModuleType("__main__")  # As in a notebook, so that its classes reach Ray's workers by value.
    monkeypatch.setitem(sys.modules, "__main__", script)
    monkeypatch.setattr(sys, "path", list(sys.path))
    called = set()
    for block in python_blocks(page):
        exec(block, vars(script))
        for name, value in list(vars(script).items()):
            if name.startswith("test_") and inspect.isfunction(value) and value not in called:
                called.add(value)
                value()


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The headings' anchors, as GitHub makes them."""
    slugs = [
        re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in re.findall("(?m)^#+ (.+)", prose(page))
    ]
    return {slug + (f"-{n}" if (n := slugs[:index].count(slug)) else "") for index, slug in enumerate(slugs)}


def broken_links(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
                yield link


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name == "sweeps.md"))  # It trains four times.
        for page in PAGES
        if "```python" in page.read_text("utf-8")
    ],
)
def test_its_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, monkeypatch)


@each_page
def test_its_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


def test_a_failing_test_function_and_broken_links_are_noticed(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    blocks = "```python\nn = 1\n```\n```python\n# comment\ndef test_n():\n    assert n == 2, 'ran'\n```\n"
    page.write_text(f"# A `title`\n{blocks}[a](#a-title) [b](#comment) [c](gone.md) [d](page.md#a-title)\n")
    assert list(broken_links(page)) == ["#comment", "gone.md"]
    with pytest.raises(AssertionError, match="ran"):
        run_page(page, monkeypatch)


def test_the_operator_reference_has_a_row_for_every_public_stage_and_no_other():
    public = {name: getattr(flowrl, name) for name in flowrl.__all__}
    kinds = (Step, Schedule, flowrl.Stream)
    stages = {name: value for name, value in public.items() if isinstance(value, type) and issubclass(value, kinds)}
    rows = dict(re.findall(r"(?m)^\| `([A-Z]\w+)\b(.*)", prose(ROOT / "docs" / "operators.md")))
    assert rows.keys() == stages.keys()
    for name, stage in stages.items():
        if issubclass(stage, flowrl.Operator) and stage is not flowrl.Operator:
            assert rows[name].endswith("| Driver |") == stage.driver_only, f"where {name} runs"
        parameters = inspect.signature(stage.__init__).parameters.values()
        if stage.__init__ is not object.__init__:
            missing = [p.name for p in parameters if p.name != "self" and p.name not in rows[name].partition("`")[0]]
            assert missing == [], f"arguments of {name}"
