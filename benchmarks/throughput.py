"""Runs the `appo` workload and the bare loop in turn, and prints their env steps a second and the ratio.

    python benchmarks/throughput.py [--rounds 3]

flowrl's figure counts only steps that were trained on, from its first report after 5 s to its last.
"""

from __future__ import annotations

import argparse
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile

HERE = pathlib.Path(__file__).parent
WARM_UP_S = 5.0


def flowrl_speed(workload: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        config = HERE / "workloads" / f"{workload}.yaml"
        command = [sys.executable, "-m", "flowrl", "train", "--config", str(config), "--run-dir", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        reports = [json.loads(line) for line in pathlib.Path(folder, "metrics.jsonl").read_text().splitlines()]
    first, *_, last = (report for report in reports if report["elapsed_s"] >= WARM_UP_S)
    return float((last["trained_rows"] - first["trained_rows"]) / (last["elapsed_s"] - first["elapsed_s"]))


def bare_speed() -> float:
    return float(subprocess.check_output([sys.executable, str(HERE / "bare_appo.py")], text=True).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = [(flowrl_speed("appo"), bare_speed()) for _ in range(parser.parse_args().rounds)]
    ours, bare = zip(*rounds, strict=True)
    for name, speeds in (("flowrl", ours), ("bare loop", bare)):
        print(
            f"{name:10} median {statistics.median(speeds):8,.0f}  of {', '.join(f'{speed:,.0f}' for speed in speeds)}"
        )
    print(f"ratio      {statistics.median(ours) / statistics.median(bare):.2f}")


if __name__ == "__main__":
    main()
