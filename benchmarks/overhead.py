"""What flowrl's runner costs, and how its costs grow.

    python benchmarks/overhead.py [--only ppo stage ...] [--seconds 30] [--ray-shards 64]

Run it on an idle machine; it takes about five minutes. It adds its figures to results/overhead.json, prints them as
Markdown tables, and exits with 1 if a mark is missed.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import json
import multiprocessing
import pathlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

RESULTS = pathlib.Path(__file__).parent / "results" / "overhead.json"
SLICES_S = {"ppo": 0.05, "appo": 0.4, "dqn": 0.05, "ppo-jax": 0.05}
MEASURES = (*SLICES_S, "stage", "gather", "gather-ray", "priorities", "costs")

LEAST_SPEED = 0.95
MOST_STAGE_US = 3.0
MOST_GATHER_GROWTH = 1.5
MOST_PRIORITY_GROWTH = 3.0


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    import overhead_costs
    import overhead_growth
    import overhead_loops

    if name in SLICES_S:
        return overhead_loops.compare(name, options.seconds, SLICES_S[name])
    return {
        "stage": overhead_growth.stage,
        "gather": lambda: overhead_growth.gather("inline", 256, turns=41),
        "gather-ray": lambda: overhead_growth.gather("ray", options.ray_shards, options.turns),
        "priorities": overhead_growth.priorities,
        "costs": lambda: overhead_costs.costs(options.fan_in, options.turns),
    }[name]()


def mark(name: str, found: dict[str, Any]) -> tuple[str, str, str, bool]:
    """What was measured, its figure, its mark, and whether that holds."""
    if name in SLICES_S:
        figure = f"{found['ratio']:.1%}: {found['plan_ms']:.2f} against {found['loop_ms']:.2f} ms a result"
        title = f"Speed of the `{name}` plan against a plain loop"
        return title, figure, f"at least {LEAST_SPEED:.0%}", found["ratio"] >= LEAST_SPEED
    if name == "stage":
        took_us = found["stage_us"]
        return "An item through one stage", f"{took_us:.2f} µs", f"under {MOST_STAGE_US:g} µs", took_us < MOST_STAGE_US
    if name == "priorities":
        title = "Prioritized sample and update of 512 rows, capacity 1e7 against 1e5"
        large_us, small_us, most = found["large_us"], found["small_us"], MOST_PRIORITY_GROWTH
    else:
        where = "inline" if name == "gather" else "on Ray"
        title = f"Driver time per gathered item, {found['shards']} against 4 shards, {where}"
        large_us, small_us, most = found["many_us"], found["few_us"], MOST_GATHER_GROWTH
    figure = f"{found['ratio']:.2f}x: {large_us:.0f} against {small_us:.0f} µs"
    return title, figure, f"within {most:g}x", found["ratio"] <= most


def cost_tables(found: dict[str, Any]) -> Iterator[str]:
    columns = ("direct_us", "aggregated_us", "aggregator_us")
    sent = {"stored": "Stored to replay shards"}
    sent |= {size: f"Sent to the driver: {found[size]['bytes'] / 1e3:,.0f} KB" for size in ("cartpole", "atari")}
    yield table(
        ("CPU time for a fragment, µs", "Driver", f"Driver, {found['workers']} workers an aggregator", "Aggregator"),
        [(title, *(f"{found[key][column]:,.0f}" for column in columns)) for key, title in sent.items()],
    )
    yield table(
        ("New weights", "Driver's CPU time to pack them and send them once, µs"),
        [
            (f"{found[size]['weights_bytes'] / 1e3:,.0f} KB", f"{found[size]['new_weights_us']:,.0f}")
            for size in ("cartpole", "atari")
        ],
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=MEASURES)
    parser.add_argument("--seconds", type=float, default=30.0, help="for each plan and its loop")
    parser.add_argument("--ray-shards", type=int, default=64, help="each is a process of about 100 MB")
    parser.add_argument("--fan-in", type=int, default=16, help="the workers of one aggregator")
    parser.add_argument("--turns", type=int, default=9, help="for each side of a comparison on Ray")
    parser.add_argument("--out", type=pathlib.Path, default=RESULTS)
    options = parser.parse_args()
    results = {}
    for name in options.only:
        print(f"measuring {name}", file=sys.stderr, flush=True)
        # Each in a process of its own, so that none inherits another's threads or heap.
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measure, name, options).result()
        earlier = json.loads(options.out.read_text()) if options.out.exists() else {}
        options.out.write_text(json.dumps(earlier | results, indent=1) + "\n")
    marks = [mark(name, found) for name, found in results.items() if name != "costs"]
    rows = [(*texts, "yes" if holds else "**no**") for *texts, holds in marks]
    tables = [table(("Measure", "Result", "Mark", "Holds"), rows)] if rows else []
    print(*tables, *(cost_tables(results["costs"]) if "costs" in results else ()), sep="\n\n")
    return 0 if all(holds for *_, holds in marks) else 1


if __name__ == "__main__":
    sys.exit(main())
