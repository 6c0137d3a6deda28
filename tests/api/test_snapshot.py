import pytest

import flowrl
from tests.api import snapshot

ADVICE = """
The public API differs from tests/api/snapshot.txt.

You may add: a name, a member, a flag, or a keyword-only parameter or a setting with a default.
You may not remove or rename any of those, reorder parameters, or change a default: users' code relies on them.
So each line that is gone must be back, or have a new form that takes all that the old one took.
Then record the additions, which are kept for good:

    .venv/bin/python -m tests.api.snapshot
"""


def differences(recorded, current):
    recorded, current = recorded.splitlines(), current.splitlines()
    gone = [f"gone:  {line}" for line in recorded if line not in current]
    return gone + [f"new:   {line}" for line in current if line not in recorded]


def test_the_public_api_is_as_recorded():
    if changes := differences(snapshot.FILE.read_text(encoding="utf-8"), snapshot.describe()):
        pytest.fail("\n".join([ADVICE, *changes]), pytrace=False)


def test_a_lost_method_and_a_changed_parameter_are_noticed(monkeypatch):
    before = snapshot.describe()
    monkeypatch.delattr(flowrl.Batch, "replace")
    monkeypatch.setattr(flowrl.Take, "__init__", lambda self, *, count=3: None)
    changes = differences(before, snapshot.describe())
    assert [line.partition("(")[0] for line in changes[:2]] == [
        "gone:  def flowrl.Batch.replace",
        "gone:  def flowrl.Take",
    ]
    assert changes[2:] == ["new:   def flowrl.Take(*, count=3)"]
