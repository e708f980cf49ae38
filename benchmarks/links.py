"""`dense` between hosts: 4 trainers and the shards in network namespaces, the shards on slow links.

fill: how much of one shard's link is used. shards: 2 against 1. compression: each against none.
local: 2 sync trainers with local steps against without, where every link is slow.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.support.cluster import job_on_etcd, read_trace, wait_for
from benchmarks.support.common import BATCH, WIDTHS
from benchmarks.support.tables import print_table, verdict
from benchmarks.support.usage import Counters
from tests.chaos.hosts import HUB, isolated, make_hosts

SCRIPT = Path(__file__).with_name("traced_job.py")
TRAINERS, MOST_SHARDS, WARM_STEPS = 4, 2, 2
PARAMETERS = sum((inputs + 1) * outputs for inputs, outputs in pairwise(WIDTHS["dense"]))
MEASUREMENTS, COMPRESSIONS = ("fill", "shards", "compression", "local"), ("bf16", "fp16")
LEAST_FILL, LEAST_GAIN, LEAST_LOCAL_GAIN = 0.9, 1.7, 10
LEAST_SHRINKING = 1.95  # half the bytes, but for headers and the error of counting them


class Run(NamedTuple):
    """Each is a rate per second. Bytes are summed over the shards' links."""

    steps: float
    inward: float
    outward: float
    cpu: float

    @property
    def step_bytes(self):
        return (self.inward + self.outward) / self.steps


def shape(number, host, mbit):
    """A queue holds back only what leaves, so each end of the link needs one."""
    queue = f"root tbf rate {mbit}mbit burst 256kb latency 20ms".split()
    for inside, device in (([], f"host{number}"), (["nsenter", f"--net={host.namespace}"], "eth0")):
        subprocess.run([*inside, "tc", "qdisc", "replace", "dev", device, *queue], check=True)


def choose_congestion_control(host, name):
    route = f"ip route change {HUB.rpartition('.')[0]}.0/24 dev eth0 congctl {name}".split()
    subprocess.run(["nsenter", f"--net={host.namespace}", *route], check=True)


def read_counters(shards):
    """Of the bridge's end of each link. What a queue drops is not counted."""
    cards, times = psutil.net_io_counters(pernic=True), psutil.cpu_times()
    links = [cards[f"host{number}"] for number in range(shards)]
    return {
        "inward": sum(link.bytes_sent for link in links),
        "outward": sum(link.bytes_recv for link in links),
        "cpu": times.user + times.nice + times.system + times.irq + times.softirq,
    }


def start(job, hosts, shards, compression):
    """Returns the files in which the trainers note their steps."""
    job.master(shards, "--listen", HUB)
    for host in hosts[:shards]:
        job.pserver("--listen", host.address, network=host.namespace)
    traces = [job.folder / f"trace-{number}" for number in range(TRAINERS)]
    options = [f'compression="{compression}"'] if compression else []
    for host, trace in zip(hosts[MOST_SHARDS:], traces, strict=True):
        arguments = ["trainer", *job.where(), SCRIPT, "dense", "async", trace, *options]
        job.spawn("trainer", arguments, network=host.namespace)
    return traces


def whole_steps(job, traces, seconds):
    """For each trainer, the ends of its steps, from the last before the span to the first after."""

    def ends():
        return [[when for when, _ in read_trace(trace)] for trace in traces]

    wait_for(job, lambda: min(map(len, ends())) >= WARM_STEPS, "the warm-up's end")
    begin, generation = time.monotonic(), job.view().job.generation
    end = begin + seconds
    wait_for(job, lambda: all(own[-1] > end for own in ends()), "the last steps", seconds)
    assert job.view().job.generation == generation, f"a shard was lost:\n{job.logs()}"
    return [
        own[sum(when <= begin for when in own) - 1 : sum(when <= end for when in own) + 1]
        for own in ends()
    ]


def measure(hosts, seconds, mbit, shards, compression):
    for number in range(shards):
        shape(number, hosts[number], mbit)
    with job_on_etcd(HUB) as job, Counters(partial(read_counters, shards)) as counters:
        spans = whole_steps(job, start(job, hosts, shards, compression), seconds)

    # Trainers that move in step use a link in bursts, so only whole steps give a true mean.
    def rate(name):
        return statistics.mean(counters.growth(name, s[0], s[-1]) / (s[-1] - s[0]) for s in spans)

    steps = sum((len(span) - 1) / (span[-1] - span[0]) for span in spans)
    run = Run(steps, rate("inward"), rate("outward"), rate("cpu"))
    print(
        f"{mbit} Mbit/s, {shards} shard{'s' * (shards > 1)}, {compression or 'float32'}: "
        f"{run.steps:.2f} steps a second, over {[len(span) - 1 for span in spans]} whole steps",
        file=sys.stderr,
    )
    for carried in (run.inward, run.outward):
        assert 8 * carried < 1.02e6 * mbit * shards, "the link is faster than it was made"
        least = 0.8 * PARAMETERS * (2 if compression else 4)
        assert carried / run.steps > least, "the tensors did not all cross the shaped links"
    return run


def measure_sync(hosts, mbit, local_steps):
    """Samples a second, over two steps after the first."""
    for number in range(3):
        shape(number, hosts[number], mbit)
    with job_on_etcd(HUB) as job:
        job.master(1, "--listen", HUB)
        job.pserver("--listen", hosts[0].address, network=hosts[0].namespace)
        script = [SCRIPT, "dense", "sync", os.devnull, f"local_steps={local_steps or 'null'}"]
        for host in hosts[1:3]:
            job.spawn("trainer", ["trainer", *job.where(), *script], network=host.namespace)
        times = []
        for step in (1, 3):
            wait_for(job, lambda step=step: job.status()["step"] >= step, f"step {step}")
            times.append(time.monotonic())
    rate = 2 * 2 * (local_steps or 1) * BATCH["dense"] / (times[1] - times[0])
    print(f"{mbit} Mbit/s, local_steps={local_steps}: {rate:.1f} samples a second", file=sys.stderr)
    return rate


def compare(measure, hosts, args):
    """Rows of what is held against a target."""
    if "fill" in args.only:
        run = measure(args.fast, 1, None)
        for way, carried in (("to", run.inward), ("from", run.outward)):
            share = 8 * carried / (1e6 * args.fast)
            yield f"Link filled {way} the shard, {args.fast} Mbit/s", share, LEAST_FILL, ".1%"
    if "shards" in args.only:
        gain = measure(args.slow, 2, None).steps / measure(args.slow, 1, None).steps
        yield f"Throughput, 2 shards / 1, {args.slow} Mbit/s", gain, LEAST_GAIN
    for kind in args.compression if "compression" in args.only else ():
        ours, plain = measure(args.slow, 1, kind), measure(args.slow, 1, None)
        yield f"Throughput, {kind} / none, {args.slow} Mbit/s", ours.steps / plain.steps, LEAST_GAIN
        yield f"Bytes a step, none / {kind}", plain.step_bytes / ours.step_bytes, LEAST_SHRINKING
    if "local" in args.only:  # last, since it slows the trainers' links too
        local, plain = (
            measure_sync(hosts, args.slowest, steps) for steps in (args.local_steps, None)
        )
        name = f"Throughput, {args.local_steps} local steps / none, {args.slowest} Mbit/s"
        yield name, local / plain, LEAST_LOCAL_GAIN


def describe(run, mbit, shards, compression):
    both = run.inward, run.outward
    return [
        f"{mbit} Mbit/s, {shards} shard{'s' * (shards > 1)}, {compression or 'float32'}",
        f"{run.steps * BATCH['dense']:.1f}",
        ", ".join(f"{carried / run.steps / 1e6:.1f}" for carried in both),
        ", ".join(f"{8 * carried / (1e6 * mbit * shards):.0%}" for carried in both),
        f"{run.cpu:.2f} of {psutil.cpu_count()}",
    ]


def read_flags():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=MEASUREMENTS)
    parser.add_argument("--compression", action="append", choices=COMPRESSIONS)
    parser.add_argument("--seconds", type=float, default=40, help="the least that a job is timed")
    parser.add_argument("--fast", type=int, default=1000, help="Mbit/s, for fill")
    parser.add_argument("--slow", type=int, default=400, help="Mbit/s, for shards and compression")
    parser.add_argument("--slowest", type=int, default=100, help="Mbit/s, for local")
    parser.add_argument("--local-steps", type=int, default=64)
    parser.add_argument("--congestion", default="cubic", help="TCP's; cubic is Linux's default")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.seconds, args.fast, args.slow, args.slowest) <= 0:
        parser.error("--seconds and the links' speeds must be above 0")
    args.only, args.compression = args.only or MEASUREMENTS, args.compression or COMPRESSIONS
    return args


def main():
    args = read_flags()
    if not args.isolated:
        if missing := [t for t in ("unshare", "nsenter", "ip", "tc") if not shutil.which(t)]:
            sys.exit(
                f"This needs Linux with {', '.join(missing)}: install util-linux and iproute2."
            )
        command = isolated([sys.executable, "-m", "benchmarks.links", "--isolated", *sys.argv[1:]])
        os.execvpe(command[0], command, os.environ | {"OMP_NUM_THREADS": "1"})

    with ExitStack() as cleanup:
        hosts = [cleanup.enter_context(closing(h)) for h in make_hosts(MOST_SHARDS + TRAINERS)]
        described = []
        for host in hosts:
            choose_congestion_control(host, args.congestion)

        @cache
        def measure_once(*setting):
            run = measure(hosts, args.seconds, *setting)
            described.append(describe(run, *setting))
            return run

        targets = [[name, verdict(*held)] for name, *held in compare(measure_once, hosts, args)]
    head = ["Samples a second", "MB a step: in, out", "Links filled: in, out", "Cores busy"]
    print_table(["Shards' links", *head], described)
    print_table(["Between hosts", "Figure, and its target"], targets)


if __name__ == "__main__":
    main()
