"""What every measured script agrees on, whatever its framework: sizes, flags and the result's line."""

import argparse
import json

ROWS, DIM, FIELDS = 2_000_000, 16, 26
BATCH = {"tiny": 32, "dense": 64, "sparse": 1024, "tables": 1024}
WIDTHS = {
    "tiny": [13, 1],
    "dense": [1024, 2048, 2048, 1024, 10],
    "sparse": [FIELDS * DIM, 256, 128, 1],
}
# `tables` has the network of `sparse`, and a table for each field. These are the ids in its bags.
BAGS = {f"field{n}": 10 if n >= FIELDS - 2 else 1 for n in range(FIELDS)}
TABLE_ROWS, TABLE_RATE = 100_000, 0.01
BATCHES = 64  # ready-made, and used round and round
WARMUP_S = 2.0


def parser():
    flags = argparse.ArgumentParser()
    flags.add_argument("workload", choices=BATCH)
    flags.add_argument("--seconds", type=float, default=10)
    flags.add_argument("--device", default="cpu", help="only Shoal and one torch process heed it")
    return flags


def report(peer, workload, batches_per_second, **notes):
    samples = round(batches_per_second * BATCH[workload])
    result = {"peer": peer, "workload": workload, "samples_per_s": samples}
    print(json.dumps(result | notes), flush=True)
