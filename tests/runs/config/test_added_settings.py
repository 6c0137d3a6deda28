"""A setting that a later release adds, under a name that a user's subclass already has."""

import dataclasses
import json
import pathlib

import cloudpickle
import pytest

import flowrl
from flowrl.cli.main import main
from flowrl.runs.config.base import field_types
from tests.runs.make_saved import config_class

built_in = flowrl.Config.built_in
RELEASED = json.loads((pathlib.Path(__file__).parents[1] / "saved" / "v1" / "settings.json").read_text())


class Later(flowrl.Config, added=("quantiles",)):
    size: int = flowrl.option(4, "Released.", at_least=1)
    quantiles: int = flowrl.option(1, "Added later.", at_least=1)

    def check(self):
        if self.size == 1:
            built_in(self).refuse_idle("quantiles", because="size is 1")


class LaterPreset(Later, added=("quantiles",)):
    quantiles: int = 32


class Own(Later):
    size: int = 8
    quantiles: tuple[float, ...] = (0.0, 0.5)


class Mixin(flowrl.Config):
    quantiles: tuple[float, ...] = (0.0, 0.5)


class Child(Own):
    pass


class MixedFirst(Mixin, Later):
    pass


class MixedLast(Later, Mixin):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decorated(Later):
    quantiles: tuple[float, ...] = (0.0, 0.5)


def test_it_is_an_ordinary_setting_where_nobody_has_its_name():
    assert (built_in(Later(quantiles=5)).quantiles, built_in(LaterPreset()).quantiles) == (5, 32)
    with pytest.raises(flowrl.ConfigError, match="no effect"):
        LaterPreset(size=1, quantiles=5)


@pytest.mark.parametrize("cls", [Own, Child, MixedFirst, MixedLast, Decorated])
def test_a_users_field_keeps_its_type_and_range_and_turns_nothing_on(cls):
    assert cls().quantiles == (0.0, 0.5)
    config = cloudpickle.loads(cloudpickle.dumps(dataclasses.replace(cls(size=1), quantiles="0, 0.9")))
    assert (config.quantiles, built_in(config).quantiles, built_in(config).size) == ((0.0, 0.9), 1, 1)


def test_built_in_code_sees_the_nearest_built_in_default():
    class Mine(LaterPreset):
        quantiles: int = 0

    assert (Mine().quantiles, built_in(Mine()).quantiles) == (0, 32)


def test_a_users_required_field_stays_required():
    class Mine(Later):
        quantiles: str

    assert Mine(quantiles="few").quantiles == "few"
    with pytest.raises(flowrl.ConfigError, match="required"):
        Mine(size=2)


def test_a_users_property_stays_one():
    class Mine(Later):
        @property
        def quantiles(self):
            return 2 * self.size

    class Further(Mine):
        pass

    for cls in (Mine, Further):
        assert (cls(size=3).quantiles, built_in(cls()).quantiles, list(field_types(cls))) == (6, 1, ["size"])


def test_a_released_field_that_is_declared_again_only_gets_a_new_default():
    assert built_in(Own()).size == 8
    with pytest.raises(flowrl.ConfigError, match="at least 1"):
        Own(size=0)


def plan(config: Own):
    print("seen", config.quantiles, built_in(config).quantiles)
    return flowrl.Stream([])


def test_flags_and_the_stored_config_have_the_users_field(tmp_path, capsys):
    assert main(["train", f"{__name__}:plan", "--quantiles", "0.1", "0.2", "--run-dir", str(tmp_path)]) == 0
    assert "seen (0.1, 0.2) 1" in capsys.readouterr().out
    assert json.loads((tmp_path / "config.json").read_text())["quantiles"] == [0.1, 0.2]


@pytest.mark.parametrize("name", RELEASED)
def test_each_setting_that_a_released_plan_has_gained_is_listed_as_added(name):
    cls = config_class(name)
    assert field_types(cls).keys() - RELEASED[name].keys() == cls._added.keys()
    assert not cls._taken
