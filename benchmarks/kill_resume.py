"""Kills a training driver with SIGKILL at random moments, and checks that every resume goes on from where it was.

    python benchmarks/kill_resume.py [--kills 20] [-- FLAGS FOR FLOWRL TRAIN]

Every third kill is aimed into a save. It exits with 1 if a resume fails, takes any but the newest checkpoint,
or loses more than one checkpoint interval, the save that ends it included.
"""

from __future__ import annotations

import argparse
import itertools
import json
import pathlib
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

TIMEOUT_S = 180.0


def reports(run_dir: pathlib.Path) -> list[dict[str, Any]]:
    path = run_dir / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def checkpoints(run_dir: pathlib.Path) -> list[pathlib.Path]:
    return sorted(path for path in (run_dir / "checkpoints").glob("*") if path.name.isdecimal())


def saving(run_dir: pathlib.Path) -> bool:
    return any((run_dir / "checkpoints").glob(".draft-*"))


def wait_for(condition: Callable[[], bool], driver: subprocess.Popen[str]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        if driver.poll() is not None or time.monotonic() > deadline:
            driver.kill()
            raise SystemExit(f"the run did not go on:\n{driver.communicate()[0]}")
        time.sleep(0.002)


def kill_once(command: list[str], run_dir: pathlib.Path, delay_s: float, *, in_save: bool) -> tuple[float, bool]:
    """Resumes the run and kills it. Returns the seconds since its last checkpoint, and whether it was saving."""
    before = checkpoints(run_dir)[-1:]
    driver = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        wait_for(lambda: checkpoints(run_dir)[-1:] != before, driver)
        time.sleep(delay_s % 0.05 if in_save else delay_s)
        if in_save:
            wait_for(lambda: saving(run_dir), driver)
            time.sleep(delay_s % 0.05)
    finally:
        driver.kill()
    killed_at, output = time.time(), driver.communicate()[0]
    if "damaged" in output or (before and f"Resuming from {before[0]}" not in output):
        raise SystemExit(f"the run did not resume from {before}:\n{output}")
    return killed_at - (checkpoints(run_dir)[-1] / "manifest.json").stat().st_mtime, saving(run_dir)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--every-s", type=float, default=2.0, help="the checkpoint interval")
    parser.add_argument("--save-s", type=float, default=1.0, help="the time allowed for a save, on top of that")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("flags", nargs="*", default=["apex", "--checkpoint-replay"])
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        run_dir = pathlib.Path(folder)
        command = [sys.executable, "-m", "flowrl", "train", *arguments.flags, "--run-dir", folder, "--resume"]
        command += ["--checkpoint-every-s", str(arguments.every_s)]
        kills = [
            kill_once(command, run_dir, rng.uniform(0, 1.5 * arguments.every_s), in_save=number % 3 == 1)
            for number in range(arguments.kills)
        ]
        goal = max((report["env_steps"] for report in reports(run_dir)), default=0) + 10_000
        subprocess.run([*command, "--stop-env-steps", str(goal)], check=True, stdout=subprocess.DEVNULL)
        kept = reports(run_dir)
    in_order = all(
        a[key] <= b[key] for a, b in itertools.pairwise(kept) for key in ("env_steps", "updates", "elapsed_s")
    )
    lost_s = max(lost for lost, _ in kills)
    in_saves = sum(during for _, during in kills)
    print(f"{len(kills)} kills, {in_saves} of them during a save; every resume took the newest checkpoint")
    print(f"most time lost: {lost_s:.2f} s, with checkpoints every {arguments.every_s:g} s")
    print(f"{len(kept)} reports, {'in' if in_order else 'OUT OF'} order, up to {kept[-1]['env_steps']:,} env steps")
    return int(not in_order or lost_s > arguments.every_s + arguments.save_s)


if __name__ == "__main__":
    sys.exit(main())
