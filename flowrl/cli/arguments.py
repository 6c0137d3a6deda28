"""Reads `PLAN`, `--preset NAME`, `--config FILE` and flags into one set of settings."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import logging
import os
import pathlib
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NoReturn

from flowrl.cli.flags import MOST_USED, Setting, add_flag, as_flag, hint, in_groups, take
from flowrl.cli.merging import merge_on_resume, merge_settings
from flowrl.cli.registry import PlanFunction, find_plan, registered
from flowrl.errors import ConfigError, quoted
from flowrl.runs.config.base import IdleSettingError
from flowrl.runs.config.file import read_config_file
from flowrl.runs.config.presets import find_preset
from flowrl.runs.config.scalars import Settings, Value
from flowrl.runs.config.values import coerce
from flowrl.runs.files import write_atomically
from flowrl.runs.paths import local_path
from flowrl.runs.saving.checkpoints import Checkpoints
from flowrl.runs.saving.folder import CONFIG
from flowrl.runs.saving.stored_settings import read_stored_settings

logger = logging.getLogger("flowrl")

EPILOG = (
    "N is a whole number, such as 1000 or 1e6, X is any number, and MAPPING is written as in YAML, such as '{a: 1}'. "
    "Write --no-NAME to turn a switch off, and the value `none` to unset an optional setting.\n\n"
    "A worker steps envs and chooses their actions, and a learner updates the weights. An actor is a process that "
    "holds a worker, a learner or a part of the replay buffer, and the driver is the process that runs this command. "
    "A row is one step of one env, and a fragment is a run of consecutive rows."
)

_CONFIG_HELP = "Read settings from a YAML, TOML or JSON file. Flags win over the file, and the file over a preset."


class Parser(argparse.ArgumentParser):
    """Raises instead of exiting, and takes no abbreviations, which a later flag could make ambiguous."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=_WideFormatter, **options)
        self._negative_number_matcher = re.compile(r"-[^-]")  # So that -2.5e2, and a folder -a, are values too.

    def add_run_dir(self) -> None:
        text = "The folder of a run, or of one of its checkpoints."
        self.add_argument("run_dir", metavar="RUN_DIR", type=path_argument, help=text)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def path_argument(text: str) -> pathlib.Path:
    """The `type` of an argument that names a file or a folder."""
    try:
        return local_path("", text)
    except ConfigError as error:  # argparse would replace the message of any other ValueError.
        raise argparse.ArgumentTypeError(str(error).removeprefix(": ")) from None


def write_output(path: pathlib.Path, content: bytes) -> None:
    """Writes a file that an argument named."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


class _WideFormatter(argparse.HelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=32)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """Keeps paragraphs apart."""
        fill = super()._fill_text
        return "\n\n".join(fill(paragraph, width, indent) for paragraph in text.split("\n\n"))


@dataclasses.dataclass
class _Source:
    """The settings of one file, apart from the plan and the preset that it names."""

    path: pathlib.Path | None = None
    settings: dict[str, Value] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.plan, self.preset = (
            coerce(f"{self.path}: {key}", self.settings.pop(key, None), str | None) for key in ("plan", "preset")
        )

    def read(self, plan: PlanFunction, known: Mapping[str, Setting]) -> dict[str, Value]:
        for key in self.settings:
            if key not in known:
                nearest = hint(key, [*known, "plan", "preset"])
                raise ConfigError(f"{self.path}: {plan.name} has no setting {quoted(key)}; {nearest}")
        return {key: known[key].read(f"{self.path}: {key}", value) for key, value in self.settings.items()}


def read_settings(
    arguments: Sequence[str], command: str, groups: Mapping[str, type], description: str = ""
) -> tuple[PlanFunction, dict[str, Value]]:
    """Finds the plan, and returns the settings that were given, by field name. Flags win over the file, that
    over the settings that a resumed run has stored, and those over the preset. Mappings merge key by key.

    Args:
        arguments: What follows the command's name.
        command: The command's name.
        groups: The command's own config classes, each by the help's title for its settings that no other group has.
        description: What the help says that the command does.
    """
    named = arguments[0] if arguments and not arguments[0].startswith("-") else None
    flags = [_with_hyphens(argument) for argument in arguments[named is not None :]]
    early = _early_flags(flags)
    file = _Source(early["config"], read_config_file(early["config"])) if "config" in early else _Source()
    with _blaming(None if "preset" in early else file.path):
        preset_name = coerce("--preset", early.get("preset", file.preset), str | None)
        found = None if preset_name is None else find_preset(preset_name)
    preset = _Source() if found is None else _Source(found.path, found.read())
    stored = _stored_settings({**preset.settings, **file.settings, **early}, file)
    plan = _choose_plan(named, file, preset, stored)
    if found and plan and plan.function is not find_plan(preset.plan).function:
        raise ConfigError(f"the preset {found.name} is for {preset.plan}, not {plan.name}; leave one of them out")

    from_flags, known = _parse_flags(flags, command, plan, groups, description)
    if plan is None:
        lack = "" if file.path is None else f"{file.path} has no key 'plan'; add that, or "
        raise ConfigError(f"{lack}name a plan or a preset first, as in `flowrl {command} ppo`")
    from_preset, from_file = preset.read(plan, known), file.read(plan, known)
    if stored.path is None:
        settings = merge_settings([from_preset, from_file, from_flags])
    else:
        settings = merge_on_resume(from_preset, _read_stored(stored, stored.path, plan, known), from_file, from_flags)
        if given := take({**from_file, **from_flags}, plan.config_class):
            _drop_idle(plan, settings, droppable=stored.settings.keys() - given.keys())
    return dataclasses.replace(plan, config_file=file.path), settings


def _drop_idle(plan: PlanFunction, settings: dict[str, Value], droppable: Set[str]) -> None:
    """Removes stored settings that a change leaves without effect, as one learner does with `gpus_per_learner`."""
    while True:
        try:
            plan.make_config(take(dict(settings), plan.config_class))
        except IdleSettingError as error:
            if error.setting in droppable & settings.keys():
                logger.warning(
                    "the resumed run drops its %s=%s: %s", error.setting, quoted(settings.pop(error.setting)), error
                )
                continue
        except ConfigError:
            pass  # The command makes the config itself, and reports that.
        return


def _read_stored(
    stored: _Source, path: pathlib.Path, plan: PlanFunction, known: Mapping[str, Setting]
) -> dict[str, Value]:
    """Those of a resumed run's settings that the plan still has."""
    if not stored.settings and Checkpoints(path.parent).paths():
        logger.warning(
            "%s is missing or holds no settings, so the run's own are unknown; those not given now take their defaults",
            path,
        )
    if unknown := [key for key in stored.settings if key not in known]:
        logger.warning("%s has %s, which %s does not take; dropped", path, ", ".join(unknown), plan.name)
    stored.settings = {key: value for key, value in stored.settings.items() if key in known}
    return stored.read(plan, known)


def _choose_plan(named: str | None, file: _Source, preset: _Source, stored: _Source) -> PlanFunction | None:
    for name, path in [(named, None), *((source.plan, source.path) for source in (file, preset, stored))]:
        if name is not None:
            with _blaming(path):
                return find_plan(name)
    if stored.path is not None and os.path.exists(stored.path):
        raise ConfigError(
            f"{stored.path} names no plan; give its function, as in `flowrl train my_plans:mine --resume`"
        )
    if stored.path is not None:
        raise ConfigError(f"there is no {stored.path} to resume from; check the folder, or name a plan to start one")
    return None


@contextlib.contextmanager
def _blaming(path: pathlib.Path | None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if path is None:
            raise
        raise ConfigError(f"{path}: {error}") from error


def _early_flags(flags: Sequence[str]) -> dict[str, Value]:
    """The flags that can decide the plan, and so which other flags there are."""
    for flag in ("--config", "--preset"):
        if sum(argument.partition("=")[0] == flag for argument in flags) > 1:
            raise ConfigError(f"{flag} is given twice, but only one can be read")
    parser = Parser(add_help=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--config", type=path_argument)
    parser.add_argument("--preset")
    parser.add_argument("--run-dir")
    parser.add_argument("--resume", nargs="?", const=True)
    parser.add_argument("--no-resume", dest="resume", action="store_false")
    return vars(parser.parse_known_args(flags)[0])


def _parse_flags(
    flags: Sequence[str], command: str, plan: PlanFunction | None, groups: Mapping[str, type], description: str
) -> tuple[dict[str, Value], dict[str, Setting]]:
    """The flags' values, and all the settings that there are. Without a plan it can only show the help."""
    listing = (
        f"PLAN is one of {', '.join(registered())}, or your own as module:function. "
        f"Name a plan, as in `flowrl {command} ppo --help`, to see its settings too."
    )
    parser = Parser(
        prog=f"flowrl {command} {'PLAN' if plan is None else plan.name}",
        usage="%(prog)s [--preset NAME] [--config FILE] [--SETTING VALUE ...]",
        description="\n\n".join(filter(None, [description, listing if plan is None else plan.summary])),
        epilog=EPILOG,
        add_help=False,
    )
    classes = {**({} if plan is None else {f"settings of {plan.name}": plan.config_class}), **groups}
    known: dict[str, Setting] = {}
    for title, settings in in_groups(classes).items():
        add = parser.add_argument_group(title).add_argument
        for setting in settings.values():
            add_flag(add, setting)
        known |= settings
        if title == MOST_USED:
            add("--preset", metavar="NAME", help="Start from ready-made settings, which `flowrl plans` lists.")
            add("--config", metavar="FILE", help=_CONFIG_HELP)
            add("-h", "--help", action="help", help="Show this help.")
    given, unknown = parser.parse_known_args(flags)
    if plan is None:
        return {}, known
    if unknown and unknown[0].startswith("-"):
        flag, valid = unknown[0].partition("=")[0], [*known, "config", "preset"]
        raise ConfigError(f"{plan.name} has no option {flag}; {hint(flag, valid, as_flag)}")
    if unknown:
        raise ConfigError(f"unexpected argument {unknown[0]!r}; give settings as --name value")
    values = {key: " ".join(value) if isinstance(value, list) else value for key, value in vars(given).items()}
    return {key: known[key].read(as_flag(key), value) for key, value in values.items() if key in known}, known


def _stored_settings(given: Settings, file: _Source) -> _Source:
    """The settings of the run that is being resumed, if one is."""
    with _blaming(file.path if file.settings.keys() & {"run_dir", "resume"} else None):
        run_dir = coerce("run_dir", given.get("run_dir"), str | None)
        if run_dir is None or not coerce("resume", given.get("resume", False), bool):
            return _Source()
    folder = local_path("run_dir", run_dir)
    return _Source(folder / CONFIG, read_stored_settings(folder))


def _with_hyphens(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument
