"""Samples per second of Shoal and its peers: medians of interleaved rounds, and their ratios."""

import argparse
import itertools
import sys
import time

from benchmarks.support.common import BATCH
from benchmarks.support.results import Results
from benchmarks.support.systems import SYSTEMS, measure

_MOST_OWN_SHARE = 0.75  # of the batches; two trainers that both run throughout have half each


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=BATCH)
    parser.add_argument("--system", action="append", choices=SYSTEMS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--json", metavar="FILE", help="save the figures after each round")
    args = parser.parse_args()
    if args.rounds < 1 or args.seconds <= 0:
        parser.error("--rounds and --seconds must be above 0")
    workloads, wanted = args.workload or BATCH, args.system or SYSTEMS
    systems = [name for name in wanted if SYSTEMS[name].installed]
    absent = "; ".join(name for name in wanted if name not in systems)
    advice = f"Not installed: {absent}. Run `make peers` to include them."
    if absent and args.system:
        sys.exit(advice)
    if absent:
        print(advice, file=sys.stderr)

    reports = {name: {w: [] for w in workloads if w in SYSTEMS[name].workloads} for name in systems}
    results = Results(args.seconds, {name: own for name, own in reports.items() if own})
    for round_ in range(1, args.rounds + 1):
        for workload, system in itertools.product(workloads, systems):
            if workload not in reports[system]:
                continue
            start, report = time.monotonic(), measure(system, workload, args.seconds)
            results.reports[system][workload].append(report)
            line = f"round {round_}: {workload}, {system}: {report['samples_per_s']:,}"
            if (share := report.get("own_share", 0)) > _MOST_OWN_SHARE:
                line += f", but ONE TRAINER RAN {share:.0%} of the batches"
            print(f"{line} ({time.monotonic() - start:.0f} s)", file=sys.stderr)
        if args.json:
            results.save(args.json)
    results.show()
    if absent:
        print(advice)


if __name__ == "__main__":
    main()
