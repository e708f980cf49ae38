"""How far one job can grow: a real master, shard and etcd under many light clients.

The job takes a checkpoint every --seconds. Rates come from the calm spans between those barriers.
"""

import argparse
import statistics
import sys
import time
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

import psutil

from benchmarks.support.cluster import job_on_etcd, read_trace, wait_for
from benchmarks.support.tables import print_table
from benchmarks.support.usage import Counters, cpu_seconds, peak_bytes
from shoal.checkpoint import folders
from shoal.checkpoint.manifest import read_manifest
from shoal.cluster.watcher import Watcher
from shoal.master.queues.base import pace
from tests.support.processes import SHOAL


class Batch(NamedTuple):
    client: float
    granted_at: float
    step: float


class Barrier(NamedTuple):
    """When grants reached the clients."""

    held: float  # the last before the checkpoint
    lifted: float  # the first after it
    over: float  # each client has had one after it


class Swarm:
    """The job's processes. The clients are ready, and wait for `join`."""

    def __init__(self, job, args, clients):
        self.job, self._clients = job, clients
        job.environment |= {"SHOAL_ETCD": job.etcd.url, "SHOAL_JOB": job.name}
        job.environment |= {"SHOAL_TRANSPORT": args.transport, "SHOAL_LOG_LEVEL": "warning"}
        job.environment["SHOAL_LEASE_TTL"] = args.lease_ttl
        job.master(1, f"--checkpoint-interval={args.seconds}", command=SHOAL)
        job.pserver(command=SHOAL)
        count = min(args.processes, clients)
        self._traces = [job.folder / f"trace-{number}" for number in range(count)]
        flags = [f"--records={args.records}", f"--batch-size={args.batch_size}"]
        flags += [f"--batch-seconds={args.batch_seconds}", f"--clients={clients}"]
        for first, trace in enumerate(self._traces):
            module = [sys.executable, "-m", "benchmarks.light_clients"]
            job.spawn("client", [trace, *range(first, clients, count), *flags], command=module)
        wait_for(job, lambda: all(trace.exists() for trace in self._traces), "the clients' start")
        wait_for(job, lambda: len(job.view().members) == 2, "the master's and shard's start")
        self.roles = {"etcd": [psutil.Process(job.etcd.processes[0].pid)]}
        for process in job.processes:
            self.roles.setdefault(process.role, []).append(psutil.Process(process.pid))

    def cpu(self):
        return {role: cpu_seconds(processes) for role, processes in self.roles.items()}

    def batches(self):
        return [Batch(*line) for trace in self._traces for line in read_trace(trace)]

    def join(self):
        """When the clients began, and when the last had its first grant."""
        start = time.monotonic()
        (self.job.folder / "go").touch()
        return start, self._all_granted_after(0)

    def barriers(self, count, interval):
        """Those of the next checkpoints."""
        with closing(Watcher(self.job.etcd.store(self.job.name))) as watcher:
            first, steps = watcher.refresh().job, set()
            watcher.on_view = lambda view: steps.add(view.job.step)
            watcher.start()
            wait_for(
                self.job,
                lambda: len(steps - {first.step}) >= count,
                "the checkpoints",
                count * interval,
            )
            assert watcher.view.job.generation == first.generation, "the shard was lost"
        return [self._barrier(step) for step in sorted(steps - {first.step})]

    def plan(self):
        return read_manifest(folders.folder(self.job.dir, self.job.view().job.checkpoint)).plan

    def warnings(self):
        return [line for process in self.job.processes for line in process.output.splitlines()]

    def _barrier(self, step):
        """The shard's step tells on which side of the checkpoint a batch fell."""
        over, batches = self._all_granted_after(step), self.batches()
        before = [batch for batch in batches if batch.step <= step]
        assert len({batch.step for batch in before}) == step, "the ledger differs from the pushes"
        held = max(batch.granted_at for batch in before)
        lifted = min(batch.granted_at for batch in batches if batch.step > step)
        assert held < lifted, "work was granted during the barrier"
        return Barrier(held, lifted, over)

    def _all_granted_after(self, step):
        def firsts():
            times = {b.client: b.granted_at for b in reversed(self.batches()) if b.step > step}
            return len(times) == self._clients and times

        return max(wait_for(self.job, firsts, "a grant for every client").values())


def measure(args, clients):
    """Figures by name."""
    with job_on_etcd() as job:
        swarm = Swarm(job, args, clients)
        (master,) = swarm.roles["master"]
        idle = master.memory_info().rss
        print(f"{clients} clients; the master's pid is {master.pid}", file=sys.stderr)
        with Counters(swarm.cpu) as counters:
            joining = swarm.join()
            barriers = swarm.barriers(args.rounds + 1, args.seconds)
        peak, batches, plan = peak_bytes(master.pid), swarm.batches(), swarm.plan()
        warnings = swarm.warnings()
    print(*warnings[:5], sep="\n", end="\n" * bool(warnings), file=sys.stderr)

    calm = [(one.over, other.held) for one, other in pairwise(barriers) if one.over < other.held]
    if not calm:
        sys.exit("The job was never calm between two barriers. Raise --seconds.")
    seconds = sum(stop - start for start, stop in calm)
    batches = [b for b in batches if any(start < b.granted_at <= stop for start, stop in calm)]
    grants = len({(batch.client, batch.granted_at) for batch in batches})
    cpu = {role: sum(counters.growth(role, *span) for span in calm) for role in swarm.roles}

    def spread(times):
        return f"{statistics.median(times):.2f}, {max(times):.2f}"

    wanted = "-"
    if args.batch_seconds:
        size = min(plan.task_batches, pace(1, args.batch_seconds))
        wanted = f"{clients / (size * args.batch_seconds):,.0f}"
    return {
        "Records in the plan": f"{plan.records:,}",
        "Batches in a task": plan.task_batches,
        "Seconds until all have joined and have work": f"{joining[1] - joining[0]:.1f}",
        "CPU seconds of that: master, etcd": ", ".join(
            f"{counters.growth(role, *joining):.1f}" for role in ("master", "etcd")
        ),
        "Tasks a second": f"{len(batches) / plan.task_batches / seconds:,.1f}",
        "Grants a second": f"{grants / seconds:,.0f}",
        "Grants a second if clients never waited": wanted,
        "The master's CPU for a grant, ms": f"{1000 * cpu['master'] / grants:.2f}",
        "The shard's CPU for a push, ms": f"{1000 * cpu['pserver'] / len(batches):.2f}",
        "Cores busy: master, shard, etcd, clients": ", ".join(
            f"{cpu[role] / seconds:.2f}" for role in ("master", "pserver", "etcd", "client")
        ),
        "A barrier's seconds with no grant: median, most": spread(
            [b.lifted - b.held for b in barriers]
        ),
        "The same until all have work again": spread([b.over - b.held for b in barriers]),
        "The master's MB: idle, at its peak": f"{idle / 1e6:.0f}, {peak / 1e6:.0f}",
        "Warnings, such as of a lost lease": len(warnings),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[200], help="a job for each")
    parser.add_argument("--processes", type=int, default=4, help="that the clients share")
    parser.add_argument("--records", type=int, default=10**9)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--batch-seconds", type=float, default=0.25, help="a client's sleep")
    # Shared memory leaves more of the cores to the master, whose work is the same with both.
    parser.add_argument("--transport", choices=("auto", "grpc"), default="auto")
    # Every change to the store has all clients read it, here on a few cores. That starves leases.
    parser.add_argument("--lease-ttl", type=float, default=60)
    parser.add_argument("--seconds", type=float, default=20, help="between barriers")
    parser.add_argument("--rounds", type=int, default=3, help="calm spans")
    args = parser.parse_args()
    if min(*args.clients, args.processes, args.rounds, args.records, args.batch_size) < 1:
        parser.error("counts must be at least 1")
    columns = [measure(args, clients) for clients in args.clients]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_table(["Clients", *args.clients], rows)


if __name__ == "__main__":
    main()
