"""From reports to figures, verdicts and tables."""

import pytest

from benchmarks.harness import tables
from benchmarks.harness.field import WORKLOADS
from benchmarks.harness.figures import read_reports, throughput
from benchmarks.harness.results import Entry, Results


def reports(steps_per_s, rows_per_s, first_update_s=3, seconds=20):
    def at(t):
        rows = rows_per_s * max(0, t - first_update_s + 1)
        return {"elapsed_s": t, "env_steps": 5000 + steps_per_s * t, "trained_rows": rows, "updates": rows // 10}

    return [at(t) for t in range(seconds)]


def results_of(name, folder, **figures):
    results = Results(WORKLOADS[name], folder)
    results.machine = {"processor": "Abacus", "cores": 2, "memory_gb": 8, "system": "Linux", "python": "3.11"}
    for contestant, values in figures.items():
        if isinstance(values, str):
            results.entries[contestant].error = values
        elif name == "start-up":
            results.entries[contestant].runs = [{"seconds": s} if s else {"seconds": None, "cap_s": 60} for s in values]
        else:
            work = {"env_steps": 100, "trained_rows": 1600, "updates": 25, "settings": {"threads": 1}}
            results.entries[contestant].runs = [{"env_steps_per_s": speed, **work} for speed in values]
    return results


@pytest.mark.parametrize(("rows_per_s", "counted"), [(400, 100), (200, 50), (800, 100)])
def test_steps_count_only_as_far_as_they_were_trained_on(rows_per_s, counted):
    run = throughput(reports(100, rows_per_s), rows_per_env_step=4, warm_up_s=2, window_s=8)
    assert run["env_steps_per_s"] == counted
    assert (run["env_steps"], run["trained_rows"]) == (800, 8 * rows_per_s)


def test_the_warm_up_counts_from_the_first_update():
    assert throughput(reports(100, 400, first_update_s=10, seconds=20), 4, warm_up_s=2, window_s=8) is None
    assert throughput(reports(100, 400, first_update_s=10, seconds=21), 4, warm_up_s=2, window_s=8)["window_s"] == 8


def test_a_half_written_report_is_left_out(tmp_path):
    (tmp_path / "reports").write_text('{"updates": 1}\n{"upda')
    assert read_reports(tmp_path / "reports") == [{"updates": 1}]


def test_the_ratio_is_of_medians_and_to_the_fastest_peer(tmp_path):
    results = results_of("dqn", tmp_path, flowrl=[1999, 9000, 1], sb3=[1000, 1, 1001], sbx=[500], rllib=[5])
    assert "| `dqn` | 2,000 | SB3 1,000; SBX 500; RLlib 5.0 | 1.99" in tables.sections([results])["throughput"]
    assert results.verdict() == "missed"
    results.entries["flowrl"].runs[0]["env_steps_per_s"] = 2000
    assert results.verdict() == "met"


def test_a_peer_that_cannot_run_is_shown_with_its_reason(tmp_path):
    results = results_of("dqn", tmp_path, flowrl=[900], sb3=[100], sbx=[100], rllib="no a|b")
    sections = tables.sections([results])
    assert "RLlib could not run" in sections["throughput"]
    assert results.verdict() == "met, of the peers that ran"
    assert r"Could not run: no a\|b" in sections["runs"]
    assert results_of("apex", tmp_path, flowrl=[900]).verdict() == "not judged"


def test_a_start_up_past_the_cap_is_a_bound(tmp_path):
    results = results_of("start-up", tmp_path, flowrl=[6], sb3=[12, None, 9], sbx=[15], rllib=[None, 50, None])
    assert "| RLlib | over 60 s | over 60 s, 50.0 s, over 60 s | over 10.0" in tables.sections([results])["start-up"]
    assert (results.lead(), results.verdict()) == (2, "met")
    assert results_of("start-up", tmp_path, flowrl=[None], sb3=[12]).verdict() == "missed"


def test_the_fastest_probe_that_worked_gives_the_settings():
    a, b, c = candidates = [{"threads": count} for count in (1, 2, 4)]
    probes = [{"settings": a, "error": "no"}, {"settings": b, "env_steps_per_s": 7}]
    assert Entry().best(candidates) == a
    assert Entry(probes[:1]).best(candidates) == b
    assert Entry([*probes, {"settings": c, "env_steps_per_s": 9}]).best(candidates) == c


def test_only_the_marked_parts_of_a_page_are_rewritten():
    page = "Before\n<!-- runs -->\nold\n<!-- /runs -->\nAfter\n"
    new = tables.rewrite(page, {"runs": r"a\|b", "versions": "unmarked"})
    assert new == "Before\n<!-- runs -->\n\na\\|b\n\n<!-- /runs -->\nAfter\n"
    assert tables.rewrite(new, {"runs": r"a\|b"}) == new
    with pytest.raises(ValueError, match="has no <!-- /runs -->"):
        tables.rewrite("<!-- runs -->\nThe rest of the page", {"runs": "new"})
