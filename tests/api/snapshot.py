"""Describes the public API, one fact a line. `python -m tests.api.snapshot` records it in snapshot.txt."""

import argparse
import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import pathlib
import re
import tomllib
import types
import typing
from unittest import mock

import flowrl
import flowrl_plans
from docs.tools.public import field_names, is_config, is_internal, own_members, own_settings, public_api, public_bases
from flowrl.cli.arguments import Parser
from flowrl.cli.main import COMMANDS, EXIT_STATUSES
from flowrl.runs.config.base import REQUIRED, default_of, field_types
from flowrl.runs.config.file import read_config_file
from flowrl.runs.config.values import choices_of
from tests.datasets.logs import needed_by
from tests.runs.make_saved import config_class

ROOT = pathlib.Path(__file__).parents[2]
FILE = pathlib.Path(__file__).with_name("snapshot.txt")
HEADER = """\
# flowrl's public API. Every line must stay true in later releases; see docs/contributing.md.
# A class also has the members and settings of its bases, and a plan's settings are also its flags.
# Written by `python -m tests.api.snapshot`.
"""
_ENVS = {"league": {"env": "flowrl/TwoCartPoles-v1"}}
OPERATORS = ("call", "contains", "enter", "getitem", "iter", "len", "next", "or", "ror")


def describe():
    blocks = [*(_describe(name, value) for name, value in public_api().items()), *map(_command, COMMANDS), _package()]
    blocks += [_plans(), _stored_names()]
    blocks.append(f"exit status {status}: {meaning}" for status, meaning in EXIT_STATUSES.items())
    return "\n".join([HEADER, *("".join(f"{line}\n" for line in block) for block in blocks)])


def _describe(name, value):
    if isinstance(value, type):
        yield from _class(name, value)
    elif inspect.isfunction(value):
        yield f"def {name}{signature(value)}"
    elif isinstance(value, dict | types.MappingProxyType | tuple):
        yield from (f"item {name}: {key!r}" for key in value)
    else:
        yield f"name {name}"


def _class(name, cls):
    builtin = [base.__name__ for base in cls.__bases__ if base.__module__ == "builtins" and base not in (object, tuple)]
    yield f"class {name}"
    yield from (f"base {name}: {base}" for base in [*public_bases(cls), *builtin])
    if is_config(cls):
        kinds = field_types(cls)
        for field in sorted(own_settings(cls), key=lambda field: field.name):
            default = "" if default_of(field) is REQUIRED else f" = {_show(default_of(field))}"
            yield f"setting {name}.{field.name}: {_type(kinds[field.name])}{default}"
    else:
        maker = cls.__new__ if issubclass(cls, tuple) else cls.__init__
        if inspect.isfunction(maker) and maker.__module__ != "typing" and not is_internal(cls, "__init__"):
            yield f"def {name}{signature(maker, method=True)}"
        yield from (f"attribute {name}.{attribute}" for attribute in sorted(_attributes(cls) - own_members(cls).keys()))
    for member, value in sorted(own_members(cls).items()):
        if isinstance(value, property | functools.cached_property) or not callable(getattr(cls, member, None)):
            yield f"attribute {name}.{member}"
        else:
            yield f"def {name}.{member}{signature(getattr(cls, member), method=inspect.isfunction(value))}"
    inherited = [public_api()[base] for base in public_bases(cls)]
    for special in (f"__{operator}__" for operator in OPERATORS):
        ours = any(special in vars(base) for base in cls.__mro__ if base.__module__.startswith("flowrl"))
        if ours and not any(special in dir(base) for base in inherited):
            yield f"def {name}.{special}{signature(getattr(cls, special), method=True)}"


def _attributes(cls):
    """Its fields, and what its docstring lists under `Attributes:`."""
    section = re.search(r"(?m)^Attributes:\n((?: .*\n?)+)", inspect.cleandoc(cls.__doc__ or ""))
    names = re.findall(r"(?m)^    (\w+):", section[1]) if section else []
    return {name for name in [*names, *field_names(cls)] if not (name.startswith("_") or is_internal(cls, name))}


def signature(function, *, method=False):
    """Without annotations, which may get more exact without harm, and which Python's versions print differently."""
    parameters = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else _Shown(each.default))
        for each in list(inspect.signature(function).parameters.values())[method:]
    ]
    return str(inspect.Signature(parameters))


@dataclasses.dataclass(repr=False)
class _Shown:
    value: object

    def __repr__(self):
        return _show(self.value)


def _show(value):
    """A default, without the address or the private module that its `repr` may give."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, int | float | str | tuple | list | dict | slice | types.MappingProxyType):
        return repr(value)
    if repr(value) == "<factory>":
        return "<default>"
    return getattr(value, "__name__", f"<{type(value).__name__}>")


def _type(kind):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(_type, parts))
    if choices_of(kind):
        return " | ".join(map(repr, choices_of(kind)))
    name = {type(None): "None", ...: "..."}.get(kind) or (origin or kind).__name__
    return f"{name}[{', '.join(map(_type, parts))}]" if parts and name != "Callable" else name


def _command(command):
    with mock.patch.object(Parser, "print_help", autospec=True) as print_help, contextlib.suppress(SystemExit):
        importlib.import_module(f"flowrl.cli.{command.replace('-', '_')}").run(["--help"])
    actions = print_help.call_args.args[0]._actions
    positional = [f"{action.metavar}{'...' * (action.nargs == '+')}" for action in actions if not action.option_strings]
    yield " ".join(["command flowrl", command, *positional])
    flags = [(flag, action) for action in actions for flag in action.option_strings if action.dest != "help"]
    for flag, action in sorted(flags, key=lambda pair: pair[0]):
        if action.help is not argparse.SUPPRESS:
            stated = re.search(r"Default: (.*)\.$", action.help or "")
            default = stated[1] if stated else action.default
            value = "" if action.nargs == 0 else f" {action.metavar or '|'.join(action.choices or ['VALUE'])}"
            shown = "" if default in (None, argparse.SUPPRESS) or action.nargs == 0 else f" = {default}"
            yield f"flag flowrl {command} {flag}{value}{shown}"


def _plans():
    """Users edit plans by these names, and checkpoints are restored by them."""
    for name in filter(str.islower, flowrl_plans.__all__):
        plan = getattr(flowrl_plans, name)(config_class(name)(eval_every_updates=1, **_ENVS.get(name, needed_by(name))))
        yield from (f"stage {name}: {stage}" for stage in plan.stage_names)
        yield from (f"resource {name}: {resource}" for resource in sorted(plan.resources))


def _stored_names():
    yield from (f"batch field {name}" for name in sorted(flowrl.Batch(obs=[[0], [0]], reward=[[0]]).fields))
    yield from (f"report key {name}" for name in flowrl.train(flowrl.Stream([]), progress=False).report)


def _package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    yield from (f"script {name}" for name in project["scripts"])
    yield from (f"extra {name}" for name in sorted(project["optional-dependencies"].keys() - {"bench", "dev"}))
    for group, points in project["entry-points"].items():
        yield from (f"entry point {group}: {name} = {value}" for name, value in sorted(points.items()))
    for path in sorted((ROOT / "plans/flowrl_plans/presets").glob("*.yaml")):
        yield f"preset {path.stem}: {read_config_file(path)['plan']}"


if __name__ == "__main__":
    FILE.write_text(describe(), encoding="utf-8")
