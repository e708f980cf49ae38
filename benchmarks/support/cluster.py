"""A job on a real etcd, whose roles a benchmark starts one by one."""

import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from shoal.process.settings import Settings
from tests.support.etcd import Etcd
from tests.support.job import Job
from tests.support.processes import ROOT

_PATIENCE_SECONDS = 300


@contextmanager
def job_on_etcd(host="127.0.0.1"):
    """Its roles get the default lease in place of the tests' short one."""
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Etcd(Path(folder, "etcd"), host=host)) as etcd,
        closing(Job(folder, etcd.start())) as job,
    ):
        job.environment |= {
            "OMP_NUM_THREADS": 1,
            "PYTHONPATH": ROOT,
            "SHOAL_LEASE_TTL": Settings().lease_ttl,
        }
        yield job


def wait_for(job, condition, what, expected_seconds=0):
    """Return the condition's first true value, or exit if a process does."""
    deadline = time.monotonic() + expected_seconds + _PATIENCE_SECONDS
    while not (value := condition()):
        for process in job.processes:
            if not process.running:
                sys.exit(f"A {process.role} exited before {what}:\n{process.output[-3000:]}")
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}.\n{job.logs()}")
        time.sleep(0.2)
    return value


def read_trace(path):
    """The numbers on each whole line of a file that is still being written."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [tuple(map(float, line.split())) for line in lines]
