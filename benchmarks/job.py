"""A workload as a Shoal script. It prints the whole job's samples per second, as the peers do."""

import argparse
import time

import torch
from torch.utils.data import DataLoader

import shoal
from benchmarks import workloads as w


class Repeated:
    """The peers' ready-made batches, round and round."""

    def __init__(self, workload):
        self.batches = w.batches(workload, 0)

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        return self.batches[index % len(self.batches)]


def build(workload, sync=False):
    model = w.dense_part(workload)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    if workload == "sparse":
        model = torch.nn.Sequential(table := shoal.Embedding(w.DIM), model)
        optimizer = [optimizer, torch.optim.SparseAdam(table.parameters(), 1e-3)]
    mode = {"mode": "sync", "batches_per_step": 2} if sync else {}
    data = DataLoader(Repeated(workload), batch_size=None, collate_fn=lambda batch: batch)
    return shoal.Trainer(model, optimizer, loss=w.LOSS[workload], **mode), data


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=w.BATCH)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--sync", action="store_true")
    args = parser.parse_args()
    trainer, data = build(args.workload, args.sync)
    model, loss = trainer.model, w.LOSS[args.workload]

    # After the timed span each trainer goes on a little, so that the other never runs alone in its.
    spans, marks, due = [w.WARMUP_S, args.seconds, 1.5], [], 0.0
    for inputs, targets in trainer.batches(data, max_epochs=1000):
        loss(model(inputs), targets).backward()
        trainer.step()
        if (now := time.perf_counter()) >= due:
            marks.append((now, trainer.global_step))
            if len(marks) == 3 and trainer.is_global_zero:
                (start, first), (stop, last) = marks[1:]
                w.report("shoal", args.workload, (last - first) * (1 + args.sync) / (stop - start))
            if not spans:
                break
            due = now + spans.pop(0)


if __name__ == "__main__":
    main()
