"""The one trainer of `large_table`. It uses only public names, so any release can run it."""

import json
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import shoal
from benchmarks import workloads as w
from benchmarks.support.usage import peak_bytes

FILL = 250_000  # rows in a step that fills
CHECKED = torch.arange(1000) * 997


def train(rows, every, seconds, report):
    """Once the table is full, it trains on one row in `every` for that long."""
    torch.manual_seed(0)
    table, head = shoal.Embedding(w.DIM), w.dense_part("sparse")
    optimizers = [torch.optim.Adagrad(table.parameters()), torch.optim.Adam(head.parameters())]
    trainer = shoal.Trainer(torch.nn.Sequential(table, head), optimizers)
    times, found = [], {}
    for _ in trainer.batches(DataLoader(range(10**6), None), max_steps=int(time.time())):
        if (step := trainer.global_step) < rows // FILL:
            table(torch.arange(FILL) + step * FILL).sum().backward()
        else:
            found.setdefault("before", None if times else table(CHECKED).sum().item())
            ids = torch.randint(rows // every, (w.BATCH["sparse"], w.FIELDS)) * every
            w.LOSS["sparse"](trainer.model(ids), (ids[:, 0] % 2).float()).backward()
            times.append(time.time())
            trainer.should_stop = times[-1] > times[0] + seconds
        trainer.step()
    gaps = [after - before for before, after in pairwise(times)]
    found["trainer"] = peak_bytes("self")  # before the table's files are paged in
    found |= {"first": times[0], "last": times[-1], "after": table(CHECKED).sum().item()}
    found |= {
        "step": statistics.median(gaps),
        "rate": 1 / statistics.mean(gaps),
        "gap": max(gaps[9:]),
    }
    Path(report).write_text(json.dumps(found))


if __name__ == "__main__":
    train(*map(int, sys.argv[1:4]), sys.argv[4])
