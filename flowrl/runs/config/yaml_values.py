"""Builds plain values from the events of PyYAML's parser, within limits, and with no constructor that runs code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn, TypeAlias

import yaml

from flowrl.errors import quoted
from flowrl.runs.config.scalars import Ambiguous, Value, read_bare

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
TOO_DEEP = f"values may be nested at most {MAX_DEPTH} deep"
CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # Only the C parser takes a tab after a colon.
_STANDARD = "tag:yaml.org,2002:"
_NUMBER_TAGS = {f"{_STANDARD}int": int, f"{_STANDARD}float": float}
_TEXT_TAGS = ("!", f"{_STANDARD}str")
_TUPLE_TAG = f"{_STANDARD}python/tuple"
_OTHER_TAGS = (_TUPLE_TAG, *(_STANDARD + name for name in ("bool", "null", "seq", "map")))
_BLANK = "write null for none, and put text that begins with # in quotes"
_BLANK_IN_BRACES = "write {key: value, key: value}, with a space after each colon and no comma within a number"

_Event: TypeAlias = Any
"""One of the parser's events. The user's text decides which, and PyYAML does not type their attributes."""


class TextError(ValueError):
    """A fault in a config's text, and its line from 1, if that is known."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


class _Anchored(NamedTuple):
    value: object
    size: int


def load_yaml(text: str) -> object:
    """The one document that has content, or None. Aliases of one anchor share its value."""
    try:
        events = yaml.parse(text, _PARSER)
        builder, found = _Builder(events), None
        for event in events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = builder.build(next(events), 0)
                if found is not None and value is not None:
                    _refuse("a second document begins here, but a config describes one run", event)
                found = value if found is None else found
        return found
    except yaml.MarkedYAMLError as error:
        problem = TOO_DEEP if "nesting" in str(error.problem) else str(error.problem)  # The parser has a limit too.
        raise TextError(problem, error.problem_mark.line + 1 if error.problem_mark else None) from None
    except yaml.YAMLError as error:
        raise TextError(str(error).partition("\n")[0]) from None


class _Builder:
    def __init__(self, events: Iterator[_Event]) -> None:
        self._events = events
        self._anchored: dict[str, _Anchored] = {}
        self._size = 0  # At the least, of the text so far with its aliases written out.

    def build(self, event: _Event, depth: int) -> Value:
        if depth > MAX_DEPTH:
            _refuse(TOO_DEEP, event)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if event.tag not in (None, *_NUMBER_TAGS, *_TEXT_TAGS, *_OTHER_TAGS):
            _refuse(f"the tag {event.tag.replace(_STANDARD, '!!')} is not read: nothing is evaluated", event)
        before = self._size
        self._size += len(getattr(event, "value", "")) + 1
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.build(element, depth + 1) for element in self._children()]
            value = tuple(value) if event.tag == _TUPLE_TAG else value
        else:
            value = self._mapping(depth + 1, in_braces=event.flow_style)
        if event.anchor is not None:
            self._anchored[event.anchor] = _Anchored(value, self._size - before)
        return value

    def _children(self) -> Iterator[_Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _alias(self, event: _Event) -> object:
        if event.anchor not in self._anchored:
            _refuse(f"the alias *{event.anchor} must come after the whole value of &{event.anchor}", event)
        value, size = self._anchored[event.anchor]
        self._size += size
        if self._size > MAX_BYTES:
            _refuse(f"with its aliases written out, a config may have at most {MAX_BYTES:,} bytes", event)
        return value

    def _mapping(self, depth: int, *, in_braces: bool) -> dict[object, Value]:
        own: dict[object, Value] = {}
        for event in self._children():
            key = self.build(event, depth)
            if isinstance(key, dict | list | tuple):
                _refuse("a key must be a name or a number, not a list or a mapping", event)
            key = str(key) if isinstance(key, Ambiguous) else key
            if key in own:
                _refuse(f"the key {quoted(key)} is given twice", event)
            value = next(self._events)
            blank = isinstance(value, yaml.ScalarEvent) and not (value.value or value.style)
            # A mapping whose lines are all commented out is empty. Any other blank would turn a setting off.
            if blank and (in_braces or not re.search("(kwargs|resources)$", str(key))):
                _refuse(f"{quoted(key)} has no value; {_BLANK_IN_BRACES if in_braces else _BLANK}", event)
            own[key] = self.build(value, depth)
            if key == "<<" and not all(isinstance(base, dict) for base in _listed(own[key])):
                _refuse("<< merges mappings, as in `<<: *defaults`", event)
        bases = _listed(own.pop("<<", []))
        return {key: value for part in (*reversed(bases), own) for key, value in part.items()}


def _scalar(event: _Event) -> object:
    text = event.value
    if event.tag in _TEXT_TAGS or (event.tag is None and event.style):
        return text
    if text and (text[0] in CURLY_QUOTES or text != text.strip()):
        _refuse(f"cannot read {quoted(text)}", event)
    try:
        return _NUMBER_TAGS.get(event.tag, read_bare)(text)
    except ValueError:
        _refuse(f"cannot read {quoted(text)} as a number", event)


def _listed(value: object) -> list[Value]:
    return value if isinstance(value, list) else [value]


def _refuse(problem: str, event: _Event) -> NoReturn:
    raise TextError(problem, event.start_mark.line + 1)
