"""Reads `PLAN`, `--preset NAME`, `--config FILE` and flags into one set of settings."""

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
from flowrl.runs.presets import find_preset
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
    """Finds the plan, and returns the settings that were given, by field name. Flags win over the file, that
    over the preset, and that over the settings that a resumed run has stored.

    Args:
        arguments: What follows the command's name.
        command: The command's name.
        groups: The command's own settings, beside the plan's: config classes by their title in the help.
    """
    named = arguments[0] if arguments and not arguments[0].startswith("-") else None
    flags = [_with_hyphens(argument) for argument in arguments[named is not None :]]
    early = _early_flags(flags)
    path = early.get("config")
    from_file = {} if path is None else read_config_file(path)
    in_file = from_file.pop("plan", None)
    preset_name = coerce("preset", early.get("preset", from_file.get("preset")), str | None)
    from_file.pop("preset", None)
    preset = None if preset_name is None else find_preset(preset_name)
    from_preset = {} if preset is None else preset.read()
    in_preset = from_preset.pop("plan", None)
    stored_path, stored = _stored_settings({**from_preset, **from_file, **early})
    in_stored = stored.pop("plan", None)
    name = named or in_file or in_preset or in_stored
    if name is None and stored_path is not None:
        raise ConfigError(f"there is no {stored_path} to resume from; check the folder, or name a plan to start one")
    plan = None if name is None else find_plan(coerce("plan", name, str))
    if preset and plan and plan.function is not find_plan(coerce("plan", in_preset, str)).function:
        raise ConfigError(f"the preset {preset.name} is for {in_preset}, not {plan.name}; leave one of them out")

    from_flags, kinds = _parse_flags(flags, command, plan, groups)
    assert plan is not None
    settings = _checked(from_preset, preset and preset.path, plan, kinds) | _checked(from_file, path, plan, kinds)
    settings |= from_flags
    # An edited plan may have dropped some settings since, and the old stop conditions have probably been reached.
    dropped = STOP_CONDITIONS if settings.keys() & STOP_CONDITIONS else ()
    stored = {key: value for key, value in stored.items() if key in kinds and key not in dropped}
    return plan, _checked(stored, stored_path, plan, kinds) | settings


def _early_flags(flags: Sequence[str]) -> dict[str, Any]:
    """The flags that can decide the plan, and so which other flags there are."""
    parser = Parser(add_help=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--config", type=pathlib.Path)
    parser.add_argument("--preset")
    parser.add_argument("--run-dir")
    parser.add_argument("--resume", nargs="?", const=True)
    parser.add_argument("--no-resume", dest="resume", action="store_false")
    return vars(parser.parse_known_args(flags)[0])


def _parse_flags(
    flags: Sequence[str], command: str, plan: PlanFunction | None, groups: Mapping[str, type]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags' values, and every setting's type. Without a plan it can only show the help, or refuse."""
    parser = Parser(
        prog=f"flowrl {command} {'PLAN' if plan is None else plan.name}",
        usage="%(prog)s [--preset NAME] [--config FILE] [--SETTING VALUE ...]",
        description=f"PLAN is {', '.join(registered())} or module:function." if plan is None else plan.summary,
    )
    parser.add_argument("--preset", metavar="NAME", help="Ready-made settings; `flowrl plans` lists them. A file wins.")
    parser.add_argument("--config", metavar="FILE", help="YAML, TOML or JSON with these settings. Flags win.")
    classes = {**({} if plan is None else {f"settings of {plan.name}": plan.config_class}), **groups}
    kinds: dict[str, Any] = {}
    for title, config_class in classes.items():
        _add_flags(parser.add_argument_group(title), config_class, kinds)
    given, unknown = parser.parse_known_args(flags)
    if plan is None:
        raise ConfigError(
            f"name a plan first, as in `flowrl {command} ppo`, or give --preset, or --config a file with a plan"
        )
    if unknown and unknown[0].startswith("-"):
        flag, valid = unknown[0].partition("=")[0], map(_flag, [*kinds, "config", "preset"])
        raise ConfigError(f"{plan.name} has no option {flag}; {suggest(flag, valid)}")
    if unknown:
        raise ConfigError(f"unexpected argument {unknown[0]!r}; give settings as --name value")
    values = {key: " ".join(value) if isinstance(value, list) else value for key, value in vars(given).items()}
    return {key: coerce(_flag(key), value, kinds[key]) for key, value in values.items() if key in kinds}, kinds


def _checked(
    settings: Mapping[str, Any], source: object, plan: PlanFunction, kinds: Mapping[str, Any]
) -> dict[str, Any]:
    """A file's settings, as their types."""
    for key in settings:
        if key not in kinds:
            nearest = suggest(key, [*kinds, "plan", "preset"])
            raise ConfigError(f"{source}: {plan.name} has no setting {key!r}; {nearest}")
    return {key: coerce(f"{source}: {key}", value, kinds[key]) for key, value in settings.items()}


def _stored_settings(given: Mapping[str, Any]) -> tuple[pathlib.Path | None, dict[str, Any]]:
    """The settings of the run that is being resumed, if one is, and their file."""
    if given.get("run_dir") is None or not coerce("resume", given.get("resume", False), bool):
        return None, {}
    path = pathlib.Path(coerce("run_dir", given["run_dir"], str), CONFIG).expanduser()
    return path, read_config_file(path) if path.exists() else {}


def _add_flags(group: Any, config_class: type, kinds: dict[str, Any]) -> None:
    types = field_types(config_class)
    for field in config_fields(config_class):
        if field.name in kinds:
            continue
        if field.name in ("config", "help", "plan", "preset"):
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
