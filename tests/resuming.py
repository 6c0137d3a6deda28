"""`--resume`: a run of the tests goes on where the last one was interrupted. `--cache-clear` starts afresh."""

import pytest

KEY = "flowrl/passed"


class Resuming:
    """Remembers each test that passes, until a run has ended with all of them passed."""

    def __init__(self, config):
        self._config = config
        self._passed = set(config.cache.get(KEY, []))
        self._left_out = []

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        self._left_out = [item for item in items if item.nodeid in self._passed]
        items[:] = [item for item in items if item.nodeid not in self._passed]
        self._config.hook.pytest_deselected(items=self._left_out)

    def pytest_report_collectionfinish(self):
        return [f"resuming: {len(self._left_out)} passed before"] if self._left_out else []

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._passed.discard(report.nodeid)
        elif report.passed and report.when == "call":
            self._passed.add(report.nodeid)
        self._config.cache.set(KEY, sorted(self._passed))

    def pytest_sessionfinish(self, session, exitstatus):
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self._left_out:
            session.exitstatus = pytest.ExitCode.OK
        if session.exitstatus == pytest.ExitCode.OK and not self._config.option.collectonly:
            self._config.cache.set(KEY, [])
