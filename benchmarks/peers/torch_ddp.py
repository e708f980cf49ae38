"""Peer: DistributedDataParallel on gloo, 2 ranks, synchronous, no server. Needs torch alone."""

import os
import time

import torch
import torch.distributed as dist

from benchmarks import workloads as w
from benchmarks.peers import ranks
from benchmarks.peers.torch_alone import build, make_step


def process(rank, args, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    model, optimizers = build(args.workload)
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    step, data = make_step(args.workload, model, optimizers), w.batches(args.workload, rank)

    def rate(steps):
        start = time.perf_counter()
        for i in range(steps):
            step(*data[i % len(data)])
        agreed = torch.tensor(steps / (time.perf_counter() - start))
        dist.broadcast(agreed, 0)  # both ranks must run the same number of steps
        return float(agreed)

    rate(5)
    ranks.kept.append(model)  # so gloo is never shut down
    return rate(int(rate(20) * args.seconds) + 1)


if __name__ == "__main__":
    ranks.run("torch-ddp", process, 2)
