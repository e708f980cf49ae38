"""Samples per second of Shoal and its peers: medians of interleaved rounds, and their ratios."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict

WORKLOADS = ("tiny", "dense", "sparse")


def peer(name):
    return [sys.executable, "-m", f"benchmarks.peers.{name}"]


def shoal(*script_flags):
    return [
        sys.executable,
        "-m",
        "shoal",
        "run",
        "--trainers=2",
        "benchmarks/job.py",
        *script_flags,
    ]


# name: (command, variables)
SYSTEMS = {
    "no communication": (peer("ceiling"), {}),
    "one torch process": (peer("torch_alone"), {}),
    "torch RPC": (peer("torch_rpc"), {}),
    "torch RPC, TCP": (peer("torch_rpc"), {"PEER_TCP": "1"}),
    "torch DDP": (peer("torch_ddp"), {}),
    "Shoal async": (shoal(), {}),
    "Shoal async, gRPC": (shoal(), {"SHOAL_TRANSPORT": "grpc"}),
    "Shoal sync": (shoal("--sync"), {}),
}
RATIOS = [
    ("Shoal async", "torch RPC"),
    ("Shoal async, gRPC", "torch RPC, TCP"),
    ("Shoal sync", "torch DDP"),
    ("Shoal async", "one torch process"),
    ("Shoal async", "no communication"),
]


def measure(system, workload, seconds):
    command, variables = SYSTEMS[system]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*command, workload, f"--seconds={seconds}"],
            env=os.environ
            | variables
            | {"OMP_NUM_THREADS": "1", "SHOAL_DIR": folder, "PYTHONPATH": "."},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(f"{system} failed on {workload}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])["samples_per_s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--system", action="append", choices=SYSTEMS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    workloads, systems = args.workload or WORKLOADS, args.system or SYSTEMS

    rates = defaultdict(list)
    for round_ in range(args.rounds):
        for workload in workloads:
            for system in systems:
                rates[system, workload].append(rate := measure(system, workload, args.seconds))
                print(f"round {round_ + 1}: {workload}, {system}: {rate:,}", file=sys.stderr)
    median = {key: statistics.median(values) for key, values in rates.items()}

    def row(name, cells):
        print(f"| {name:<40} | " + " | ".join(f"{cell:>9}" for cell in cells) + " |")

    row("Samples per second", workloads)
    row("---", ["---:"] * len(workloads))
    for system in systems:
        row(system, [f"{median[system, workload]:,.0f}" for workload in workloads])
    for ours, theirs in RATIOS:
        if ours in systems and theirs in systems:
            ratios = [median[ours, workload] / median[theirs, workload] for workload in workloads]
            row(f"{ours} / {theirs}", [f"{ratio:.2f}" for ratio in ratios])


if __name__ == "__main__":
    main()
