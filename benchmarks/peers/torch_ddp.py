"""Peer: DistributedDataParallel on gloo, 2 ranks, synchronous, no server. Needs torch alone."""

import torch

from benchmarks import workloads as w
from benchmarks.peers import ranks
from benchmarks.peers.torch_alone import build, make_step


def process(rank, args, port):
    ranks.join_gloo(rank, port)
    model, optimizers = build(args.workload)
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    step, data = make_step(args.workload, model, optimizers), w.batches(args.workload, rank)

    ranks.kept.append(model)  # so gloo is never shut down
    return ranks.in_step(step, data, args.seconds)


if __name__ == "__main__":
    ranks.run("torch-ddp", process, 2)
