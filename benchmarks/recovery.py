"""What a kill and a checkpoint cost `dense`, on 2 trainers, 1 shard and etcd, with a 2 s lease."""

import argparse
import re
import statistics
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from benchmarks.support.cluster import job_on_etcd, read_trace
from tests.support.processes import SHOAL
from tests.support.waiting import wait_until

SCRIPT = Path(__file__).with_name("traced_job.py")
CHECKPOINT_INTERVAL = 10


class Cluster:
    """Started by hand, so that a death is found out only by its lease. One master stands by."""

    def __init__(self, job, mode):
        self.job, self._trace = job, job.folder / "trace"
        self._trace.touch()
        job.environment |= {"SHOAL_LEASE_TTL": 2, "SHOAL_CHECKPOINT_INTERVAL": CHECKPOINT_INTERVAL}
        job.script = lambda: [SCRIPT, "dense", mode, self._trace]
        for role in ("master", "master", "pserver", "trainer", "trainer"):
            self.start(role)
        self.settle()

    def start(self, role):
        getattr(self.job, role)(command=SHOAL)

    def steps(self):
        """(when, the job's step) for each step that a trainer saw applied."""
        return sorted(read_trace(self._trace))

    def settle(self):
        """Wait for two trainers to have imported torch and joined, and then for steady steps."""
        trainers = [p for p in self.job.processes if p.role == "trainer" and p.running]
        maps = [Path(f"/proc/{trainer.pid}/maps") for trainer in trainers]
        wait_until(lambda: all("shoal-lane" in m.read_text() for m in maps), "the trainers' lanes")
        time.sleep(2)

    def kill(self, role):
        """Kill the role's active process, start another at once, and return when that was."""
        active = {m["pid"] for m in self.job.status()["members"] if not m["standby"]}
        victim = next(p for p in self.job.processes if p.role == role and p.pid in active)
        when = time.monotonic()
        victim.kill()
        self.start(role)
        return when

    def rate(self, seconds, kills=()):
        """Steps a second that count: those that are replayed do not."""
        start, first = self.steps()[-1]
        for number, role in enumerate(kills):
            time.sleep(max(0, start + (number + 0.25) * seconds / len(kills) - time.monotonic()))
            self.kill(role)
        time.sleep(max(0, start + seconds - time.monotonic()))
        stop, last = self.steps()[-1]
        return (last - first) / (stop - start)


@contextmanager
def cluster(mode):
    with job_on_etcd() as job:
        yield Cluster(job, mode)


def pause_after_kill(running, role):
    """From the kill to the first step after the longest gap, since grants run on for a moment."""
    killed = running.kill(role)
    time.sleep(7)
    running.settle()
    times = [killed, *(when for when, _ in running.steps() if when > killed)]
    before, after = max(pairwise(times), key=lambda pair: pair[1] - pair[0])
    return after - killed if after - before > 1 else times[1] - killed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    for mode, roles in (("async", ("trainer", "master", "pserver")), ("sync", ("trainer",))):
        with cluster(mode) as running:
            for role in roles:
                pauses = [pause_after_kill(running, role) for _ in range(rounds)]
                median = statistics.median(pauses)
                print(
                    f"{mode}, {role} killed: next step after {median:.2f} s, at most {max(pauses):.2f}"
                )
    with cluster("async") as running:
        calm = running.rate(40)
        logs = "".join(process.output for process in running.job.processes)
        held = [float(seconds) for seconds in re.findall(r"held training for (\S+) s", logs)]
        print(f"a checkpoint holds training for {statistics.median(held):.3f} s")
        troubled = running.rate(180, kills=("trainer", "master", "pserver"))
        print(f"one kill a minute leaves {troubled / calm:.0%} of the calm throughput")


if __name__ == "__main__":
    main()
