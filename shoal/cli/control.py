"""The commands that look at a job, or ask something of it."""

import json
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from shoal.cli.table_sizes import table_sizes
from shoal.cluster import job_dir
from shoal.cluster.exits import FAILED, FINISHED
from shoal.cluster.settings import Settings
from shoal.cluster.status import status as status_of
from shoal.cluster.store import StoreError
from shoal.cluster.stored import encode
from shoal.cluster.view import ENDS, SCALE_KEY, STOP_KEY
from shoal.cluster.watcher import Watcher
from shoal.errors import ShoalError
from shoal.proto.job_pb2 import Job, Scale


def status(settings: Settings) -> int:
    """Show a job's state, what it waits for, and its processes."""
    with _watching(settings) as watcher:
        report = status_of(watcher.view) | {"tables": table_sizes(watcher.view)}
    if settings.json:
        print(json.dumps(report, indent=2))
        return FINISHED
    members, tables = report.pop("members"), report.pop("tables")
    for name, value in report.items():
        if value is not None:
            print(f"{name.replace('_', ' '):<16} {value}")
    for member in members:
        standby = ", standing by" if member["standby"] else ""
        print(f"{member['id']:<16} pid {member['pid']} on {member['host']}{standby}")
    for row in tables:
        print(
            f"table {row['table']!r} on shard {row['shard']}: {row['rows']:,} rows, "
            f"{row['bytes']:,} bytes"
        )
    return FINISHED


def scale(settings: Settings) -> int:
    """Change a running job's number of shards. It goes on with the old ones until there are enough."""
    if settings.pservers is None:
        raise ShoalError("Say how many shards the job should have: --pservers N.")
    with _watching(settings) as watcher:
        job = watcher.view.job
        if job.state in ENDS or not job.id:
            raise ShoalError("The job is not running. Start it with the --pservers that you want.")
        request = Scale(pservers=settings.pservers, pservers_flag=job.pservers_flag)
        watcher.store.write(SCALE_KEY, encode(request))
    print(
        f"The job moves to {settings.pservers} shard{'s' * (settings.pservers > 1)} once that many run."
    )
    return FINISHED


def stop(settings: Settings) -> int:
    """Checkpoint a job and end it. The command that started it will go on from there."""
    with _watching(settings) as watcher:
        if watcher.view.job.state not in ENDS and not watcher.view.members:
            raise ShoalError("None of the job's processes is running, so there is nothing to stop.")
        watcher.start()
        # Under a lease, so that the request does not outlive this command and stop a later run.
        lease = 0
        try:
            while watcher.view.job.state not in ENDS:
                with suppress(StoreError):
                    if not (lease and watcher.store.renew(lease)):
                        lease = watcher.store.grant(settings.lease_ttl)
                    if not watcher.view.stop:
                        watcher.store.write(STOP_KEY, b"", lease=lease)
                watcher.say_waiting("the last checkpoint")
                watcher.pause(settings.lease_ttl / 4)
        finally:
            if lease:
                watcher.store.revoke(lease)
        job = watcher.view.job
    if job.state == Job.FAILED:
        logging.getLogger("shoal").error("the job failed: %s", job.reason)
        return FAILED
    print(f"The job has ended at step {job.step}.")
    return FINISHED


@contextmanager
def _watching(settings: Settings) -> Iterator[Watcher]:
    try:
        with closing(Watcher(job_dir.find_store(settings))) as watcher:
            watcher.refresh()
            yield watcher
    except StoreError as error:
        raise ShoalError(f"{error}. Check --etcd or --dir.") from None
