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
    """Change a running job's number of shards, or the trainers of each node of a `shoal run`."""
    shards, trainers = settings.pservers, settings.trainers
    if not (shards or trainers):
        raise ShoalError("Say what the job should have: --pservers N, --trainers N, or both.")
    with watching(settings) as watcher:
        while not _request_scale(watcher, shards, trainers):
            watcher.refresh()
    if shards:
        print(f"The job moves to {shards} shard{'s' * (shards > 1)} once that many run.")
    if trainers:
        print(f"Each `shoal run` of the job moves to {trainers} trainer{'s' * (trainers > 1)}.")
    return FINISHED


def _request_scale(watcher: Watcher, shards: int | None, trainers: int | None) -> bool:
    """False if another request has come in between."""
    view, request = watcher.view, Scale()
    if not (view.job.id and goes_on(view)):
        raise ShoalError("The job is not running. Start it with the numbers that you want.")
    request.CopyFrom(view.scale)
    if shards:
        request.pservers, request.pservers_flag = shards, view.job.pservers_flag
    if trainers:
        if not (flags := {node.trainers for node in view.nodes.values()} - {0}):
            raise ShoalError(
                "No `shoal run` starts this job's trainers. Start or end them yourself, with "
                "`shoal trainer` or whatever runs that."
            )
        request.trainers, request.trainers_flags[:] = trainers, sorted(flags)
    expect = {SCALE_KEY: view.revision(SCALE_KEY)}
    return bool(watcher.store.write(SCALE_KEY, encode(request), expect=expect))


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
        raise ShoalError(
            f"{error}. A job waits while its store is away. If this one's is not, check --etcd or --dir."
        ) from None
