"""Config files: YAML, TOML or JSON, with the same keys as the flags.

A file may have CRLF line ends, a byte-order mark, or be in UTF-16. YAML's anchors, aliases and merge keys work, and
`!!python/tuple [3, 3]` gives a tuple. A date is read as text. Nothing is evaluated: there are no variables, includes or
tags that make objects.

A file is refused if it is empty, has several YAML documents, has over 1,000,000 bytes with its aliases written out, or
nests values more than 32 deep. So is a key with nothing after it, which would quietly turn its setting off, and a value
that can mean two things (see `scalars`).
"""

from __future__ import annotations

import contextlib
import datetime
import enum
import json
import math
import numbers
import pathlib
import re
import tomllib
from collections.abc import Iterable, Iterator

import yaml

from flowrl.errors import ConfigError, quoted
from flowrl.runs.config.scalars import Settings, Value, read_float, settle
from flowrl.runs.config.yaml_values import CURLY_QUOTES, MAX_BYTES, MAX_DEPTH, TOO_DEEP, TextError, load_yaml

FORMAT_VERSION = 1

UNSTORABLE = "<an object that text cannot say>"
"""Stands for such a setting, so that a repeat is refused and does not quietly take the default."""

_TYPED = (enum.Enum, pathlib.PurePath)
"""These come back from text only where a field declares them, which nothing inside a mapping does."""
_JSON_TEXT_OR_UNDERSCORE = re.compile(r'("(?:[^"\\]|\\.)*+"?)|(?<=\d)_(?=\d)')
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_TOML_KEY = re.compile(rf"(?m)(?:^|[{{,\[])(?:{_KEY_PART}\.){{{MAX_DEPTH}}}")
_HINTS = {
    f"[{CURLY_QUOTES}]": "use straight quotes, not curly ones",
    "[\u00a0\u202f\u3000]": "use ordinary spaces, not no-break or wide ones",
    "^```": "remove Markdown's fences",
    r"^ *\t": "indent with spaces, not tabs",
    r'"[^"]*\\': "within double quotes, write each backslash twice",
}


def read_config_file(path: pathlib.Path) -> dict[str, Value]:
    """The file's settings, with underscores for hyphens in their names. Nothing in it is evaluated."""
    loaders = {".yaml": load_yaml, ".yml": load_yaml, ".toml": _load_toml, ".json": _load_json}
    if path.suffix.lower() not in loaders:
        raise ConfigError(f"{path}: a config file's name must end in .yaml, .yml, .toml or .json")
    text = _read_text(path)
    with _faults_in(str(path), text):
        loaded = loaders[path.suffix.lower()](text)
    if not isinstance(loaded, dict):
        found = "is empty" if loaded is None else f"holds only {quoted(loaded)}"
        raise ConfigError(f"{path}: it {found}; a config file holds keys and their values, as `plan: ppo` is in YAML")
    with _faults_in(str(path)):
        settings = _unique((str(key).replace("-", "_"), value) for key, value in loaded.items())
    settings = {key: _plain(f"{path}: {key}", value, 1, typed=True) for key, value in settings.items()}
    if (version := settings.pop("format_version", FORMAT_VERSION)) not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise ConfigError(
            f"{path}: it has format_version {quoted(version)}, and this flowrl reads {FORMAT_VERSION}; upgrade flowrl"
        )
    return settings


def parse_yaml(text: str, name: str) -> object:
    """Parses the value of the setting `name`, as typed in a flag."""
    with _faults_in(name, text):
        loaded = load_yaml(text)
    return _plain(name, loaded, 1)


def storable(settings: Settings) -> dict[str, Value]:
    """The settings in a form that comes back the same from a JSON config file.

    Those that text cannot say, such as a class, are left out: they can only be defaults, and will be so again.
    """
    stored: dict[str, Value] = {}
    for name, value in settings.items():
        with contextlib.suppress(TypeError, ValueError, yaml.YAMLError):
            data = _as_typed(list(value) if type(value) is tuple else value)
            if type(data) is dict and json.loads(json.dumps(data)) != data:
                # JSON has neither tuples nor keys that are numbers. A mapping is also read from YAML, as from a flag.
                text = yaml.dump(data, Dumper=_QuotingDumper, default_flow_style=True, sort_keys=False).strip()
                if parse_yaml(text, name) == data:
                    stored[name] = text
            elif type(json.loads(json.dumps(data))) is type(data):
                stored[name] = data
    return stored


def _as_typed(value: Value) -> object:
    if type(value) in (list, tuple):
        return type(value)(map(_as_typed, value))
    if type(value) is dict:
        return {key: part if isinstance(part, _TYPED) else _as_typed(part) for key, part in value.items()}
    if isinstance(value, numbers.Real) and hasattr(value, "item"):  # NumPy's, as searchers draw them.
        return value.item()
    if isinstance(value, enum.Enum):
        return value.name
    return str(value) if isinstance(value, pathlib.PurePath) else value


class _QuotingDumper(yaml.SafeDumper):
    """PyYAML would leave the text `1e-3` bare, because it does not take that for a number."""


_QuotingDumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, "'"))
_QuotingDumper.add_representer(tuple, yaml.Dumper.represent_tuple)  # type: ignore[arg-type]


def _read_text(path: pathlib.Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: a config file may have at most {MAX_BYTES:,} bytes")
    try:
        return re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8; save the file in that encoding") from None


@contextlib.contextmanager
def _faults_in(source: str, text: str = "") -> Iterator[None]:
    """Words a parser's error. It shows the line, because parsers seldom name the key."""
    try:
        yield
    except RecursionError:
        raise ConfigError(f"{source}: {TOO_DEEP}") from None
    except ValueError as error:
        lines = text.split("\n")
        if not isinstance(error, TextError) or (number := error.line) is None:
            raise ConfigError(f"{source}: {error}") from None
        line = "".join(lines[number - 1 : number])
        place = f"{source}, line {number}" if len(lines) > 1 else source
        shown = f", in {quoted(line.strip(' '))}" if line.strip() else ""
        suspects = (line, "".join(lines[max(0, number - 2) : number - 1]))  # YAML often notices one line late.
        hint = next((f"; {hint}" for each in suspects for sign, hint in _HINTS.items() if re.search(sign, each)), "")
        raise ConfigError(f"{place}{shown}: {error}{hint}") from None


def _load_toml(text: str) -> object:
    if _DEEP_TOML_KEY.search(text):  # The parser's time grows with the square of a dotted key's length.
        raise TextError(TOO_DEEP)
    try:
        return tomllib.loads(text, parse_float=read_float) or None
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).rpartition(" (at ")
        problem = "a key is given twice" if re.search("overwrite|twice|Duplicate", problem) else problem
        if problem == "Invalid value":
            problem += "; TOML puts text in quotes, writes true and false in lower case, and has no null but 'none'"
        line = re.match(r"line (\d+)", place)
        raise TextError(problem, int(line[1]) if line else text.rstrip().count("\n") + 1) from None


def _load_json(text: str) -> object:
    text = _JSON_TEXT_OR_UNDERSCORE.sub(r"\1", text)  # JSON itself has no 1_000.
    try:
        return json.loads(text, object_pairs_hook=_unique, parse_float=read_float) if text.strip() else None
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        if text.startswith(("/", "#"), error.pos):
            problem = "JSON has no comments; YAML and TOML do"
        elif text[: error.pos + 1].rstrip("]}").rstrip().endswith(",") and text.startswith(("]", "}", ","), error.pos):
            problem = "JSON allows no comma after the last value"
        raise TextError(problem, error.lineno) from None


def _unique(pairs: Iterable[tuple[str, object]]) -> dict[str, Value]:
    settings: dict[str, Value] = {}
    for key, value in pairs:
        if key in settings:
            raise TextError(f"the key {quoted(key)} is given twice")
        settings[key] = value
    return settings


def _plain(name: str, value: object, depth: int, *, typed: bool = False) -> object:
    """A copy of plain values. A `typed` value, or element of one, keeps its spelling for its field to judge."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"{name.partition('[')[0]}: {TOO_DEEP}")
    if isinstance(value, dict):
        return {
            _plain(name, key, depth): _plain(f"{name}[{quoted(key)}]", element, depth + 1)
            for key, element in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(_plain(name, element, depth + 1, typed=typed and depth == 1) for element in value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, float) and math.isnan(value):
        raise ConfigError(f"{name} is NaN; give a number")
    return value if typed else settle(name, value)
