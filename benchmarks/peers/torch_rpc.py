"""Peer: an asynchronous parameter server on torch.distributed.rpc. Needs torch alone.

TensorPipe carries tensors between processes of one host by its own same-host channels.
Set PEER_TCP=1 to force TCP, the like of Shoal's `--transport tcp`.
"""

import os

import torch
from torch.distributed import rpc

from benchmarks.peers import ranks, torch_server

server = None


def rows(ids):
    return torch.from_numpy(server.rows(ids))


def push(*gradients):
    return torch.from_numpy(server.push(*gradients))


def process(rank, args, port):
    global server
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    tcp = {"_transports": ["uv"], "_channels": ["basic"]} if os.environ.get("PEER_TCP") else {}
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://127.0.0.1:{port}", **tcp)
    if rank == 0:
        server = torch_server.Server(args.workload)
    rpc.init_rpc(f"p{rank}", rank=rank, world_size=3, rpc_backend_options=options)
    rate = 0.0
    if rank:
        rate = torch_server.train(
            args.workload,
            rank,
            args.seconds,
            lambda ids: rpc.rpc_sync("p0", rows, (ids,)),
            lambda *gradients: rpc.rpc_sync("p0", push, gradients),
        )
    # Shutting down would close rank 0's store, at times while another rank still reads it.
    ranks.kept.append(rpc.api._get_current_rpc_agent())
    rpc.shutdown()
    return rate


if __name__ == "__main__":
    ranks.run("torch-rpc", process, 3)
