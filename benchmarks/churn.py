"""How fast the demo trains under `shoal run` with default settings, if its shard keeps being killed."""

import argparse
import sys
import tempfile
import time
from contextlib import closing

import psutil

from tests.support.job import Job
from tests.support.processes import ROOT


def seconds_to_finish(epochs, kill_every):
    with tempfile.TemporaryDirectory() as folder, closing(Job(folder)) as job:
        run = job.run("--trainers=2", script=[ROOT / "examples/digits.py", f"--epochs={epochs}"])
        job.wait_status("the first step", lambda status: status["step"])
        start, kills = time.monotonic(), 0
        while run.running:
            if time.monotonic() > start + (kills + 1) * kill_every and job.pids("pserver"):
                psutil.Process(job.pids("pserver")[0]).kill()
                kills += 1
            time.sleep(0.1)
        if run.wait():
            sys.exit(run.output)
        seconds, interval = time.monotonic() - start, job.status()["checkpoint_interval"]
    print(f"{kills} kills: {seconds:.0f} s, with a checkpoint every {interval:g} s at the end")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=500)
    parser.add_argument("--kill-every", type=float, default=15, help="seconds")
    args = parser.parse_args()
    calm, troubled = (seconds_to_finish(args.epochs, gap) for gap in (1e9, args.kill_every))
    print(f"It has {calm / troubled:.0%} of its calm speed.")


if __name__ == "__main__":
    main()
