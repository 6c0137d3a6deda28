"""Any path holds a run, and a run's files that are lost or damaged are named."""

import json
import pathlib
import shutil

import pytest

import flowrl
from flowrl.cli.main import main
from flowrl.dataflow.runner import run as run_module
from flowrl.runs.paths import local_path, trace_path
from flowrl.runs.reporting import report_blocks
from flowrl.runs.reporting.metrics import MetricsFiles
from tests.runs import counting
from tests.runs.reporting.test_metrics import scalars, table

PLAN = "tests.runs.saving.test_damaged_folder:plan"
QUIET = ["--no-progress", "--report-every-s", "1000"]


class Settings(flowrl.Config):
    size: int = 1


def plan(config: Settings):
    return flowrl.Stream(range(100)) | Count()


class Count(flowrl.Operator):
    def process(self, item):
        self.context.count("updates")
        yield item


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_dir():
    assert main(["train", PLAN, "--size", "7", "--run-dir", "run", "--stop-updates", "2", *QUIET]) == 0
    return pathlib.Path("run")


def resume(*flags):
    return main(["train", *flags, "--run-dir", "run", "--resume", "--stop-updates", "3", *QUIET])


DAMAGES = {
    "missing": lambda path: None,
    "empty": pathlib.Path.touch,
    "folder": pathlib.Path.mkdir,
    "binary": lambda path: path.write_bytes(b"\xff\x00{\n"),
    "list": lambda path: path.write_text("[1]\n"),
    "emptied object": lambda path: path.write_text("{}\n"),
}
HARMLESS = {
    *((name, damage) for name in (".lock", "profile.json") for damage in DAMAGES if damage != "folder"),
    *(("events.out", damage) for damage in ("binary", "list", "emptied object")),
}
"""These files are written anew at each start, and nothing reads them."""


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    "name", ["run.json", "config.json", "metrics.jsonl", "metrics.csv", "events.out", "profile.json", ".lock"]
)
def test_a_resume_names_a_damaged_file_and_never_starts_over(run_dir, name, damage, capsys):
    path = next(run_dir.glob(f"{name}*"), run_dir / name)
    path.unlink(missing_ok=True)
    DAMAGES[damage](path)
    status, said = resume(), capsys.readouterr().err
    assert name in said or (name, damage) in HARMLESS
    if status == 0:
        assert json.loads((run_dir / "config.json").read_text())["size"] == 7
        assert table(run_dir)[-1]["updates"] == "3"
        assert len(list(run_dir.glob("checkpoints/*"))) == 2
    else:
        assert (status, len(said.splitlines())) == (2, 1)


def test_the_table_is_kept_where_it_is_the_last_copy_of_the_reports(run_dir):
    before = (run_dir / "metrics.csv").read_bytes()
    (run_dir / "metrics.jsonl").unlink()
    assert resume() == 0
    assert (run_dir / "metrics.set-aside.csv").read_bytes() == before


def test_a_run_without_its_checkpoints_says_that_it_starts_afresh(run_dir, capsys):
    shutil.rmtree(run_dir / "checkpoints")
    (run_dir / "checkpoints").touch()
    assert resume() == 2
    assert "checkpoints" in capsys.readouterr().err
    (run_dir / "checkpoints").unlink()
    assert resume() == 0
    assert "there is no checkpoint in run/checkpoints, so the run starts afresh" in capsys.readouterr().err


def test_a_run_without_run_json_is_still_not_overwritten(run_dir, capsys):
    (run_dir / "run.json").unlink()
    assert main(["train", PLAN, "--run-dir", "run"]) == 2
    assert "already holds a run" in capsys.readouterr().err


def test_settings_that_no_file_has_any_more_are_said_to_be_unknown(capsys):
    counting.train(plan(Settings()), run_dir="run", stop_updates=1)
    assert resume(PLAN) == 0
    assert "run/config.json is missing or holds no settings" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["lr[0.1]", "a*?", "a b", "a:b", "c:/d", "é/試", "-a", "~nobody-here", "./s3:/a"])
def test_any_legal_path_holds_a_run(name, capsys):
    for updates in ("1", "2"):
        assert main(["train", PLAN, "--run-dir", name, "--resume", "--stop-updates", updates, *QUIET]) == 0
    assert [row["updates"] for row in table(pathlib.Path(name))] == ["1", "2"]
    assert not capsys.readouterr().err
    assert main(["league", name]) == 2
    assert "holds no league" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        *(f"train {PLAN} {flag} URL" for flag in ("--run-dir", "--resume --run-dir", "--init-from", "--trace")),
        *(f"{name} URL" for name in ("train --config", "graph --config", "eval", "league", "plot", "export a")),
        *("eval a --video URL", "plot a --out URL", "export URL a"),
    ],
)
def test_a_url_is_refused_by_every_argument(command, tmp_path, capsys):
    assert main(command.replace("URL", "s3://bucket/a.json").split()) == 2
    assert "s3://bucket/a.json is a URL" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["gs://a/b", "HTTPS://a", "file:///a", "cache::mine://a", pathlib.Path("s3://a/b")])
def test_a_url_is_refused_from_python(url):
    with pytest.raises(flowrl.ConfigError, match="is a URL"):
        counting.train(counting.plan(), run_dir=url)


def test_a_name_that_is_too_long_is_refused():
    with pytest.raises(flowrl.ConfigError, match=r"run_dir: cannot use a+: File name too long"):
        local_path("run_dir", "a" * 300)


@pytest.mark.parametrize("name", ["a.ort", "a.PT", "a.npz", "a.safetensors", "a.json", "a.tar.gz"])
def test_an_export_under_another_formats_suffix_is_refused(name, capsys):
    assert main(["export", "run", name]) == 2
    assert "flowrl cannot write the format" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "warnings"), [("a.json", 0), ("a.trace", 0), ("a.json.gz", 1), ("a.pftrace", 1)])
def test_a_trace_under_another_formats_suffix_gets_a_warning(name, warnings, caplog):
    assert trace_path(name).name == name
    assert len(caplog.messages) == warnings


def test_the_time_in_which_the_copies_are_made_is_not_training(monkeypatch):
    now, begin = [0.0], MetricsFiles.begin

    def slowly(*arguments):
        now[0] += 100
        begin(*arguments)

    monkeypatch.setattr(run_module.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(MetricsFiles, "begin", slowly)
    outcome = counting.train(plan(Settings()), run_dir="run", stop_updates=1)
    assert outcome.report["elapsed_s"] == outcome.profile.elapsed_s == 0


@pytest.mark.parametrize(
    "respell",
    [str, lambda line: line.replace(" ", ""), lambda line: line.replace("\n", "\r\n")],
    ids=["as written", "compact", "CRLF"],
)
def test_copies_that_are_made_in_blocks_agree_with_the_record(respell, tmp_path, monkeypatch):
    monkeypatch.setattr(report_blocks, "BLOCK_LINES", 4)
    reports = [
        {"elapsed_s": n / 3, "env_steps": n * 10**9, "updates": n}
        | ({'a"b': n, "late": -n * 1e-7} if n > 12 else {})
        | {"loss": None if n % 5 == 0 else n / 4}
        for n in range(1, 20)
    ]
    lines = [respell(json.dumps(report) + "\n") for report in reports]
    lines.insert(7, lines[6].replace("1.75", "1.7.5"))
    (tmp_path / "metrics.jsonl").write_bytes("".join(lines).rstrip().encode())
    files = MetricsFiles(tmp_path)
    files.begin(len(lines), 7.0)
    files.append(reports[0])
    reports.append(reports[0])
    header = ["elapsed_s", "env_steps", "updates", "loss", 'a"b', "late"]
    assert table(tmp_path) == [
        {name: "" if one.get(name) is None else str(one[name]) for name in header} for one in reports
    ]
    assert scalars(tmp_path, "loss") == [(one["env_steps"], one["loss"]) for one in reports if one["loss"]]
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1]) == reports[0]


def test_a_long_record_is_not_parsed_line_by_line(monkeypatch):
    parsed, read_line = [], report_blocks.read_line
    monkeypatch.setattr(report_blocks, "read_line", lambda line: parsed.append(line) or read_line(line))
    line = json.dumps({"elapsed_s": 0.5, "env_steps": 1, "updates": 2, "a/b": None, "c": -1e-9}).encode() + b"\n"
    assert sum(len(block.rows) for block in report_blocks.read_blocks([line] * 1000)) == 1000
    assert len(parsed) == 2
