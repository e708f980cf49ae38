"""The limit: forward and backward alone in 2 processes, with no update and no communication."""

import torch
import torch.multiprocessing as mp

from benchmarks import workloads as w


def process(rank, args, rates):
    torch.set_num_threads(1)
    model, loss = w.dense_part(args.workload), w.LOSS[args.workload]
    rows = torch.randn(w.BATCH["sparse"], w.FIELDS, w.DIM).mul_(0.01).requires_grad_()

    def step(inputs, targets):
        model.zero_grad()
        rows.grad = None
        loss(model(rows if args.workload == "sparse" else inputs), targets).backward()

    rates.put(w.batches_per_second(step, w.batches(args.workload, rank), args.seconds))


if __name__ == "__main__":
    args, rates = w.arguments(), mp.get_context("spawn").SimpleQueue()
    mp.spawn(process, (args, rates), nprocs=2)
    w.report("ceiling", args.workload, rates.get() + rates.get())
