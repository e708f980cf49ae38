"""The limit: forward and backward alone in 2 processes, with no update and no communication."""

import torch

from benchmarks import workloads as w
from benchmarks.peers import ranks


def process(rank, args, port):
    torch.set_num_threads(1)
    model, loss = w.dense_part(args.workload), w.LOSS[args.workload]
    rows = torch.randn(w.BATCH["sparse"], w.FIELDS, w.DIM).mul_(0.01).requires_grad_()

    def step(inputs, targets):
        model.zero_grad()
        rows.grad = None
        loss(model(rows if args.workload in ("sparse", "tables") else inputs), targets).backward()

    return w.batches_per_second(step, w.batches(args.workload, rank), args.seconds)


if __name__ == "__main__":
    ranks.run("ceiling", process, 2)
