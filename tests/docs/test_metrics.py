"""docs/metrics.md explains each metric once. tests/plans/test_known_answers.py also holds real reports against it."""

import collections
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[2]
SOURCE = "\n".join(path.read_text("utf-8") for path in ROOT.glob("flowrl/**/*.py") if "testing" not in path.parts[-3:])
LOSSES = "\n".join(path.read_text("utf-8") for path in ROOT.glob("flowrl/losses/**/*.py"))
KEYS = [
    key
    for cell in re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs" / "metrics.md").read_text("utf-8"))
    for key in re.findall(r"`(.*?)`", cell)
]


def short(key):
    """A key without the name of its policy or its loss."""
    return re.sub(r"^(.*/)?(critic_|actor_)?", "", key)


def unexplained(keys):
    return sorted({short(key) for key in keys} - {short(key) for key in KEYS})


def without_examples(source):
    return re.sub(r"(?m)^ *(>>>|\.\.\.) .*", "", source)


def test_no_key_is_explained_twice():
    assert [key for key, count in collections.Counter(KEYS).items() if count > 1] == []


def test_what_the_source_counts_and_logs_is_explained():
    named = r'(?:context\.(?:count|log)\(|counts\[|level_name = )f?"(?:\{\w+\}/?)?(\w+)"'
    found = re.findall(named, without_examples(SOURCE))
    assert {"agent_steps", "epsilon", "lost_updates", "rating", "weights_lag"} <= set(found)
    assert unexplained(found) == []


def test_the_metrics_of_the_built_in_losses_are_explained():
    mappings = re.findall(r"(?:metrics = \{|own = \{|\*\*metrics, )(.*?)\}", without_examples(LOSSES), re.S)
    found = [key for mapping in mappings for key in re.findall(r'"(\w+)":', mapping)]
    assert {"advantage_weight", "clip_fraction", "penalty", "q"} <= set(found)
    assert unexplained(found) == []
