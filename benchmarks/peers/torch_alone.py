"""Baseline: one PyTorch process on one thread, with nothing to communicate. Needs torch alone."""

import torch

from benchmarks import workloads as w
from benchmarks.support import common


def build(workload, device="cpu"):
    model = w.dense_part(workload).to(device)
    optimizers = [torch.optim.Adam(model.parameters(), 1e-3, fused=True)]
    if workload == "sparse":
        table = w.table().to(device)
        optimizers.append(torch.optim.SparseAdam(table.parameters(), 1e-3))
        model = torch.nn.Sequential(table, model)
    return model, optimizers


def make_step(workload, model, optimizers):
    def step(inputs, targets):
        model.zero_grad()
        w.LOSS[workload](model(inputs), targets).backward()
        for optimizer in optimizers:
            optimizer.step()

    return step


if __name__ == "__main__":
    args = common.parser().parse_args()
    torch.set_num_threads(1)
    step = make_step(args.workload, *build(args.workload, args.device))
    data = [[tensor.to(args.device) for tensor in batch] for batch in w.batches(args.workload, 0)]
    rate = w.batches_per_second(step, data, args.seconds)
    common.report("torch-alone", args.workload, rate)
