"""A MkDocs hook that generates the reference: the operators, the commands, and the API with a page for each topic."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import os
import pathlib
import re
import sys
import textwrap
from collections.abc import Iterator
from typing import Any
from unittest import mock

import griffe
from mkdocs.structure.files import File

import flowrl
from flowrl.cli.main import COMMANDS, main
from flowrl.dataflow.plan.schedules import Schedule
from flowrl.dataflow.plan.step import Step
from flowrl.runs.config.base import REQUIRED, default_of

sys.path.append(str(pathlib.Path(__file__).parents[2]))  # MkDocs loads this file by its path.

from docs.tools.public import is_config, is_internal, own_members, own_settings, public_api, public_bases

TOPICS = {
    "Running a plan": ("flowrl.runs", "flowrl.tune"),
    "Configs": ("flowrl.runs.config",),
    "Built-in plans": ("flowrl_plans",),
    "Streams and operators": ("flowrl.dataflow",),
    "RL operators": ("flowrl.ops", "flowrl.batch"),
    "Envs and workers": ("flowrl.envs", "flowrl.rollout"),
    "Policies and networks": ("flowrl.policies",),
    "Losses": ("flowrl.losses",),
    "Learners and replay": ("flowrl.learning", "flowrl.replay"),
    "Datasets": ("flowrl.datasets", "flowrl.ops.dataset"),
    "Many agents": (
        "flowrl.league",
        "flowrl.learning.store",
        "flowrl.policies.roster",
        "flowrl.runs.config.agents",
    ),
    "Actors and placement": ("flowrl.runtime", "flowrl.dataflow.actors.placement"),
    "Testing": ("flowrl.testing",),
    "Errors": ("flowrl.errors",),
}
"""A name goes to the topic that has the longest prefix of the module which defines it."""

STAGES = {
    "Sources": "Stream ParallelRollouts Replay ReadDataset ParallelCalls Concurrently",
    "Gathers": "SyncGather AsyncGather Aggregate Prefetch",
    "Schedules for Concurrently": "RoundRobin ReplayRatio",
    "Operators for any items": "Map Filter Tap Flatten Chunk Shuffle Take Fork",
    "Operators for batches": (
        "ConcatBatches NStepReturns Sequences WholeEpisodes StandardizeFields SelectPolicies MixInReplay"
    ),
    "Operators for replay": "InitialPriorities StoreToReplay MixDataset UpdatePriorities",
    "Operators for training": (
        "TransferToDevice TrainOneStep UpdateTargetNetwork BroadcastWeights Evaluate UpdateLeague ComputeGradients "
        "AverageGradients ApplyGradients"
    ),
    "Base classes for your own": "Operator ParallelSource",
}
"""The sections of the page of operators."""

OPERATORS_INTRODUCTION = """\
# Operators

These are the stages that a plan is made of. All are imported from `flowrl`, and each name links to its arguments and an
example. An operator that runs "anywhere" may stand before a gather, where each actor has a copy of it, or after the
gather, on the driver. [How a plan runs](../concepts.md) explains these terms."""

COMMANDS_INTRODUCTION = """\
# Help of the commands

This is what each command prints with `--help`. `flowrl train` is shown for `ppo`; the settings of the other plans are
under [Built-in plans](built-in-plans.md). `flowrl graph` takes the settings of `flowrl train` too."""


def pages() -> dict[str, str]:
    """Each topic's Markdown."""
    entries: dict[str, list[str]] = {topic: [f"# {topic}"] for topic in TOPICS}
    for name in sorted(public_api(), key=_reading_order):
        entries[_topic(name)].append(_entry(name))
    return {topic: "\n\n".join(parts) + "\n" for topic, parts in entries.items()}


def public_stages() -> dict[str, type]:
    """Each public source, gather, schedule and operator, by its short name."""
    classes = {name: value for name in flowrl.__all__ if isinstance(value := getattr(flowrl, name), type)}
    return {name: cls for name, cls in classes.items() if issubclass(cls, (Step, Schedule, flowrl.Stream))}


def operators_page() -> str:
    """Tables of the stages, each with the first paragraph of its docstring."""
    parts = [OPERATORS_INTRODUCTION]
    for section, names in STAGES.items():
        columns = ["Name", "What it does", "Runs"][: 2 + section.startswith("Operators")]
        rows = [columns, ["---"] * len(columns), *(_stage_cells(name)[: len(columns)] for name in names.split())]
        parts += [f"## {section}", "\n".join(f"| {' | '.join(cells)} |" for cells in rows)]
    return "\n\n".join(parts) + "\n"


def commands_page() -> str:
    """What each command's `--help` prints."""
    parts = [COMMANDS_INTRODUCTION]
    for words in [[], *([name, "ppo"] if name == "train" else [name] for name in COMMANDS)]:
        parts += [f"## {' '.join(['flowrl', *words[:1]])}", f"```text\n{_help(words)}```"]
    return "\n\n".join(parts) + "\n"


INDEXES = {"Operators": operators_page, "Help of the commands": commands_page}


def on_config(config: Any) -> None:
    section = config.nav[-1]["Reference"][-1]["Generated from the code"]
    section += [{title: _path(title)} for title in (*INDEXES, *TOPICS)]


def on_files(files: Any, config: Any) -> None:
    for title, text in ({title: write() for title, write in INDEXES.items()} | pages()).items():
        files.append(File.generated(config, _path(title), content=text))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Ends the overview with an index, and drops the backslash that GitHub needs before a bar in a table's code."""
    markdown = re.sub(r"(?m)^\|.*", lambda row: re.sub("`.*?`", _unescape_bars, row[0]), markdown)
    if page.file.src_uri != "api.md":
        return markdown
    rows = ["| Topic | Names |", "|---|---|"]
    for topic in TOPICS:
        names = [name for name in sorted(public_api(), key=str.casefold) if _topic(name) == topic]
        rows.append(f"| [{topic}]({_path(topic)}) | {', '.join(map(_link, names))} |")
    indexes = "\n".join(f"- [{title}]({_path(title)})" for title in INDEXES)
    return "\n\n".join([markdown, indexes, "\n".join(rows)])


def on_post_page(output: str, **_: Any) -> str:
    """Drops the tooltips in which mkdocstrings gives the private module that defines a type."""
    return re.sub(r' title="[^"]*flowrl(_plans)?\.[a-z_]+\.[^"]*"', "", output)


class Docstrings(griffe.Extension):
    """Fences doctests, and adds a class's public bases and a config's table of settings to its docstring."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            text = re.sub(r"(?m)^Examples?:\n((?: +.*\n?|\n)+)", _unindented, obj.docstring.value)
            text = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text)
            cls = _classes().get(obj.path)
            obj.docstring.value = "\n\n".join([text, *(() if cls is None else _notes(cls))])


def _unindented(example: re.Match[str]) -> str:
    return textwrap.dedent(example[1])


def _stage_cells(name: str) -> list[str]:
    stage = public_stages()[name]
    summary = " ".join((stage.__doc__ or "").partition("\n\n")[0].split())
    return [_link(f"flowrl.{name}"), summary, "Driver" if getattr(stage, "driver_only", True) else "Anywhere"]


def _help(words: list[str]) -> str:
    output = io.StringIO()
    with mock.patch.dict(os.environ, COLUMNS="100"), contextlib.redirect_stdout(output):
        with contextlib.suppress(SystemExit):
            main([*words, "--help"])
        return output.getvalue()


@functools.cache
def _classes() -> dict[str, type]:
    return {f"{cls.__module__}.{cls.__qualname__}": cls for cls in public_api().values() if isinstance(cls, type)}


def _notes(cls: type) -> Iterator[str]:
    if bases := public_bases(cls):
        yield f"Extends {' and '.join(map(_link, bases))}."
    if is_config(cls) and (fields := own_settings(cls)):
        yield "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *map(_row, fields)])


def _entry(name: str) -> str:
    value, options = public_api()[name], {"heading": name, "toc_label": name.rpartition(".")[2]}
    if isinstance(value, type):
        options["members"] = f"[{', '.join(own_members(value))}]"
        options["inherited_members"] = options["members"]
        if is_config(value) or is_internal(value, "__init__"):  # A config's signature would repeat its table.
            options["merge_init_into_class"] = "false"
    if isinstance(value, dict):
        options["show_attribute_values"] = "false"
    return "\n".join([f"::: {_identifier(name)}", "    options:", *(f"      {k}: {v}" for k, v in options.items())])


def _identifier(name: str) -> str:
    """A plan has the name of its module, and mkdocstrings would take that for the module."""
    return f"{name}.{name.rpartition('.')[2]}" if getattr(public_api()[name], "__module__", None) == name else name


def _unescape_bars(code: re.Match[str]) -> str:
    return code[0].replace("\\|", "|")


def _row(field: dataclasses.Field[Any]) -> str:
    default = "Required" if default_of(field) is REQUIRED else f"`{default_of(field)!r}`"
    return f"| `{field.name}` | {default} | {field.metadata.get('help', '')} |"


def _topic(name: str) -> str:
    if is_config(public_api()[name]) and name.startswith("flowrl."):
        return "Configs"
    found = [(len(prefix), topic) for topic, prefixes in TOPICS.items() for prefix in prefixes if _under(name, prefix)]
    if not found:
        raise LookupError(f"{name} belongs to no topic; add its module to TOPICS")
    return max(found)[1]


def _under(name: str, prefix: str) -> bool:
    return f"{_defining_module(name)}.".startswith(f"{prefix}.")


@functools.cache
def _defining_module(name: str) -> str:
    """An alias or a constant does not know its module, but the package's stub does."""
    package, _, short = name.rpartition(".")
    stub = pathlib.Path(inspect.getfile(importlib.import_module(package))).with_suffix(".pyi")
    found = re.search(rf"(?m)^from (\.\S+) import {short}\b", stub.read_text("utf-8")) if stub.exists() else None
    return package + found[1] if found else package


def _reading_order(name: str) -> tuple[str, bool]:
    """Alphabetical, but with each plan just before its config."""
    short = name.rpartition(".")[2]
    return short.removesuffix("Config").replace("_", "").casefold() or "a", short.endswith("Config")


def _link(name: str) -> str:
    return f"[`{name.rpartition('.')[2]}`][{_identifier(name)}]"


def _path(topic: str) -> str:
    return f"api/{topic.lower().replace(' ', '-')}.md"
