"""Sends SIGTERM to a training job's whole process group at random moments, and checks that nothing is lost.

    python benchmarks/signal_resume.py [--runs 20] [-- FLAGS FOR FLOWRL TRAIN]

Each run resumes the one before it, and is signalled after its first report. It exits with 1 unless every run exits
with 143 in time, leaves no process, saves everything, and is resumed from its last report or later.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import pathlib
import random
import signal
import subprocess
import sys
import tempfile
import time

import psutil
from kill_resume import checkpoints, reports, wait_for

COUNTS = ("env_steps", "updates")
LOSSES = ("warms up again", "starts fresh", "left out", "damaged", "Traceback")


def alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def signal_once(command: list[str], run_dir: pathlib.Path, delay_s: float, limit_s: float) -> tuple[float, list[str]]:
    """Resumes the run and signals it. Returns the seconds that it took to exit, and what went wrong."""
    before, earlier = checkpoints(run_dir)[-1:], reports(run_dir)
    driver = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )
    try:
        wait_for(lambda: len(reports(run_dir)) > len(earlier), driver)
        time.sleep(delay_s)
        started = psutil.Process(driver.pid).children(recursive=True)
        signalled_at = time.monotonic()
        os.killpg(driver.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            driver.wait(limit_s)
        took_s, status = time.monotonic() - signalled_at, driver.returncode
        left = [process for process in started if alive(process)]
    finally:
        driver.kill()
    for process in left:
        with contextlib.suppress(psutil.Error):
            process.kill()
    output, kept = driver.communicate()[0], reports(run_dir)
    newest = checkpoints(run_dir)[-1:]
    saved = json.loads((newest[0] / "manifest.json").read_text())["summary"] if newest else dict.fromkeys(COUNTS, -1)
    checks = {
        f"its status was {status}": status == 128 + signal.SIGTERM,
        f"it left {len(left)} processes": not left,
        "its checkpoint is older than its last report": all(saved[name] >= kept[-1][name] for name in COUNTS),
        "it did not resume from the last report": resumed(output, before, earlier, kept),
        "it says that something was lost": not any(words in output for words in LOSSES),
    }
    problems = [problem for problem, passed in checks.items() if not passed]
    return took_s, [*problems, output] if problems else []


def resumed(output: str, before: list[pathlib.Path], earlier: list[dict], kept: list[dict]) -> bool:
    """Whether a run took the newest checkpoint, kept the earlier reports, and counted on from the last of them."""
    if not before:
        return True
    if f"Resuming from {before[0]}" not in output or kept[: len(earlier)] != earlier:
        return False
    return all(kept[len(earlier)][name] >= earlier[-1][name] for name in COUNTS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--within-s", type=float, default=10.0, help="the longest time from first report to signal")
    parser.add_argument("--limit-s", type=float, default=30.0, help="the time allowed from the signal to the exit")
    parser.add_argument("--every-s", type=float, default=4.0, help="the checkpoint interval; some signals hit a save")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("flags", nargs="*", default=["apex", "--checkpoint-replay"])
    arguments = parser.parse_args()
    rng, times, failed = random.Random(arguments.seed), [], 0
    with tempfile.TemporaryDirectory() as folder:
        run_dir = pathlib.Path(folder)
        command = [sys.executable, "-m", "flowrl", "train", *arguments.flags, "--run-dir", folder, "--resume"]
        command += ["--checkpoint-every-s", str(arguments.every_s)]
        for number in range(1, arguments.runs + 1):
            took_s, problems = signal_once(command, run_dir, rng.uniform(0, arguments.within_s), arguments.limit_s)
            print(f"run {number}: {took_s:.1f} s to exit", *problems, sep="\n  ", flush=True)
            times.append(took_s)
            failed += bool(problems)
        before, earlier = checkpoints(run_dir)[-1:], reports(run_dir)
        goal = ["--stop-env-steps", str(earlier[-1]["env_steps"] + 1000)]
        last = subprocess.run([*command, *goal], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        ended = last.returncode == 0 and resumed(last.stdout, before, earlier, reports(run_dir))
    print(f"{arguments.runs - failed} of {arguments.runs} runs passed; the slowest took {max(times):.1f} s to exit")
    if not ended:
        print(f"the last run could not be resumed:\n{last.stdout}")
    return int(bool(failed) or not ended)


if __name__ == "__main__":
    sys.exit(main())
