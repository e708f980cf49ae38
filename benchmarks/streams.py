"""How soon a LiveModel shows a stream's new file, and what a stream costs after many segments."""

import argparse
import statistics
import threading
import time
from contextlib import suppress

import numpy as np
import psutil
import torch

import shoal
from benchmarks import stream_jobs
from benchmarks import workloads as w
from benchmarks.support.cluster import job_on_etcd, read_trace, wait_for
from benchmarks.support.tables import print_table
from tests.support.processes import SHOAL

ROWS, FILL, CHANGED = 5_000_000, 250_000, 25_000
FILES, RESTARTS = 20, 5
REQUEST_ROWS, REQUEST_GAP_SECONDS = 32, 0.002


def start(job, *arguments, flags=()):
    master, _ = job.master(1, *flags, command=SHOAL), job.pserver(command=SHOAL)
    job.spawn("trainer", ["trainer", *job.where(), stream_jobs.__file__, *arguments], command=SHOAL)
    return master


def freshness():
    torch.set_num_threads(1)
    with job_on_etcd() as job:
        (folder := job.folder / "arriving").mkdir()
        (folder / "0").write_text("".join(f"{n} {n + FILL}\n" for n in range(0, ROWS, FILL)))
        start(job, "follow", folder, flags=["--checkpoint-interval=2"])
        model = stream_jobs.build()
        live = shoal.LiveModel(model, job.dir, poll_interval=None)
        wait_for(job, lambda: live.refresh() and live.step == ROWS // FILL, "the table to be full")
        calls, refreshes, done = [], [], threading.Event()

        def ask():
            while not done.wait(REQUEST_GAP_SECONDS):
                ids = torch.randint(ROWS, (REQUEST_ROWS, w.FIELDS))
                began = time.perf_counter()
                live(ids)
                calls.append((began, time.perf_counter()))

        def refresh():  # as its own thread does by default, but this one notes when
            while not done.wait(1):
                began = time.perf_counter()
                if live.refresh():
                    refreshes.append((began, time.perf_counter()))

        for work in (ask, refresh):
            threading.Thread(target=work, daemon=True).start()
        delays = [deliver(job, live, folder / str(n), n * CHANGED) for n in range(1, FILES + 1)]
        done.set()
    began, ended = np.array(calls).T
    during = np.any([(began < stop) & (ended > start) for start, stop in refreshes], axis=0)
    took = 1000 * (ended - began)
    print(f"From a file's arrival to an answer that shows it, over {FILES} files:", end=" ")
    print(f"median {statistics.median(delays):.1f} s, longest {max(delays):.1f} s")
    print(f"A refresh takes {1000 * np.median(np.diff(refreshes)):.0f} ms")
    print_table(
        ["Calls", "Number", "Median, ms", "p99, ms"],
        [
            [name, f"{len(each):,}", *(f"{x:.2f}" for x in np.percentile(each, [50, 99]))]
            for name, each in (("At rest", took[~during]), ("In a refresh", took[during]))
        ],
    )


def deliver(job, live, path, first):
    """With no marker, so that it must stand still first. Return the seconds until it shows."""
    ids = torch.full((1, w.FIELDS), first)
    before = live(ids)
    time.sleep(np.random.default_rng(first).random())
    path.write_text(f"{first} {first + CHANGED}\n")
    arrived = time.monotonic()
    wait_for(job, lambda: not torch.equal(live(ids), before), "the new file's effect")
    return time.monotonic() - arrived


def growth(counts):
    with job_on_etcd() as job:
        (folder := job.folder / "arriving").mkdir()
        (folder / "0.txt").write_text("0 100\n")
        columns = [grow_to(job, folder, count) for count in counts]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_table(["", *(f"After {count:,} segments" for count in counts)], rows)


def grow_to(job, folder, count):
    times, restarts = job.folder / "times", []
    master, memory = psutil.Process(start(job, "run_through", folder, count).pid), 0
    with suppress(psutil.NoSuchProcess):
        while resident := master.memory_info().rss:
            memory = max(memory, resident)
            time.sleep(0.5)
    job.finish()
    view, gaps = job.view(), np.diff(read_trace(times)[-500:], axis=0)
    checkpoint = (job.dir / "checkpoints" / view.job.checkpoint).iterdir()
    size = sum(path.stat().st_size for path in checkpoint)
    for more in range(1, RESTARTS + 1):
        began = time.time()
        start(job, "run_through", folder, count + more)
        job.finish()
        restarts.append(read_trace(times)[-1][0] - began)
    return {
        "The master's peak memory, MB": f"{memory / 1e6:.1f}",
        "A checkpoint, kB": f"{size / 1e3:.1f}",
        "From a restart to its first step, s": f"{statistics.median(restarts):.2f}",
        "The job's values in etcd, bytes": sum(
            len(e.value) for e in view.snapshot.entries.values()
        ),
        "etcd's revisions so far": view.snapshot.revision,
        "A segment of one batch, ms": f"{1000 * np.median(gaps):.0f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["freshness", "growth"])
    parser.add_argument("--segments", type=int, nargs="+", default=[1000, 10_000])
    args = parser.parse_args()
    if args.only != "growth":
        freshness()
    if args.only != "freshness":
        growth(args.segments)


if __name__ == "__main__":
    main()
