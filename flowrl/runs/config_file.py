"""Config files: YAML, TOML or JSON, with the same keys as the flags."""

from __future__ import annotations

import contextlib
import json
import pathlib
import re
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import yaml

from flowrl.errors import ConfigError

FORMAT_VERSION = 1
MAX_BYTES = 1_000_000


def read_config_file(path: pathlib.Path) -> dict[str, Any]:
    """The file's settings, with underscores for hyphens in the keys. Nothing in it is evaluated."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: a config file may have at most {MAX_BYTES:,} bytes")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        settings = _parse(text, path)
    except ConfigError:
        raise
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: a config file holds keys and their values, such as `plan: ppo`")
    settings = _unique(((str(key).replace("-", "_"), value) for key, value in settings.items()), str(path))
    if (version := settings.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ConfigError(
            f"{path}: it has format_version {version!r}, and this flowrl reads {FORMAT_VERSION}; upgrade flowrl"
        )
    return settings


def parse_yaml(text: str, source: str) -> Any:
    """Parses YAML. `source` begins the message if that fails."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = "" if error.problem_mark is None else f", line {error.problem_mark.line + 1}"
        raise ConfigError(f"{source}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{source}: {' '.join(str(error).split())}") from None


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a form that comes back the same from a JSON config file.

    Those that text cannot say, such as a class, are left out: they can only be defaults, and will be so again.
    """
    stored = {}
    for name, value in settings.items():
        with contextlib.suppress(TypeError, ValueError, yaml.YAMLError):
            data = list(value) if type(value) is tuple else value
            if type(data) is dict and json.loads(json.dumps(data)) != data:
                # JSON would turn keys that are numbers into text. A mapping is also read from YAML, as from a flag.
                if parse_yaml(text := yaml.safe_dump(data, default_flow_style=True).strip(), name) == data:
                    stored[name] = text
            elif type(json.loads(json.dumps(data))) is type(data):
                stored[name] = value
    return stored


def _parse(text: str, path: pathlib.Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".toml":
        return tomllib.loads(text)
    if suffix == ".json":
        return json.loads(text, object_pairs_hook=lambda pairs: _unique(pairs, str(path)))
    if suffix in (".yaml", ".yml"):
        return parse_yaml(text, str(path))
    raise ConfigError(f"{path}: a config file's name must end in .yaml, .yml, .toml or .json")


def _unique(pairs: Iterable[tuple[str, Any]], source: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in pairs:
        if key in settings:
            raise ConfigError(f"{source}: the key {key!r} is given twice")
        settings[key] = value
    return settings


class _Loader(yaml.SafeLoader):
    """YAML with only the plain scalars of its version 1.2, in which `3e-4` is a number and `010` is ten."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            mark = self.get_mark()
            raise yaml.MarkedYAMLError(problem="aliases (*name) are not read; write the value out", problem_mark=mark)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_DIGITS = r"[0-9]+(_[0-9]+)*"
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?{_DIGITS}",
    "float": rf"[-+]?({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.inf",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda loader, node: int(node.value))
