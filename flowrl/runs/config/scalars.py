"""What a value without quotes means, and which spellings can mean two things."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from flowrl.errors import ConfigError, quoted

Value: TypeAlias = Any
"""A setting's value. Its field, which a user may declare, decides its form."""

Annotation: TypeAlias = Any
"""The type that a field declares, such as `int | None`."""

Settings: TypeAlias = Mapping[str, Value]

NUMBER = re.compile(r"[-+]?(\d++(_\d++)*+(\.(\d++(_\d++)*+)?)?|\.\d++)([eE][-+]?\d{1,3})?")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
"""A fraction in English, and a count of thousands in German."""

_WORDS_OF_FLOATS = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False, **_WORDS_OF_FLOATS}
_OTHER_BASE = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_OTHER_MEANINGS = {
    r"(?i:yes|on)": "true",
    r"(?i:no|off)": "false",
    r"(?i:none)": "null",
    rf"(?i:true|false|null|{NUMBER.pattern})\s*[,;]": "it without the mark at its end",
    r"[-+]?[\d.]+[eE][\u2212\u2013]\d+": "an ordinary minus",
    r"(?i:[-+]?(inf|infinity))": ".inf",
    r"[-+]?0[\d_]+": "the number without its leading zeros",
    r"\(\s*[-+.\d].*": "a list in square brackets",
    # 1,000 and 0,5, sexagesimal 1:30, 1 000, 1.000.000, a comma at the end, and a typographer's minus.
    r"[-+]?\d[\d.]*+[,:'\s][\d.,:'\s]*|[-+]?\d{1,3}(\.000){2,}|[\u2212\u2013][\d.]\S*": "a plain number or a [list]",
}


class Ambiguous(str):
    """Text such as `no` or `1,000`, which only a setting's type can settle."""

    other_meaning: str


class SpelledFloat(float):
    """A number such as `100.000`, which must not pass for a count of 100."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_float(text: str) -> float:
    return SpelledFloat(text) if THOUSANDS.fullmatch(text) else float(text)


def read_bare(text: str) -> str | float | None:
    """Reads YAML's plain scalars as its version 1.2 does, in which `3e-4` is a number."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for pattern, other_meaning in _OTHER_MEANINGS.items():
        if re.fullmatch(pattern, text):
            ambiguous = Ambiguous(text)
            ambiguous.other_meaning = other_meaning
            return ambiguous
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if NUMBER.fullmatch(text):
        return read_float(text) if re.search("[.eE]", text) else int(text)
    return text


def settle(name: str, value: object) -> object:
    """A value for a place that declares no type, such as an env's argument."""
    if isinstance(value, Ambiguous):
        raise ConfigError(
            f"{name} is {quoted(value)}, which can mean two things; write {value.other_meaning}, or put text in quotes"
        )
    return float(value) if isinstance(value, SpelledFloat) else value
