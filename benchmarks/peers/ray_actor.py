"""Peer: an asynchronous parameter server as a Ray actor."""

import os
import warnings

from benchmarks.peers.loopback import confine
from benchmarks.support import common


def trainer(server, workload, seed, seconds):
    import ray
    import torch

    from benchmarks.peers import torch_server

    warnings.simplefilter("ignore")  # arrays from the object store are read-only, and only read

    def call(method, *tensors):
        return torch.from_numpy(ray.get(method.remote(*(t.numpy() for t in tensors))))

    return torch_server.train(
        workload,
        seed,
        seconds,
        lambda ids: call(server.rows, ids),
        lambda *gradients: call(server.push, *gradients),
    )


def main():
    args = common.parser().parse_args()
    confine()
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", OMP_NUM_THREADS="1")
    import ray  # only now: it reads the variables

    from benchmarks.peers.torch_server import Server

    ray.init(include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    server = ray.remote(num_cpus=0)(Server).remote(args.workload)
    train = ray.remote(num_cpus=0)(trainer)
    rates = ray.get([train.remote(server, args.workload, seed, args.seconds) for seed in (1, 2)])
    common.report("ray", args.workload, sum(rates))
    ray.shutdown()


if __name__ == "__main__":
    main()
