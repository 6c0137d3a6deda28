import json

from benchmarks import learning
from benchmarks.marks import Mark


def test_a_line_whose_package_is_missing_is_left_out_and_the_others_are_run(tmp_path, monkeypatch, capsys):
    absent, present = Mark("A", "ppo", 1, 10, needs="no_such_package"), Mark("B", "ppo", 1, 10, seeds=(0,), needs="jax")
    run, reported = {"env_steps": 5, "score": 2}, []
    monkeypatch.setattr(learning, "MARKS", (absent, present))
    monkeypatch.setattr(learning, "FIRST_SIGNS", ())
    monkeypatch.setattr(learning, "train", lambda mark, seed: run)
    monkeypatch.setattr(learning, "write_report", lambda runs, folder: reported.append(runs))
    monkeypatch.setattr("sys.argv", ["learning.py", "--results", str(tmp_path)])
    assert learning.main() == 1
    assert capsys.readouterr().err == "A ppo: left out, because no_such_package is not installed\n"
    assert json.loads((tmp_path / "B-ppo.json").read_text()) == {"0": run}
    assert reported == [{present: {"0": run}}]
