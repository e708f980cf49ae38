"""How much later a plain script takes its first step with Shoal, and how much memory a shard needs."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from benchmarks import workloads as w
from benchmarks.support.usage import peak_bytes
from tests.support.job import Job
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

SET_UP = """
import time, torch
model = torch.nn.Linear(13, 1)
optimizer = torch.optim.Adam(model.parameters())
data = torch.utils.data.DataLoader(torch.ones(32, 13), 32)
"""
PLAIN = """
for batch in data:
    model(batch).sum().backward()
    optimizer.step()
    print(time.monotonic())
"""
WITH_SHOAL = """
import shoal
trainer = shoal.Trainer(model, optimizer)
for batch in trainer.batches(data, max_epochs=1):
    model(batch).sum().backward()
    trainer.step()
    print(time.monotonic())
"""


def seconds_to_first_step(loop):
    with tempfile.TemporaryDirectory() as folder:
        start, command = time.monotonic(), [sys.executable, "-c", SET_UP + loop]
        return (
            float(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)
            - start
        )


@contextmanager
def running(workload, transport):
    with tempfile.TemporaryDirectory() as folder, closing(Job(folder)) as job:
        script = [Path(__file__).with_name("traced_job.py"), workload, "async", "/dev/null"]
        job.environment["PYTHONPATH"] = ROOT
        job.run(
            "--trainers=2", f"--transport={transport}", "--checkpoint-interval=3", script=script
        )
        job.wait_status("the first step", lambda status: status["step"])
        yield job


def megabytes_at(job, step):
    """The shard's resident memory, now and at its peak."""
    wait_until(lambda: time.sleep(0.2) or job.status()["step"] >= step, f"step {step}", timeout=600)
    (pid,) = job.pids("pserver")
    return psutil.Process(pid).memory_info().rss / 1e6, peak_bytes(pid) / 1e6


def main():
    seconds_to_first_step(WITH_SHOAL)  # caches the kernels
    pairs = [(seconds_to_first_step(PLAIN), seconds_to_first_step(WITH_SHOAL)) for _ in range(5)]
    plain, ours = (statistics.median(column) for column in zip(*pairs, strict=True))
    print(f"first step: {plain:.2f} s in plain PyTorch, {ours:.2f} s with Shoal")

    size = sum(p.nbytes for p in w.dense_part("dense").parameters()) / 1e6
    for transport in ("auto", "grpc"):
        with running("dense", transport) as job:
            peak = megabytes_at(job, 200)[1]
        print(
            f"dense, {transport}: the shard peaks at {peak:.0f} MB, of which tensors are {7 * size:.0f}"
        )
    with running("tiny", "auto") as job:
        early, late = (megabytes_at(job, step)[0] for step in (10_000, 100_000))
    print(f"tiny: the shard has {early:.1f} MB at step 10,000 and {late:.1f} MB at step 100,000")


if __name__ == "__main__":
    main()
