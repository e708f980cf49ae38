"""Memory and time with a large table: it is filled on 2 shards, and resumed on 3.

After the filling, ids are drawn evenly from all rows, which caches like least. After a resume they
are drawn from one row in a hundred, first with no checkpoints and then with one every 10 s.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from benchmarks import table_job
from benchmarks import workloads as w
from benchmarks.support.tables import print_table
from benchmarks.support.usage import peak_bytes
from tests.support.job import Job
from tests.support.processes import ROOT

ROW_BYTES = 8 + 2 * 4 * w.DIM  # the id, the weights and Adagrad's sum
NEVER = 1e6


def run_job(job, rows, pservers, every, seconds, interval):
    report, start, peaks, written = job.folder / "report.json", time.time(), {}, {}
    old = {path.stat().st_ino for path in job.dir.glob("checkpoints/*/*")}
    flags = f"--pservers={pservers}", f"--checkpoint-interval={interval}", "--keep-checkpoints=1"
    process = job.run(*flags, script=[table_job.__file__, rows, every, seconds, report])
    while process.running:
        for child in job.descendants():
            with suppress(IndexError, OSError, psutil.Error):  # it has just ended
                peaks[child.cmdline()[-1], child.pid] = peak_bytes(child.pid)
        with suppress(OSError):  # it has just been pruned
            for folder in (path.parent for path in job.dir.glob("checkpoints/*/manifest.json")):
                sizes = {(stat := path.stat()).st_ino: stat.st_size for path in folder.iterdir()}
                written.setdefault(folder.name, sum(sizes[file] for file in sizes.keys() - old))
                old = set(sizes)
        time.sleep(0.5)
    if process.wait():
        sys.exit(process.output)
    found, size = json.loads(report.read_text()), rows * ROW_BYTES
    shards, master = (
        [n for (r, _), n in peaks.items() if r == role] for role in ("pserver", "master")
    )
    return found | {
        "figures": {
            "Seconds until the table is full": f"{found['first'] - start:.1f}",
            "Seconds from the last step to the exit": f"{time.time() - found['last']:.1f}",
            "The median step, ms": f"{1000 * found['step']:.1f}",
            "Steps a second": f"{found['rate']:.1f}",
            "The longest gap between steps, s": f"{found['gap']:.2f}",
            "The most that a checkpoint writes, of the rows": f"{max(written.values()) / size:.1%}",
            "The shards' peak, times their rows": f"{sum(shards) / size:.2f}",
            "Peak MB: trainer, master": f"{found['trainer'] / 1e6:,.0f}, {max(master) / 1e6:,.0f}",
        }
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50, help="millions; each needs 400 MB of disk")
    parser.add_argument("--seconds", type=int, default=35, help="of each run after a resume")
    parser.add_argument("--tree", type=Path, default=ROOT, help="the checkout of Shoal to measure")
    args = parser.parse_args()
    runs = {
        "Filled": (2, 1, 5, NEVER),
        "Resumed": (3, 100, args.seconds, NEVER),
        "With checkpoints": (3, 100, args.seconds, 10),
    }
    found = []
    with tempfile.TemporaryDirectory() as folder, closing(Job(folder)) as job:
        Path(folder, "shoal").symlink_to(args.tree.resolve() / "shoal")
        job.environment |= {"PYTHONPATH": f"{folder}:{ROOT}", "OMP_NUM_THREADS": 1}
        for run in runs.values():
            found.append(run_job(job, args.rows * 10**6, *run))
            assert len(found) == 1 or found[-1]["before"] == found[-2]["after"]
    columns = [each["figures"] for each in found]
    print_table(["", *runs], [[name, *(column[name] for column in columns)] for name in columns[0]])


if __name__ == "__main__":
    main()
