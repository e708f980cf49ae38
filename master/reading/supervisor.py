"""One master's term in a job that only serves records, to MasterClients."""

import logging
import time
from collections.abc import Callable

from shoal.cluster.membership import Membership
from shoal.cluster.net.rpc import POLL_SECONDS
from shoal.cluster.view import STOPPED
from shoal.data.plan import Plan
from shoal.job.record import DeposedError, Record
from shoal.master.checkpoints.files import Checkpoints
from shoal.master.reading.queue import RecordQueue
from shoal.proto import job_pb2
from shoal.proto import master_pb2 as pb
from shoal.proto.job_pb2 import Job

log = logging.getLogger("shoal")

_SAVE_SECONDS = 1.0  # about what a master's death repeats


class Dealer:
    """Its progress is a checkpoint without parts, whose steps are records."""

    def __init__(
        self,
        membership: Membership,
        record: Record,
        checkpoints: Checkpoints,
        manifest: job_pb2.Manifest,
        ledger: job_pb2.Ledger,
    ) -> None:
        self._membership, self._record, self._checkpoints = membership, record, checkpoints
        self._manifest, self._plan = manifest, Plan(manifest.spec, manifest.plan)
        tasks = self._plan.tasks
        done = ledger.epoch * tasks + ledger.watermark
        self._queue = RecordQueue(manifest.spec.record_epochs * tasks, done)
        records = manifest.spec.record_epochs * self._plan.epoch_records
        self._report = job_pb2.Report(total_steps=records)
        self._closed = False

    def run(self, on_open: Callable[[], None]) -> None:
        """Return when the job has ended or this master resigns."""
        members, queue = self._membership, self._queue

        def ending() -> bool:
            return queue.finished or members.view.stop or members.leaving

        try:
            saved = self._save(state=Job.RUNNING, reason="")
            on_open()
            while not members.wait_for(ending, _SAVE_SECONDS):
                if not self._record.leading(members.view):
                    raise DeposedError
                if queue.watermark != saved:
                    saved = self._save()
                members.say_waiting()
            if queue.finished or members.view.stop:
                self._save(state=Job.FINISHED, reason="max_epochs" if queue.finished else STOPPED)
            else:
                self._save()
        finally:
            self._closed = True

    def take(self, request: pb.TakeRequest) -> pb.TakeReply:
        members, queue, client = self._membership, self._queue, request.client
        deadline = time.monotonic() + POLL_SECONDS
        with members.changed:
            queue.report(client, request.done if request.HasField("done") else None)
            members.changed.notify_all()
            while not self._closed and (left := deadline - time.monotonic()) > 0:
                live = members.view.members
                for gone in queue.keep_only(live):
                    log.warning("%s is gone; its task goes back to the queue", gone)
                if client in live:
                    if (task := queue.take(client)) is not None:
                        return pb.TakeReply(task=task)
                    # Waiting is for taking over from the dead, and one thread may drive them all.
                    places = {(live[c].host, live[c].pid) for c in (client, *queue.held)}
                    if queue.held and (request.hurried or len(places) == 1):
                        return pb.TakeReply(spent=True)
                members.changed.wait(left)
        return pb.TakeReply()

    def status(self) -> pb.StatusReply:
        ledger = self._ledger()
        return pb.StatusReply(epoch=ledger.epoch, step=ledger.steps, report=self._report)

    def _ledger(self) -> job_pb2.Ledger:
        plan = self._plan
        epoch, task = divmod(self._queue.watermark, plan.tasks)
        records = epoch * plan.epoch_records + task * plan.task_batches
        return job_pb2.Ledger(epoch=epoch, watermark=task, steps=records)

    def _save(self, **changes: object) -> int:
        """Return the watermark that has been saved, or a lower one."""
        watermark, ledger, checkpoints = self._queue.watermark, self._ledger(), self._checkpoints
        name = checkpoints.begin(self._record.job, ledger.steps)
        checkpoints.complete(name, self._manifest, ledger, [])
        self._record.write(**self._record.pointer(name, ledger, self._report), **changes)
        checkpoints.prune(name)
        return watermark
