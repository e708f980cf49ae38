"""Runs seeds of the simulation. `--seed N` replays one, and prints what happens in it."""

import argparse
import gc
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial

from tests.simulation.sabotage import SABOTAGE
from tests.simulation.world import simulate


def check(without, seed):
    with SABOTAGE[without]() if without else nullcontext():
        try:
            return simulate(seed).fired, None
        except Exception as error:
            return Counter(), f"seed {seed}: {type(error).__name__}: {error}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--jobs", type=int, help="processes to use; all cores by default")
    parser.add_argument("--without", choices=SABOTAGE, help="take one of the protocol's rules out")
    args = parser.parse_args()
    if args.seed is not None:
        with SABOTAGE[args.without]() if args.without else nullcontext():
            simulate(args.seed, trace=True)
        return 0
    gc.freeze()  # or each collection walks all of numba
    gc.set_threshold(50_000)
    fired, failures = Counter(), 0
    with ProcessPoolExecutor(args.jobs) as pool:
        seeds = range(args.first, args.first + args.seeds)
        for faults, failure in pool.map(partial(check, args.without), seeds, chunksize=10):
            fired += faults
            if failure:
                failures += 1
                print(failure, flush=True)
    print("faults:", ", ".join(f"{count} {name}" for name, count in sorted(fired.items())))
    print(f"{args.seeds - failures} passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
