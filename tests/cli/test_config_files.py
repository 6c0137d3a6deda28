"""Config files as people type them, read as `flowrl train` reads them."""

import enum
import json
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import pytest
import yaml

import flowrl
from flowrl.cli import registry
from flowrl.cli.arguments import read_settings
from flowrl.cli.main import main
from flowrl.runs.config.file import read_config_file, storable
from flowrl.runs.config.options import RunOptions


class Pace(enum.Enum):
    SLOW = 1
    VERY_FAST = 2


class Settings(flowrl.Config):
    env: str | Callable[..., Any] = "CartPole-v1"
    env_kwargs: Mapping[str, Any] = flowrl.option({}, "")
    resources: Mapping[str, float] = flowrl.option({}, "")
    learning_rate: float = flowrl.option(0.1, "", at_most=1)
    steps: int = 0
    sizes: tuple[int, ...] = ()
    keys: tuple[str, ...] = ()
    normalize: bool = False
    remote: Literal["async", "off"] = "async"
    pace: Pace = Pace.SLOW
    data: pathlib.Path | None = None
    anything: Any = None

    def check(self):
        if self.remote == "off":
            self.refuse_idle("resources", because="remote is off")


def my_plan(config: Settings):
    return flowrl.Stream([])


class EntryPoint:
    load = staticmethod(lambda: my_plan)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "registered", lambda: {"my-plan": EntryPoint})
    monkeypatch.setattr("flowrl.cli.arguments.registered", registry.registered)

    def read(suffix, content, *arguments):
        pathlib.Path(f"a.{suffix}").write_bytes(content.encode() if isinstance(content, str) else content)
        plan, settings = read_settings([*arguments, "--config", f"a.{suffix}"], "train", {"the run": RunOptions})
        return plan.make_config(settings)

    return read


CLEAN = Settings(learning_rate=0.0003, steps=1000000, sizes=(64, 32), env_kwargs={"time_step": 0.001, "name": "é"})
TYPED = {
    "yaml": "# Mine.\nplan: My_Plan\nlearning-rate:\t3e-4 \nsteps: 1_000_000\nsizes: 64,32\n"
    "env-kwargs:\n  time-step: 1e-3\n  name: é\n",
    "TOML": 'plan = "MY-PLAN"\nlearning-rate = 3E-4\nsteps = 1e6\nsizes = [64, 32,]\n'
    "[env-kwargs]\ntime_step = 1e-3\nname = 'é'\n",
    "json": '{"format_version": 1, "plan": "my-plan",\n\t"learning_rate": "3e-4", "steps": 1e6, "sizes": [64, 32.0],\n'
    '"env_kwargs": {"time_step": 1e-3, "name": "é"}}',
}


@pytest.mark.parametrize("suffix", TYPED)
def test_every_format_encoding_and_line_end_gives_the_clean_config(read, suffix):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        for line_end in ("\n", "\r\n", "\r"):
            assert repr(read(suffix, TYPED[suffix].replace("\n", line_end).encode(encoding))) == repr(CLEAN)


@pytest.mark.parametrize(
    ("suffix", "text", "expected"),
    [
        ("yaml", "normalize: on\nremote: off\nenv: no", {"normalize": True, "remote": "off", "env": "no"}),
        ("yaml", "steps: 010\nenv: 007\nlearning_rate: .5", {"steps": 10, "env": "007", "learning_rate": 0.5}),
        ("yaml", "steps: 2.5e6\nsizes: (8, 8)", {"steps": 2_500_000, "sizes": (8, 8)}),
        ("yaml", "pace: very-fast\ndata: a/b", {"pace": Pace.VERY_FAST, "data": pathlib.Path("a/b")}),
        ("yaml", "---\nsteps: 0x10\ndata: None\n---\n# The end.\n", {"steps": 16}),
        ("yaml", "env_kwargs:\n  # g: 9.8\nkeys: \"['a', 'b']\"", {"keys": ("a", "b")}),
        ("yaml", "env: ${HOME}/$(id)", {"env": "${HOME}/$(id)"}),
        ("yaml", "resources: {my-gpu: '1'}", {"resources": {"my-gpu": 1.0}}),
        ("yaml", "env_kwargs: {a: 'no', b: !!str 1, c: ''}", {"env_kwargs": {"a": "no", "b": "1", "c": ""}}),
        ("yaml", "env_kwargs: {on: False, a: 9.810, b: 4x4}", {"env_kwargs": {"on": False, "a": 9.81, "b": "4x4"}}),
        ("yaml", "sizes: &s [1]\nenv_kwargs: {a: *s}", {"sizes": (1,), "env_kwargs": {"a": [1]}}),
        ("yaml", "env_kwargs: {<<: [{a: 1, b: 1}, {a: 2, b: 2}], b: 3}", {"env_kwargs": {"a": 1, "b": 3}}),
        ("yaml", yaml.dump({"sizes": (1, 2), "learning_rate": 1e-5}), {"sizes": (1, 2), "learning_rate": 1e-5}),
        ("toml", "env_kwargs.start = 2020-01-31\ndata = 'none'", {"env_kwargs": {"start": "2020-01-31"}}),
        ("json", "{}", {}),
    ],
)
def test_a_spelling_with_one_meaning_is_read(read, suffix, text, expected):
    assert repr(read(suffix, text, "my-plan")) == repr(Settings(**expected))


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(25))
REFUSED = [
    ("yaml", "steps: 1\nsteps: 2", "line 2, in 'steps: 2': the key 'steps' is given twice"),
    ("yaml", "learning-rate: 1\nlearning_rate: 1", "'learning_rate' is given twice"),
    ("yaml", "env_kwargs: {a: {b: 1, 'b': 2}}", "'b' is given twice"),
    ("yaml", "env_kwargs: {a-b: 1, a_b: 2}", "env_kwargs: the key 'a_b' is given twice"),
    ("json", '{"env_kwargs": {"g": 1, "g": 2}}', "'g' is given twice"),
    ("toml", "steps = 1\nsteps = 2", "line 2, in 'steps = 2': a key is given twice"),
    ("yaml", "steps: 1\nSteps: 2", "no setting 'Steps'; did you mean 'steps'?"),
    ("yaml", "steps: 1,000", "steps must be a whole number, not '1,000'; write it as in"),
    ("yaml", "steps: 1:30", "steps must be a whole number"),
    ("yaml", "steps: 1.5", "steps must be a whole number"),
    ("yaml", "steps:", "'steps' has no value; write null"),
    ("yaml", "steps: 100.000", "steps is 100.000, which can mean two things"),
    ("toml", "steps = 100.000", "write 100_000"),
    ("json", '{"sizes": [1.000]}', "write 1_000"),
    ("json", '{"steps": 1' + "0" * 400 + "}", "steps must be a whole number"),
    ("yaml", "sizes: 1,024", "sizes has the element 024"),
    ("yaml", "sizes: [1,024]", "sizes has the element 024"),
    ("yaml", "learning_rate: 0,5", "learning_rate must be a finite number, not '0,5'"),
    ("yaml", "learning_rate: 3", "learning_rate must be at most 1"),
    ("yaml", "learning_rate: .nan", "learning_rate is NaN"),
    ("json", '{"env_kwargs": {"g": NaN}}', "env_kwargs['g'] is NaN"),
    ("toml", "learning_rate = inf", "learning_rate must be a finite number"),
    ("yaml", "env: 5", "env must be text"),
    ("json", r'{"env": "\u0000"}', "env holds a character"),
    ("yaml", "env_kwargs: {slippery: no}", "env_kwargs['slippery'] is 'no', which can mean two things; write false"),
    ("yaml", "env_kwargs: {mode: None}", "write null"),
    ("yaml", "env_kwargs: {mode: [010]}", "without its leading zeros"),
    ("yaml", "env_kwargs:\n  limit: 1:30", "is '1:30'"),
    ("yaml", "env_kwargs:\n  limit: 1,000", "is '1,000'"),
    ("yaml", "env_kwargs:\n  size: (3, 4)", "square brackets"),
    ("yaml", "env_kwargs: {limit: 1,000}", "'000' has no value"),
    ("yaml", "env_kwargs: {g:9.8}", "a space after each colon"),
    ("yaml", "anything: [off]", "anything is 'off'"),
    ("yaml", "remote: off\nresources: {a: 1}", "resources would have no effect"),
    ("yaml", "env: \u201cMaze\u201d", "straight quotes"),
    ("toml", "env = \u201cMaze\u201d", "straight quotes"),
    ("yaml", "env_kwargs:\n\u00a0\u00a0g: 1", "ordinary spaces"),
    ("yaml", "steps:\u00a01\nenv: Maze", "ordinary spaces"),
    ("yaml", "```yaml\nsteps: 1\n```", "Markdown's fences"),
    ("yaml", "env_kwargs:\n\tg: 1", "indent with spaces"),
    ("toml", r'data = "C:\Users"', "each backslash twice"),
    ("toml", "normalize = True", "in lower case"),
    ("json", '{"steps": 1,\n}', "no comma after the last"),
    ("json", '{\n// Mine.\n"steps": 1}', "line 2, in '// Mine.': JSON has no comments"),
    ("yaml", "steps: 1\nenv: é".encode("cp1252"), "line 2: this is not UTF-8"),
    ("yaml", "env: \x1b[2J", "characters are not allowed"),
    ("yaml", "steps: 1\n---\nsteps: 2", "line 2, in '---': a second document"),
    ("yaml", "env: !!python/object/apply:os.getcwd []", "nothing is evaluated"),
    ("yaml", "env_kwargs: {[1]: 2}", "a key must be"),
    ("yaml", "env_kwargs: {<<: 1}", "merges mappings"),
    ("yaml", "anything: &a [*a]", "must come after the whole value"),
    ("yaml", "- my-plan", "keys and their values"),
    *((suffix, "\n", "it is empty") for suffix in ("yaml", "toml", "json")),
    ("yaml", "format_version: 2", "upgrade flowrl"),
    ("yaml", "preset: nothing-like-it", "unknown preset"),
    ("txt", "steps: 1", "must end in"),
    ("yaml", "#" * 1_000_001, "at most 1,000,000 bytes"),
    ("yaml", LAUGHS, "with its aliases written out"),
    ("yaml", "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)), "at most 32 deep"),
    ("yaml", "[" * 900_000, "at most 32 deep"),
    ("json", "[" * 900_000, "at most 32 deep"),
    ("json", '{"anything": ' + "[" * 33 + "]" * 33 + "}", "anything: values may be nested at most 32 deep"),
    ("toml", "a = " + "[" * 900_000, "at most 32 deep"),
    ("toml", "a." * 400_000 + "a = 1", "at most 32 deep"),
    ("yaml", "steps: " + "1" * 900_000 + "x", "steps must be a whole number"),
]


@pytest.mark.parametrize(("suffix", "text", "message"), REFUSED, ids=[f"{case[0]}: {case[2]}" for case in REFUSED])
def test_anything_else_is_refused_with_the_file_the_key_and_the_cause(read, suffix, text, message):
    with pytest.raises(flowrl.ConfigError) as caught:
        read(suffix, text, "my-plan")
    assert f"a.{suffix}" in str(caught.value)
    assert message in str(caught.value)
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("text", "message"), [("plan: my-plam", "a.yaml: unknown plan 'my-plam'"), ("Plan: x", "a.yaml has no key 'plan'")]
)
def test_a_wrong_or_missing_plan_names_the_file(read, text, message):
    with pytest.raises(flowrl.ConfigError, match=message):
        read("yaml", text)


def test_stored_settings_come_back_the_same(read):
    kwargs = {0: "1e-3", 1: ["None", "1,000", "it's\n", 1e-5, None], "on": {2: True}}
    config = Settings(env_kwargs=kwargs, pace=Pace.VERY_FAST, data="a", keys=("a b", "no"), env="010")
    assert repr(read("json", json.dumps(storable(vars(config))), "my-plan")) == repr(config)


def test_names_cannot_steer_the_terminal(read, capsys):
    assert main(["train", "my-plan", "--config", "[red]\x1b[2J\u202e\udcff.yaml"]) == 2
    assert r"[red]\x1b[2J\u202e\udcff.yaml: No such file" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["false,", "1e-3,", "1_000;", "null,", "none", "1e\u22123", "#ff0000", ""])
def test_an_env_argument_with_a_slip_in_it_is_not_passed_on_as_text_or_none(value, tmp_path):
    (tmp_path / "a.yaml").write_text(f"env_kwargs:\n  colour: {value}\n", "utf-8")
    with pytest.raises(flowrl.ConfigError, match=r"a.yaml.*colour.*(two things|no value)"):
        read_config_file(tmp_path / "a.yaml")


def test_json_takes_underscores_in_numbers_and_leaves_them_in_text(tmp_path):
    (tmp_path / "a.json").write_text(r'{"capacity": 1_000_000, "run_dir": "a\"1_0"}')
    assert read_config_file(tmp_path / "a.json") == {"capacity": 1_000_000, "run_dir": 'a"1_0'}
