"""The API reference is made of docstrings, so each public function, constructor and method explains its parameters."""

import inspect
import re

from docs.tools import public


def public_functions():
    """Yields each one's full name, the function, and the text that the reference shows for it."""
    for name, value in public.public_api().items():
        if inspect.isfunction(value):
            yield name, value, inspect.getdoc(value)
        elif isinstance(value, type):
            maker = value.__new__ if issubclass(value, tuple) else value.__init__
            shown = not (public.is_config(value) or public.is_internal(value, "__init__"))
            if shown and inspect.isfunction(maker) and maker.__module__ != "typing":
                bases = [base for base in value.__mro__ if base.__module__.startswith("flowrl")]
                yield name, maker, "\n".join(part.__doc__ or "" for part in (*bases, maker))
            for member in public.own_members(value):
                if inspect.isroutine(method := getattr(value, member, None)) and callable(method):
                    yield f"{name}.{member}", method, inspect.getdoc(method)


def unexplained(function, text):
    """The parameters that have no entry in a section, and that no sentence names in backticks."""
    text = re.sub(r"(?m)^ *(>>>|\.\.\.) .*", "", text or "")
    entries = re.findall(r"(?m)^ +\*{0,2}(\w+)(?: \(.*\))?:", text)
    named = re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", text)))
    return [name for name in inspect.signature(function).parameters if name not in {"self", "_cls", *entries, *named}]


def test_every_public_function_and_method_has_a_docstring():
    assert [name for name, _, text in public_functions() if not text] == []


def test_every_public_parameter_is_explained():
    lacking = {name: unexplained(function, text) for name, function, text in public_functions()}
    assert {name: parameters for name, parameters in lacking.items() if parameters} == {}


def test_a_parameter_that_only_an_example_names_is_noticed():
    text = "Adds `first`.\n\n>>> add(third=1)\n\nArgs:\n    second: A number.\n    **rest: More numbers."
    assert unexplained(lambda first, second, third, **rest: None, text) == ["third"]
