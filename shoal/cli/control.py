"""The commands that ask something of a job."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from shoal.cluster.store.interface import StoreError
from shoal.cluster.store.messages import encode
from shoal.cluster.view import ENDS, JOB_KEY, MASTER_KEY, SCALE_KEY
from shoal.cluster.watcher import Watcher
from shoal.errors import ShoalError
from shoal.job.run import Run
from shoal.job.status import goes_on
from shoal.job.stopping import StopRequest
from shoal.job.stores import find_store
from shoal.process.exits import FAILED, FINISHED
from shoal.process.logs import log
from shoal.process.settings import Settings
from shoal.proto.job_pb2 import Job, Scale


def scale(settings: Settings) -> int:
    """Change a running job's number of shards. It goes on with the old ones until there are enough."""
    if (count := settings.pservers) is None:
        raise ShoalError("Say how many shards the job should have: --pservers N.")
    with watching(settings) as watcher:
        job = watcher.view.job
        if not (job.id and goes_on(watcher.view)):
            raise ShoalError("The job is not running. Start it with the --pservers that you want.")
        request = Scale(pservers=count, pservers_flag=job.pservers_flag)
        watcher.store.write(SCALE_KEY, encode(request))
    print(f"The job moves to {count} shard{'s' * (count > 1)} once that many run.")
    return FINISHED


def stop(settings: Settings) -> int:
    """Checkpoint a job and end it. The command that started it will go on from there."""
    with watching(settings) as watcher:
        if watcher.view.job.state not in ENDS and not watcher.view.members:
            raise ShoalError("None of the job's processes is running, so there is nothing to stop.")
        watcher.start()

        def ended() -> bool:
            watcher.say_waiting("the last checkpoint")
            if (view := watcher.view).between_fits:
                Run(watcher).end_script(view.job, stopped=True)
            return view.over

        StopRequest(watcher, settings.lease_ttl).keep_until(ended)
        job = watcher.view.job
    if job.state == Job.FAILED:
        log.error("the job failed: %s", job.reason)
        return FAILED
    print(f"The job has ended at step {job.step}.")
    return FINISHED


def clean(settings: Settings) -> int:
    """Remove the keys of a job that has no process left. Its folder stays."""
    with watching(settings) as watcher:
        view = watcher.view
        expect = {key: view.revision(key) for key in (JOB_KEY, MASTER_KEY)}
        # The job's record goes last: each removal holds only if no master has come meanwhile.
        keys = sorted(view.snapshot.entries, key=JOB_KEY.__eq__)
        if view.members or not all(watcher.store.write(key, None, expect=expect) for key in keys):
            raise ShoalError(
                "The job still has processes. End it with `shoal stop`, and let them exit."
            )
    print("The job's keys are removed." if keys else "The store has no keys of that job.")
    return FINISHED


@contextmanager
def watching(settings: Settings) -> Iterator[Watcher]:
    try:
        with closing(Watcher(find_store(settings))) as watcher:
            watcher.refresh()
            yield watcher
    except StoreError as error:
        raise ShoalError(f"{error}. Check --etcd or --dir.") from None
