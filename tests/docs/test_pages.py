"""The manual's examples run, and its links lead somewhere. docs/contributing.md says how examples are written."""

import contextlib
import dataclasses
import importlib
import inspect
import os
import pathlib
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import types

import gymnasium
import pytest

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^(?P<indent> *)```(?P<language>\w*)(?P<options>[^\n]*)\n(?P<code>.*?)^(?P=indent)```", re.M | re.S)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)", re.M)  # A backslash at the end of a line continues the command.
OUTSIDE = re.compile(r"\bray (start|stop|up)\b|\bpip install\b|\bgit clone\b")  # These reach beyond the page's folder.
TIMED_OUT, PIPE_CLOSED = 124, 128 + signal.SIGPIPE
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@dataclasses.dataclass(frozen=True)
class Block:
    """A fenced block of a page."""

    page: pathlib.Path
    line: int
    language: str
    code: str
    title: str | None
    fails: bool
    not_run: bool

    @property
    def kind(self):
        """What the tests do with the block: "file" is saved, "python" and "console" are run, and others are not."""
        return "not run" if self.not_run else "file" if self.title else self.language

    def compiled(self):
        """The code, compiled so that a traceback shows the page's own lines."""
        return compile("\n" * self.line + self.code, str(self.page), "exec")


def blocks(page):
    text = page.read_text(encoding="utf-8")
    for found in FENCE.finditer(text):
        before = text[: found.start()].rstrip().rpartition("\n")[2].strip()
        title = re.search(r'title="([^"]+)"', found["options"])
        yield Block(
            page=page,
            line=text.count("\n", 0, found.start("code")),
            language=found["language"],
            code=re.sub(f"(?m)^{found['indent']}", "", found["code"]),
            title=title and title[1],
            fails=before == "<!-- fails -->",
            not_run=bool(re.fullmatch(r"<!-- not run: \S.* -->", before)),
        )


def python_blocks(page):
    return (block.compiled() for block in blocks(page) if block.kind == "python")


def pages_with(kind):
    return [pytest.param(page, id=page.name) for page in PAGES if any(block.kind == kind for block in blocks(page))]


@contextlib.contextmanager
def python_script(folder):
    """Gives a function that runs a block as the next part of one script, and then the tests that the block defines."""
    script = types.ModuleType("__main__")  # As in a notebook, so that its classes reach Ray's workers by value.
    called = set()

    def run(block):
        importlib.invalidate_caches()
        with pytest.raises(Exception, match=r".") if block.fails else contextlib.nullcontext():
            exec(block.compiled(), vars(script))
        for name, value in list(vars(script).items()):
            if name.startswith("test_") and inspect.isfunction(value) and value not in called:
                called.add(value)
                value()

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setitem(sys.modules, "__main__", script)
        patch.setattr(sys, "path", [str(folder), *sys.path])
        try:
            yield run
        finally:
            forget_what_a_page_defined(folder)


def forget_what_a_page_defined(folder):
    """Another page may give the same name to another module or env."""
    names = {file.stem for file in folder.glob("*.py")}
    for name in names & sys.modules.keys():
        if pathlib.Path(getattr(sys.modules[name], "__file__", "")).parent == folder:
            del sys.modules[name]
    for env_id, spec in list(gymnasium.registry.items()):
        entry = spec.entry_point
        module = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", None)
        if module in {*names, "__main__"}:
            del gymnasium.registry[env_id]


@contextlib.contextmanager
def terminal(folder):
    """Gives a function that runs a block's commands in one bash, so that `cd`, `export` and jobs last for the page."""
    path = f"{pathlib.Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}

    def run(block):
        commands = COMMAND.findall(block.code)
        for number, command in enumerate(commands, 1):
            with tempfile.NamedTemporaryFile("r", errors="replace") as log:
                bash.stdin.write(f"eval {shlex.quote(command)} </dev/null >{shlex.quote(log.name)} 2>&1; echo $?\n")
                status = int(bash.stdout.readline())
                print(f"$ {command}\n{log.read()}", end="")  # `pytest -s` shows what to paste into the page.
            stopped_as_asked = status == PIPE_CLOSED or (status == TIMED_OUT and re.search(r"\btimeout ", command))
            failed = status != 0 and not stopped_as_asked
            must_fail = block.fails and number == len(commands)
            assert failed == must_fail, f"{block.page.name}:{block.line}: `{command}` exited with {status}"

    env = os.environ | {"PATH": path}
    with subprocess.Popen(["bash", "-o", "pipefail"], cwd=folder, env=env, start_new_session=True, **options) as bash:
        try:
            yield run
        finally:
            os.killpg(bash.pid, signal.SIGKILL)


def run_page(page, folder, *, commands=False):
    """Saves the page's titled blocks in the folder and runs its Python there, with its commands too if asked."""
    with python_script(folder) as python, terminal(folder) if commands else contextlib.nullcontext() as shell:
        for block in blocks(page):
            if block.kind == "file":
                (folder / block.title).parent.mkdir(parents=True, exist_ok=True)
                (folder / block.title).write_text(block.code, encoding="utf-8")
            elif block.kind == "python":
                python(block)
            elif block.kind == "console" and commands:
                assert not OUTSIDE.search("\n".join(COMMAND.findall(block.code))), "this needs a `not run` comment"
                shell(block)


def untested_blocks(page):
    """The lines of the blocks that look like commands, but that no test would run and no comment excuses."""
    return [
        block.line
        for block in blocks(page)
        if block.kind in {"sh", "bash", "shell"} or (block.kind == "console" and not COMMAND.search(block.code))
    ]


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


@pytest.mark.parametrize("page", pages_with("python"))
def test_its_python_blocks_run(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", pages_with("console"))
def test_its_commands_run(page, tmp_path):
    run_page(page, tmp_path, commands=True)


@each_page
def test_each_of_its_commands_is_run_or_says_why_not(page):
    assert untested_blocks(page) == [], "write a `console` block with `$ ` lines, or put `<!-- not run: WHY -->` above"


@each_page
def test_its_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


def page_of(folder, *parts):
    (folder / "page.md").write_text("\n".join(parts) + "\n")
    return folder / "page.md"


def fenced(language, *lines):
    return "\n".join([f"```{language}", *lines, "```"])


def test_a_failing_test_function_and_broken_links_are_noticed(tmp_path):
    code = [fenced("python", "n = 1"), fenced("python", "# comment", "def test_n():", "    assert n == 2, 'ran'")]
    page = page_of(tmp_path, "# A `title`", *code, "[a](#a-title) [b](#comment) [c](gone.md) [d](page.md#a-title)")
    assert list(broken_links(page)) == ["#comment", "gone.md"]
    with pytest.raises(AssertionError, match="ran"):
        run_page(page, tmp_path)


def test_files_python_and_commands_see_what_came_before_them(tmp_path):
    page = page_of(
        tmp_path,
        fenced('python title="saved.py"', "WORD = 'one'", "assert __name__ != '__main__'"),
        fenced("python", "import pathlib, saved", "pathlib.Path('word').write_text(saved.WORD)"),
        fenced("console", "$ mkdir inner && cd inner", "$ export MORE=two", "printed, and no command"),
        fenced("console", "$ echo $(cat ../word) \\", "    $MORE | tee both", "$ timeout 0.01 tail -f both"),
        "<!-- fails -->",
        fenced("console", "$ yes | head -1", "$ false"),
        "<!-- not run: it needs a cluster -->",
        fenced("console", "$ false"),
    )
    run_page(page, tmp_path, commands=True)
    assert (tmp_path / "inner" / "both").read_text() == "one two\n"
    assert "saved" not in sys.modules


@pytest.mark.parametrize(
    "parts",
    [
        [fenced("console", "$ false", "$ true")],
        [fenced("console", "$ false | cat")],
        ["<!-- fails -->", fenced("console", "$ true")],
        ["<!-- fails -->", fenced("console", "$ false", "$ false")],
    ],
)
def test_a_command_with_the_wrong_exit_status_is_noticed(parts, tmp_path):
    with pytest.raises(AssertionError, match=r"page.md:\d: `.*` exited with"):
        run_page(page_of(tmp_path, *parts), tmp_path, commands=True)


def test_commands_that_nothing_runs_are_noticed(tmp_path):
    excused = ["<!-- not run: it needs a network -->", fenced("sh", "ls"), fenced('sh title="job.sh"', "ls")]
    assert untested_blocks(page_of(tmp_path, fenced("sh", "ls"), fenced("console", "ls"), *excused)) == [1, 4]
