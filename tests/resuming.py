"""`--resume`: a run of the tests goes on where the last one was interrupted. `--cache-clear` starts afresh."""

import hashlib

import pytest

KEY = "flowrl/passed"
SOURCES = ("*.py", "*.md", "*.yaml", "*.toml", "*.txt")


class Resuming:
    """Remembers each test that passes, and on which code, until a run has ended with all of them passed.

    A test that passed on this code is left out. One that passed on other code runs last.
    """

    def __init__(self, config):
        self._config = config
        self._code = fingerprint(config.rootpath)
        self._passed = dict(config.cache.get(KEY, {}))
        self._selected, self._left_out = set(), []

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        self._selected = {item.nodeid for item in items}
        self._left_out = [item for item in items if self._passed.get(item.nodeid) == self._code]
        items[:] = [item for item in items if self._passed.get(item.nodeid) != self._code]
        items.sort(key=lambda item: item.nodeid in self._passed)
        self._config.hook.pytest_deselected(items=self._left_out)

    def pytest_report_collectionfinish(self):
        return [f"resuming: {len(self._left_out)} passed before"] if self._left_out else []

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._passed.pop(report.nodeid, None)
        elif report.passed and report.when == "call":
            self._passed[report.nodeid] = self._code
        self._config.cache.set(KEY, self._passed)

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self._left_out:
            session.exitstatus = pytest.ExitCode.OK
        if session.exitstatus == pytest.ExitCode.OK and not self._config.option.collectonly:
            self._config.cache.set(
                KEY, {test: code for test, code in self._passed.items() if test not in self._selected}
            )


def fingerprint(root):
    folders = [root / name for name in ("benchmarks", "docs", "flowrl", "plans", "tests")]
    files = [file for pattern in SOURCES for file in root.glob(pattern)]
    files += [file for folder in folders for pattern in SOURCES for file in folder.rglob(pattern)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()[:16]
