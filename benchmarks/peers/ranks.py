"""Runs a torch peer's processes."""

import faulthandler
import socket

import torch._dynamo  # noqa: F401  (every optimizer imports it, which takes seconds)
import torch.multiprocessing as mp

from benchmarks.support import common

_STUCK_SECONDS = 90  # then a process says where it is, and exits
kept = []  # what must outlive a rank's function, since its end could hold up the figure


def free_port():
    with socket.socket() as s:
        s.bind(("127.0.0.1", 0))
        return s.getsockname()[1]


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
