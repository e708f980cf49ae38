"""`dense` on one GPU: Shoal's trainers, which share it, against a plain process."""

import argparse
import statistics
import sys

import torch

from benchmarks.support import systems as s
from benchmarks.support.tables import print_table

SYSTEMS = (s.ALONE, s.ASYNC, s.TCP, s.SYNC, s.LOCAL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cpu only tries the benchmark itself")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit("There is no GPU here, so nothing was measured.")
    rates = {name: [] for name in SYSTEMS}
    for name in SYSTEMS * args.rounds:
        rates[name].append(s.measure(name, "dense", args.seconds, args.device)["samples_per_s"])
    medians = {name: statistics.median(own) for name, own in rates.items()}
    rows = [
        [name, f"{rate:,.0f}", f"{rate / medians[s.ALONE]:.2f}"] for name, rate in medians.items()
    ]
    where = "the CPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    print_table([f"On {where}", "Samples per second", "Against one process"], rows)


if __name__ == "__main__":
    main()
