"""The state of a job that only hands out records, in one master's term. Pure."""

from collections.abc import Callable

from shoal.data.plan import Plan
from shoal.master.reading.queue import RecordQueue
from shoal.master.roster import Members
from shoal.proto import master_pb2 as pb
from shoal.proto.job_pb2 import Ledger, Manifest, Report


class Reading:
    """Its progress is a ledger whose steps are records."""

    def __init__(
        self, job_dir: str, manifest: Manifest, ledger: Ledger, members: Callable[[], Members]
    ) -> None:
        self.manifest, self._dir, self._members = manifest, job_dir, members
        self._plan = plan = Plan(manifest.spec, manifest.plan)
        epochs = manifest.spec.record_epochs
        self._queue = RecordQueue(epochs * plan.tasks, ledger.epoch * plan.tasks + ledger.watermark)
        self.report = Report(total_steps=epochs * plan.epoch_records)
        self._lost: list[str] = []

    def welcome(self, request: pb.JoinRequest) -> pb.JoinReply:
        return pb.JoinReply(plan=self.manifest.plan, files=self.manifest.files, dir=self._dir)

    def hear(self, request: pb.TakeRequest) -> None:
        self._queue.report(request.client, request.done if request.HasField("done") else None)

    def take(self, request: pb.TakeRequest) -> pb.TakeReply | None:
        """None if the client should wait."""
        queue, client, live = self._queue, request.client, self._members()
        self._lost += queue.keep_only(live)
        if client not in live:
            return None
        if (task := queue.take(client)) is not None:
            return pb.TakeReply(task=task)
        # Waiting is for taking over from the dead, and one thread may drive them all.
        places = {(live[other].host, live[other].pid) for other in (client, *queue.held)}
        spent = queue.held and (request.hurried or len(places) == 1)
        return pb.TakeReply(spent=True) if spent else None

    def take_lost(self) -> list[str]:
        """The dead clients whose tasks have gone back to the queue since the last call."""
        lost, self._lost = self._lost, []
        return lost

    @property
    def finished(self) -> bool:
        return self._queue.finished

    def ledger(self) -> Ledger:
        plan = self._plan
        epoch, task = divmod(self._queue.watermark, plan.tasks)
        records = epoch * plan.epoch_records + task * plan.task_batches
        return Ledger(epoch=epoch, watermark=task, steps=records)

    def status(self, now: float) -> pb.StatusReply:
        ledger = self.ledger()
        return pb.StatusReply(epoch=ledger.epoch, step=ledger.steps, report=self.report)
