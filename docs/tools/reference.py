"""A MkDocs hook that writes the API reference: a page for each topic, with every public name on one of them."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import pathlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import griffe
from mkdocs.structure.files import File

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


def pages() -> dict[str, str]:
    """Each topic's Markdown."""
    entries: dict[str, list[str]] = {topic: [f"# {topic}"] for topic in TOPICS}
    for name in sorted(public_api(), key=_reading_order):
        entries[_topic(name)].append(_entry(name))
    return {topic: "\n\n".join(parts) + "\n" for topic, parts in entries.items()}


def on_config(config: Any) -> None:
    section = next(part["API"] for part in config.nav if "API" in part)
    section += [{topic: _path(topic)} for topic in TOPICS]


def on_files(files: Any, config: Any) -> None:
    for topic, text in pages().items():
        files.append(File.generated(config, _path(topic), content=text))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Ends the overview with an index, and drops the backslash that GitHub needs before a bar in a table's code."""
    markdown = re.sub(r"(?m)^\|.*", lambda row: re.sub("`.*?`", _unescape_bars, row[0]), markdown)
    if page.file.src_uri != "api.md":
        return markdown
    rows = ["| Topic | Names |", "|---|---|"]
    for topic in TOPICS:
        names = [name for name in sorted(public_api(), key=str.casefold) if _topic(name) == topic]
        rows.append(f"| [{topic}]({_path(topic)}) | {', '.join(map(_link, names))} |")
    return markdown + "\n\n" + "\n".join(rows)


def on_post_page(output: str, **_: Any) -> str:
    """Drops the tooltips in which mkdocstrings gives the private module that defines a type."""
    return re.sub(r' title="[^"]*flowrl(_plans)?\.[a-z_]+\.[^"]*"', "", output)


class Docstrings(griffe.Extension):
    """Fences doctests, and adds a class's public bases and a config's table of settings to its docstring."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            text = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value)
            cls = _classes().get(obj.path)
            obj.docstring.value = "\n\n".join([text, *(() if cls is None else _notes(cls))])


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
