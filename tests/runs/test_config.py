import copy
import dataclasses
import pickle

import pytest

import flowrl
from flowrl.runs.config_file import read_config_file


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
        ("extra", "{g: 1e1, name: '7', n: 010, country: no}", {"g": 10.0, "name": "7", "n": 10, "country": "no"}),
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
        ("extra", "{g: !!int x}", "extra: invalid literal"),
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


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.yaml", b"\xef\xbb\xbfplan: ppo\r\nlearning-rate: 3e-4\r\nsize: 1_000\r\n"),
        ("a.YML", "plan: ppo\nlearning_rate: 0.0003\nsize: 1000\n".encode("utf-16")),
        ("a.toml", b'plan = "ppo"\nlearning-rate = 3e-4\nsize = 1_000\n'),
        ("a.json", b'{"format_version": 1, "plan": "ppo", "learning_rate": 3e-4, "size": 1e3}'),
    ],
)
def test_each_format_gives_the_same_settings(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_config_file(tmp_path / name) == {"plan": "ppo", "learning_rate": 3e-4, "size": 1000}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "seed: 1\nseed: 2", "line 2: the key 'seed' is given twice"),
        ("a.yaml", "num-workers: 1\nnum_workers: 2", "given twice"),
        ("a.json", '{"seed": 1, "seed": 2}', "given twice"),
        ("a.yaml", "a: &x [1]\nb: *x", "aliases"),
        ("a.yaml", "a: !!python/name:os.getcwd", "constructor"),
        ("a.yaml", "- ppo", "keys and their values"),
        ("a.yaml", "", "keys and their values"),
        ("a.yaml", "format_version: 2", "upgrade flowrl"),
        ("a.toml", "seed = ", "a.toml"),
        ("a.txt", "seed: 1", "must end in"),
        pytest.param("a.json", "[" * 100_000, "a.json", id="deep"),
        pytest.param("a.yaml", "#" * 1_000_001, "at most", id="large"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(flowrl.ConfigError, match=message):
        read_config_file(tmp_path / name)
