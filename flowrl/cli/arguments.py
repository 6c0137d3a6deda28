"""Reads `PLAN`, `--config FILE` and flags into one set of settings."""

from __future__ import annotations

import argparse
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from flowrl.cli.registry import PlanFunction, find_plan, registered
from flowrl.errors import ConfigError, suggest
from flowrl.runs.config import REQUIRED, config_fields, default_of, field_types
from flowrl.runs.config_file import read_config_file
from flowrl.runs.folder import CONFIG
from flowrl.runs.options import STOP_CONDITIONS
from flowrl.runs.values import coerce, is_flag, is_sequence


class Parser(argparse.ArgumentParser):
    """Raises instead of exiting, and takes no abbreviations, which a later flag could make ambiguous."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # So that -2.5e2 is a value too.

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def read_settings(
    arguments: Sequence[str], command: str, groups: Mapping[str, type]
) -> tuple[PlanFunction, dict[str, Any]]:
    """Finds the plan, and returns the settings that were given, by field name. Flags win over the file,
    and that wins over the settings that a resumed run has stored.

    Args:
        arguments: What follows the command's name.
        command: The command's name.
        groups: The command's own settings, beside the plan's: config classes by their title in the help.
    """
    named = arguments[0] if arguments and not arguments[0].startswith("-") else None
    flags = [_with_hyphens(argument) for argument in arguments[named is not None :]]
    early = Parser(add_help=False)
    early.add_argument("--config", type=pathlib.Path)
    early.add_argument("--run-dir", default=argparse.SUPPRESS)
    early.add_argument("--resume", nargs="?", const=True, default=argparse.SUPPRESS)
    early_flags = vars(early.parse_known_args(flags)[0])
    path = early_flags["config"]
    from_file = {} if path is None else read_config_file(path)
    in_file = from_file.pop("plan", None)
    stored_path, stored = _stored_settings({**from_file, **early_flags})
    stored_name = stored.pop("plan", None)
    name = named or in_file or stored_name
    plan = None if name is None else find_plan(coerce("plan", name, str))

    parser = Parser(
        prog=f"flowrl {command} {'PLAN' if plan is None else plan.name}",
        usage="%(prog)s [--config FILE] [--SETTING VALUE ...]",
        description=f"PLAN is {', '.join(registered())} or module:function." if plan is None else plan.summary,
    )
    parser.add_argument("--config", metavar="FILE", help="YAML, TOML or JSON with these settings. Flags win.")
    classes = {**({} if plan is None else {f"settings of {plan.name}": plan.config_class}), **groups}
    kinds: dict[str, Any] = {}
    for title, config_class in classes.items():
        _add_flags(parser.add_argument_group(title), config_class, kinds)
    given, unknown = parser.parse_known_args(flags)
    if plan is None:
        raise ConfigError(f"name a plan first, as in `flowrl {command} ppo`, or give --config a file with a plan")
    if unknown and unknown[0].startswith("-"):
        flag = unknown[0].partition("=")[0]
        raise ConfigError(f"{plan.name} has no option {flag}; {suggest(flag, map(_flag, [*kinds, 'config']))}")
    if unknown:
        raise ConfigError(f"unexpected argument {unknown[0]!r}; give settings as --name value")

    for key in from_file:
        if key not in kinds:
            raise ConfigError(f"{path}: {plan.name} has no setting {key!r}; {suggest(key, [*kinds, 'plan'])}")
    settings = {key: coerce(f"{path}: {key}", value, kinds[key]) for key, value in from_file.items()}
    for key, value in vars(given).items():
        if key in kinds:
            settings[key] = coerce(_flag(key), " ".join(value) if isinstance(value, list) else value, kinds[key])
    if settings.keys() & STOP_CONDITIONS:  # The old ones have probably been reached.
        stored = {key: value for key, value in stored.items() if key not in STOP_CONDITIONS}
    # An edited plan may have dropped some settings since.
    return plan, {
        key: coerce(f"{stored_path}: {key}", stored[key], kinds[key]) for key in stored.keys() & kinds
    } | settings


def _stored_settings(given: Mapping[str, Any]) -> tuple[pathlib.Path | None, dict[str, Any]]:
    """The settings of the run that is being resumed, if one is, and their file."""
    if given.get("run_dir") is None or not coerce("resume", given.get("resume", False), bool):
        return None, {}
    path = pathlib.Path(coerce("run_dir", given["run_dir"], str), CONFIG)
    return path, read_config_file(path) if path.exists() else {}


def _add_flags(group: Any, config_class: type, kinds: dict[str, Any]) -> None:
    types = field_types(config_class)
    for field in config_fields(config_class):
        if field.name in kinds:
            continue
        if field.name in ("config", "help", "plan"):
            raise ConfigError(f"{config_class.__name__}: a setting cannot be named {field.name!r}")
        kind = kinds[field.name] = types[field.name]
        default = default_of(field)
        shown = "Required." if default is REQUIRED else f"Default: {_show(default)}."
        options = {"default": argparse.SUPPRESS, "dest": field.name}
        text = f"{field.metadata.get('help', '')} {shown}".replace("%", "%%")
        if is_flag(kind):
            group.add_argument(_flag(field.name), nargs="?", const=True, metavar="true|false", help=text, **options)
            group.add_argument(_flag(f"no_{field.name}"), action="store_false", help=argparse.SUPPRESS, **options)
        else:
            metavar = "N" if int in (kind, *getattr(kind, "__args__", ())) else "VALUE"
            nargs = "*" if is_sequence(kind) else None
            group.add_argument(_flag(field.name), nargs=nargs, metavar=metavar, help=text, **options)


def _show(value: Any) -> str:
    if isinstance(value, tuple | list):
        return " ".join(map(str, value)) or "none"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _with_hyphens(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument
