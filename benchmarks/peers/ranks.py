"""Runs a torch peer's processes."""

import faulthandler
import os
import socket
import time

import torch._dynamo
import torch.distributed as dist
import torch.multiprocessing as mp

from benchmarks.support import common

_STUCK_SECONDS = 90  # then a process says where it is, and exits
kept = []  # what must outlive a rank's function, since its end could hold up the figure


def free_port():
    with socket.socket() as s:
        s.bind(("127.0.0.1", 0))
        return s.getsockname()[1]


def join_gloo(rank, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)


def in_step(step, data, seconds):
    """Batches per second of ranks that must all run the same number of them."""

    def rate(steps):
        start = time.perf_counter()
        for i in range(steps):
            step(*data[i % len(data)])
        agreed = torch.tensor(steps / (time.perf_counter() - start))
        dist.broadcast(agreed, 0)
        return float(agreed)

    rate(20)
    return rate(int(rate(20) * seconds) + 1)


def run(peer, process, count):
    """Report the sum of what process(rank, args, port) returns: batches per second."""
    args, port = common.parser().parse_args(), free_port()
    context = mp.get_context("fork")
    rates, done = context.SimpleQueue(), context.Barrier(count)

    def main(rank):
        faulthandler.dump_traceback_later(args.seconds + _STUCK_SECONDS, exit=True)
        rates.put(process(rank, args, port))
        done.wait()  # rank 0 has the store, which the others need until they have shut down

    # Forking saves each an import of torch. It is safe, since torch has started no thread yet.
    mp.start_processes(main, nprocs=count, start_method="fork")
    common.report(peer, args.workload, sum(rates.get() for _ in range(count)))
