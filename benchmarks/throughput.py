"""Runs flowrl and its peers in turn on equal work, and writes the results, the tables and a chart.

    python benchmarks/throughput.py                          # everything
    python benchmarks/throughput.py --only ppo dqn --contestants flowrl sbx --rounds 1
    python benchmarks/throughput.py --resume                 # goes on after an interruption
    python benchmarks/throughput.py --report-only

It needs Linux, the `bench` extra and an idle machine. Peers are installed on first use, in environments of their
own. Whoever is selected is measured afresh; the results of the others are kept, if they are from this machine.
"""

from __future__ import annotations

import argparse
import functools
import pathlib
import signal
import sys

from harness import chart, rounds, tables
from harness.environments import Environments, default_folder, machine
from harness.field import BENCHMARKS, CONTESTANTS, WORKLOADS, Settings, Workload
from harness.figures import Run
from harness.results import Results
from harness.trial import Timing, run_once

DOCS = BENCHMARKS.parent / "docs"
WARM_UP_S = 2.0
PROBE = Timing(warm_up_s=1.0, window_s=3.0, cap_s=0.0)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, path = parser.add_argument, pathlib.Path
    for flag, known in (("--only", WORKLOADS), ("--contestants", CONTESTANTS)):
        add(flag, nargs="+", choices=known, default=list(known), metavar="NAME", help=f"of {', '.join(known)}")
    add("--rounds", type=int, default=3, help="runs of each contestant (default: 3)")
    add("--seconds", type=float, default=8.0, help="the window that is measured; twice this on Pong (default: 8)")
    add("--seeds", type=int, default=5, help="runs of each contestant in start-up (default: 5)")
    add("--cap-seconds", type=float, default=60.0, help="when a start-up run is given up (default: 60)")
    add("--probes", choices=["missing", "skip", "again", "only"], default="missing", help="of peers' best settings")
    add("--resume", action="store_true", help="keep the saved runs, and make those that are missing or failed")
    add("--report-only", action="store_true", help="only write the tables and the chart, from the saved results")
    add("--envs", type=path, default=default_folder(), help="for the peers (default: FLOWRL_PEER_ENVS, or the cache)")
    add("--results", type=path, default=BENCHMARKS / "results" / "throughput", help="for the JSON and the tables")
    add("--page", type=path, default=DOCS / "performance.md", help="whose marked tables are rewritten")
    add("--chart", type=path, default=DOCS / "throughput.png")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.seconds, arguments.seeds, arguments.cap_seconds) <= 0:
        parser.error("--rounds, --seconds, --seeds and --cap-seconds must be above 0")
    if not any(name in WORKLOADS[workload].candidates for workload in arguments.only for name in arguments.contestants):
        parser.error("none of these contestants runs any of these workloads")
    if not arguments.page.is_file():
        parser.error(f"--page: {arguments.page} is not a file")
    if sys.platform != "linux" and not arguments.report_only:
        parser.error("measuring needs Linux")
    return arguments


def contest(workload: Workload, arguments: argparse.Namespace, environments: Environments) -> None:
    results = Results(workload, arguments.results)
    results.move_to(machine())
    names = [name for name in workload.candidates if name in arguments.contestants]

    def trial(timing: Timing, name: str, settings: Settings, seed: int) -> Run:
        run = run_once(workload, name, settings, seed, timing, environments)
        results.entries[name].versions = environments.versions(CONTESTANTS[name].environment)
        return run

    for name in names if arguments.probes == "again" else ():
        results.entries[name].probes = []
    if arguments.probes != "skip":
        rounds.probe(results, names, functools.partial(trial, PROBE))
    if arguments.probes == "only":
        return
    for entry in (results.entries[name] for name in names):
        entry.error, entry.runs = None, entry.runs if arguments.resume else []
    timing = Timing(WARM_UP_S, arguments.seconds, arguments.cap_seconds)
    count = arguments.seeds if workload.kind == "start-up" else arguments.rounds
    rounds.measure(results, names, count, functools.partial(trial, timing))


def report(arguments: argparse.Namespace) -> None:
    everything = [Results(workload, arguments.results) for workload in WORKLOADS.values()]
    if not (sections := tables.sections(everything)):
        sys.exit(f"{arguments.results} has no runs to report")
    text = "\n\n".join(f"## {name.capitalize()}\n\n{table}" for name, table in sections.items())
    (arguments.results / "tables.md").write_text(f"# Env steps a second, and start-up\n\n{text}\n", "utf-8")
    print(f"\n{text}\n")
    for results in everything:
        if results.tried and results.verdict():
            print(f"{results.workload.name}, {results.workload.target:g} times the fastest peer: {results.verdict()}")
    arguments.page.write_text(tables.rewrite(arguments.page.read_text("utf-8"), sections), "utf-8")
    chart.draw(everything, arguments.chart)
    print(f"Wrote {arguments.results}, {arguments.chart} and the marked tables of {arguments.page}")


def main() -> None:
    arguments = parse()
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the running contestant is ended too.
        signal.signal(number, signal.default_int_handler)
    environments = Environments(arguments.envs)
    try:
        for name in () if arguments.report_only else arguments.only:
            contest(WORKLOADS[name], arguments, environments)
    except KeyboardInterrupt:
        sys.exit("Interrupted. The finished runs are saved, and throughput.py --resume goes on from them.")
    if arguments.probes != "only":
        report(arguments)
    for name in () if arguments.report_only else arguments.only:
        ours, entry = next(iter(Results(WORKLOADS[name], arguments.results).entries.items()))
        if ours in arguments.contestants and entry.error:
            sys.exit(f"flowrl could not run {name}: {entry.error}")


if __name__ == "__main__":
    main()
