"""How indexing and reading scale with bytes and with files, and their speed against pyarrow's scan.

Each figure comes from a process of its own that does what a master or a trainer does with the data.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from shoal.data.catalog import Catalog
from shoal.data.dataset import Dataset, describe
from shoal.data.formats.recordio import write_recordio
from shoal.data.formats.tfrecord import write_tfrecord
from shoal.data.index import index_files
from shoal.data.plan import Plan
from shoal.data.reader import Reader
from shoal.data.sizes import make_plan
from shoal.proto import job_pb2

FORMATS = ("txt", "txt.gz", "csv", "jsonl", "parquet", "tfrecord", "recordio")
BATCH, SMALL_FILE_ROWS = 1024, 100


def make_rows(count):
    """A row is about 340 bytes as text: 8 integers, 8 floats and 4 strings."""
    random = np.random.default_rng(0)
    columns = {f"i{n}": random.integers(0, 10**9, count) for n in range(8)}
    columns |= {f"x{n}": random.standard_normal(count).round(8) for n in range(8)}
    columns |= {f"s{n}": [random.bytes(20).hex() for _ in range(count)] for n in range(4)}
    return pa.table(columns)


def write(path, kind, rows, size):
    """The rows, again and again until there are about `size` bytes of them. Parquet gets one row group."""
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    pyarrow.csv.write_csv(rows, text := pa.BufferOutputStream(), options)
    text = text.getvalue().to_pybytes()
    times = max(1, round(size / len(text)))
    if kind == "parquet":
        table = pa.concat_tables([rows] * times)
        return pq.write_table(table, path, row_group_size=len(table), use_dictionary=False)
    with tempfile.TemporaryFile() as block:
        if kind in ("tfrecord", "recordio"):
            (write_tfrecord if kind == "tfrecord" else write_recordio)(block, text.splitlines())
        elif kind == "jsonl":
            block.writelines(json.dumps(row).encode() + b"\n" for row in rows.to_pylist())
            times = max(1, round(size / block.tell()))
        else:
            block.write(gzip.compress(text, 1) if kind == "txt.gz" else text)
        block.seek(0)
        with path.open("wb") as file:
            file.write((",".join(rows.column_names) + "\n").encode() * (kind == "csv"))
            file.writelines([block.read()] * times)
    return None


def work(what, folder):
    """Print the seconds that it took, and this process's peak memory."""
    data = describe(Dataset(folder / "data", batch_size=BATCH, shuffle=what == "shuffled"))
    if data.format == "parquet":  # benchmarks.parquet measures the other way
        data.format_options["in_place"] = "false"
    start = time.perf_counter()
    if what == "pyarrow":
        pa.set_cpu_count(1)
        (path,) = data.files
        if data.format == "csv":
            batches = pyarrow.csv.open_csv(path, pyarrow.csv.ReadOptions(use_threads=False))
        else:
            batches = pq.ParquetFile(path).iter_batches(use_threads=False)
        assert sum(map(len, batches))
    else:
        files = index_files(spec := job_pb2.Spec(data=data), folder)
        start = start if what == "index" else time.perf_counter()
        reader = Reader(data, Catalog(files), folder)
        plan = Plan(spec, make_plan(spec, files, reader.groups))
        for task in range(plan.tasks) if what != "index" else ():
            records = reader.read(numbers := plan.task_records(0, task))
            for at in range(0, len(numbers), BATCH):
                records.pick(range(at, min(len(numbers), at + BATCH)))
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000
    print(json.dumps([time.perf_counter() - start, peak]))


def measure(kind, rows, size, files, steps):
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "data")).mkdir()
        write(first := data / f"00000.{kind}", kind, rows, size)
        for number in range(1, files):
            os.link(first, data / f"{number:05}.{kind}")
        found = {}
        for what in steps:
            os.sync()
            command = [sys.executable, "-m", "benchmarks.data", "--work", what, folder]
            found[what] = json.loads(
                subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
            )
        return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="append", choices=FORMATS)
    parser.add_argument("--megabytes", type=int, default=2000, help="of the larger dataset")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        return work(args.work[0], Path(args.work[1]))
    rows, size = make_rows(30_000), args.megabytes * 10**6
    for kind in args.format or FORMATS:
        steps = ["index", "shuffled"]
        versus = ["in order", "pyarrow"] * (kind in ("csv", "parquet"))
        small, large = (
            measure(kind, rows, size // 10, 1, steps),
            measure(kind, rows, size, 1, steps + versus),
        )
        few, many = (
            measure(kind, rows[:SMALL_FILE_ROWS], 0, count, steps) for count in (1000, 10_000)
        )
        for name, before, after in (("bytes", small, large), ("files", few, many)):
            cells = (
                f"{what} {before[what][0]:.2f} s to {after[what][0]:.2f} s "
                f"({after[what][0] / before[what][0]:.1f} times, {after[what][1] - before[what][1]:+.0f} MB)"
                for what in steps
            )
            print(f"{kind}, ten times the {name}: {', '.join(cells)}", flush=True)
        if versus:
            ours, theirs = (large[what][0] for what in versus)
            print(
                f"{kind} in order: {ours:.2f} s, {theirs / ours:.2f} times pyarrow's speed",
                flush=True,
            )
    return None


if __name__ == "__main__":
    main()
