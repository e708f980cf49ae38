"""Saves the progress of a job that only hands out records, as checkpoints without parts."""

from collections.abc import Callable

from shoal.checkpoint.folders import Name
from shoal.cluster.membership import Membership
from shoal.cluster.view import STOPPED
from shoal.job.record import JobRecord
from shoal.master.checkpoints.files import CheckpointFiles
from shoal.master.reading.state import Reading
from shoal.process.logs import log
from shoal.proto.job_pb2 import Job, Ledger

_SAVE_SECONDS = 1.0  # about what a master's death repeats


def supervise_reading(
    membership: Membership,
    record: JobRecord,
    files: CheckpointFiles,
    reading: Reading,
    begin: Callable[[], None],
    wait_out: Callable[[Callable[[], Name]], Name],
) -> None:
    """Call `begin` once clients may be served. Return when the job has ended or this master resigns."""

    def write(ledger: Ledger) -> Name:
        name = files.begin(record.job, ledger.steps)
        files.complete(name, reading.manifest, ledger)
        return name

    def save(**changes: object) -> None:
        with membership.changed:
            ledger, lost = reading.ledger(), reading.take_lost()
        for client in lost:
            log.warning("%s is gone; its task goes back to the queue", client)
        if changes or ledger.steps != record.job.step:
            name = wait_out(lambda: write(ledger))
            pointer = record.pointer(str(name), ledger, reading.report)
            record.write(**pointer | {"reason": ""} | changes)
            files.prune(name)

    def ending() -> bool:
        return reading.finished or membership.view.stop

    save(state=Job.RUNNING)
    begin()
    while not membership.wait_for(lambda: ending() or membership.leaving, _SAVE_SECONDS):
        record.check_leading()
        save()
        membership.say_waiting()
    if ending():
        save(state=Job.FINISHED, reason="max_epochs" if reading.finished else STOPPED)
    else:
        save()
