"""A shard's memory for each row of 16, and its memory and speed at `max_rows` as ids keep coming."""

import os
import statistics
import tempfile
import time

import psutil
import torch
from torch.utils.data import DataLoader

import shoal
from benchmarks.support.tables import print_table

NEW_IDS = 25_000  # in each step
_STEPS_MEASURED = 100
SMALL = {"dtype": torch.float16, "kind": shoal.optim.RowWiseAdagrad}


def train(millions, kind=torch.optim.Adagrad, **options):
    """The median bytes and seconds of the steps before each of these many million ids."""
    table, samples = shoal.Embedding(16, **options), []
    with tempfile.TemporaryDirectory() as folder:
        trainer = shoal.Trainer(table, kind(table.parameters()), dir=folder)
        for step in trainer.batches(
            DataLoader(range(millions[-1] * 10**6 // NEW_IDS), None), max_epochs=1
        ):
            if not samples:
                (shard,) = (p for p in psutil.Process().children() if "pserver" in p.cmdline())
            ids, start = torch.arange(NEW_IDS) + step * NEW_IDS, time.perf_counter()
            table(torch.cat([ids, ids[::2]])).sum().backward()
            trainer.step()
            samples.append((shard.memory_info().rss, time.perf_counter() - start))
    spans = (samples[: n * 10**6 // NEW_IDS][-_STEPS_MEASURED:] for n in millions)
    return [list(map(statistics.median, zip(*span, strict=True))) for span in spans]


def main():
    torch.set_num_threads(1)
    os.environ["SHOAL_CHECKPOINT_INTERVAL"] = "1e6"  # its buffers are no part of a row
    rows = []
    for name, options in {"float32, Adagrad": {}, "float16, RowWiseAdagrad": SMALL}.items():
        (early, _), (late, _) = train([5, 10], **options)
        rows.append([name, f"{(late - early) / 5e6:.1f}"])
    print_table(["From 5 to 10 million rows", "Bytes a row"], rows)
    del os.environ["SHOAL_CHECKPOINT_INTERVAL"]
    rows = []
    for name, options in {"alone": {}, "with min_count=2": {"min_count": 2}}.items():
        found = train([5, 50], max_rows=10**6, **SMALL, **options)
        rows.append([name, *(f"{size / 1e6:.0f} MB, {1000 * step:.1f} ms" for size, step in found)])
    print_table(["max_rows=1,000,000", "After 5 million ids", "After 50 million"], rows)


if __name__ == "__main__":
    main()
