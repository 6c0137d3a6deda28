"""Runs on three separate hosts, of which one with a learner is cut off."""

import contextlib
import json
import subprocess

import psutil
import pytest
from numpy.testing import assert_allclose

from tests.hosts import network
from tests.hosts.network import CLUSTER, HEAD, NAMES, OTHERS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

MIDWAY, MARK, MOST_ENV_STEPS = 100, 450, 1_000_000


@pytest.mark.parametrize("victim", [0, 1], ids=["the coordinator", "the other"])
def test_a_group_that_is_cut_in_two_during_an_update_is_replaced_with_its_optimizer(hosts_to_cut, victim):
    notes = hosts_to_cut.observe("cut_during_an_update", victim)
    print(
        f"noticed after {notes['noticed_s']:.0f} s, and training again after {notes['seconds']:.0f} s",
        *notes["warnings"],
        sep="\n",
    )
    assert sorted(notes["before"]) == OTHERS
    assert set(notes["after"]) == set(NAMES) - {notes["before"][victim]}
    assert notes["versions"] == [1, 2, 3, 4, 5]
    assert [notes["report"][key] for key in ("updates", "lost_updates", "restarts")] == [5, 1, 1]
    for array, expected in zip(*notes["states"], strict=True):
        assert_allclose(array, expected, atol=1e-5, rtol=1e-5)
    assert notes["seconds"] < 60


class Training:
    """`flowrl train` on the head."""

    def __init__(self, hosts, *flags):
        self._folder = hosts.driver_folder
        with (self._folder / "printed").open("a") as output:
            command = ["flowrl", "train", *flags, "--address", CLUSTER, "--run-dir", "run", "--resume"]
            self._process = hosts.start(HEAD, *command, output=output)

    def printed(self):
        return (self._folder / "printed").read_text()

    def reports(self):
        file = self._folder / "run" / "metrics.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def wait_for(self, condition):
        """The first report that meets the condition."""
        while not (met := [report for report in self.reports() if condition(report)]):
            assert self._process.poll() is None, self.printed()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.2)
        return met[0]

    def terminate(self):
        (driver,) = psutil.Process(self._process.pid).children()
        driver.terminate()
        return self._process.wait(120)


def score(report):
    """A plan that evaluates is judged by its greedy episodes."""
    return report.get("eval_return_mean", report["episode_return_mean"]) or 0


@pytest.mark.parametrize("plan", ["appo", "apex"])
def test_two_learners_reach_the_mark_though_a_host_is_cut_off_and_one_learner_resumes(hosts_to_cut, plan):
    hosts = hosts_to_cut
    flags = [plan, "--env", "tests.hosts.toys:cartpole", "--num-workers", "2", "--stop-env-steps", str(MOST_ENV_STEPS)]
    run = Training(hosts, *flags, "--num-learners", "2", "--resources-per-learner", "{learner: 1}")
    victim = hosts.observe("hosts_with_learners")[-1]
    run.wait_for(lambda report: score(report) >= MIDWAY)
    network.cut(victim, hosts.switch)
    before = run.reports()[-1]
    assert victim != HEAD
    assert score(before) < MARK
    recovered = run.wait_for(lambda report: report["restarts"] and report["updates"] > before["updates"])
    reached = run.wait_for(lambda report: report["updates"] > recovered["updates"] and score(report) >= MARK)
    assert "replacing all 2 learners" in run.printed()
    assert run.terminate() == 128 + 15, run.printed()

    saved = run.reports()[-1]
    resumed = Training(hosts, *flags, "--num-learners", "1")
    # The mean is over the last 100 episodes, which at first are those of the checkpoint.
    later = resumed.wait_for(lambda report: report["episodes"] >= saved["episodes"] + 100)
    assert resumed.terminate() == 128 + 15, resumed.printed()
    for report in (before, recovered, reached, saved, later):
        print(
            {key: report.get(key) for key in ("elapsed_s", "env_steps", "updates", "restarts", "lost_updates")},
            score(report),
        )
    for key in ("updates", "env_steps"):
        counts = [report[key] for report in resumed.reports()]
        assert counts == sorted(counts)
    assert later["updates"] > saved["updates"]
    assert later["episode_return_mean"] > MIDWAY
