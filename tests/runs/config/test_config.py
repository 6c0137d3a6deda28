import copy
import dataclasses
import pickle

import pytest

import flowrl


class Base(flowrl.Config):
    size: int = flowrl.option(4, "How many.", at_least=1, at_most=10_000_000)
    rate: float | None = flowrl.option(0.1, "How fast.", above=0)
    layers: tuple[int, ...] = flowrl.option((1, 2), "How wide.", at_least=1)
    extra: dict = flowrl.option({}, "Anything.")
    on: bool = False


class Derived(Base):
    size: int = 8


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("size", "1e6", 1_000_000),
        ("size", "1_000", 1000),
        ("size", 2.0, 2),
        ("rate", "3e-4", 3e-4),
        ("rate", "None", None),
        ("layers", "64,32", (64, 32)),
        ("layers", [3], (3,)),
        ("layers", 3, (3,)),
        ("extra", "{g: 1e1, name: '7', n: 10, country: 'no'}", {"g": 10.0, "name": "7", "n": 10, "country": "no"}),
        ("on", "Yes", True),
        ("on", "0", False),
    ],
)
def test_values_are_read_as_their_fields_type(name, typed, value):
    read = getattr(Base(**{name: typed}), name)
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "typed", "message"),
    [
        ("size", 0, "size must be at least 1, not 0"),
        ("size", 1.5, "whole number"),
        ("size", True, "whole number"),
        ("size", "1,000", "whole number"),
        ("size", None, "whole number"),
        ("rate", float("nan"), "finite"),
        ("rate", 0, "above 0"),
        ("layers", (4, 0), "at least 1"),
        ("extra", "3", "mapping"),
        ("extra", "{g: !!int x}", "cannot read 'x' as a number"),
        ("on", "maybe", "true or false"),
        ("sizes", 1, "did you mean 'size'"),
    ],
)
def test_bad_values_are_refused(name, typed, message):
    with pytest.raises(flowrl.ConfigError, match=message):
        Base(**{name: typed})


def test_a_new_default_keeps_the_help_and_the_range():
    assert Derived().size == 8
    assert dataclasses.fields(Derived)[0].metadata["help"] == "How many."
    with pytest.raises(flowrl.ConfigError, match="at least 1"):
        Derived(size=0)


def test_a_new_default_without_a_type_is_refused_because_it_would_be_ignored():
    with pytest.raises(TypeError, match="needs a type"):
        type("Careless", (Base,), {"size": 3})


def test_a_subclass_may_also_be_decorated():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Decorated(Base):
        depth: int = flowrl.option(2, "How deep.", at_least=1)
        names: dict = flowrl.option({"a": 1}, "Which.")  # noqa: RUF009

    assert Decorated().names == {"a": 1}
    with pytest.raises(flowrl.ConfigError, match="at least 1"):
        Decorated(depth=0)


def test_configs_are_frozen_and_can_be_copied():
    config = Derived(rate=2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.size = 3
    assert copy.deepcopy(config) == dataclasses.replace(config) == config
    assert pickle.loads(pickle.dumps(flowrl.Config())) == flowrl.Config()
