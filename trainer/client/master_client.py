"""Records from a job's master, for programs that need no shards and no torch."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn, Self

from shoal.checkpoint import folders
from shoal.checkpoint.manifest import read_manifest
from shoal.cluster.membership import Membership
from shoal.cluster.net.rpc import CallError
from shoal.cluster.peers import Peers
from shoal.cluster.view import STOPPED
from shoal.data.catalog import Catalog
from shoal.data.dataset import Dataset, describe
from shoal.data.paths import PathLike
from shoal.data.plan import Plan
from shoal.data.reader import Reader
from shoal.errors import JobFailedError, ShoalError, whole_number
from shoal.files import Location, location
from shoal.job.run import Run, cut_short, run_number
from shoal.job.spec import check_same
from shoal.process import logs
from shoal.process.logs import log
from shoal.process.settings import Settings
from shoal.process.waiting import wait_out
from shoal.proto import job_pb2, master_pb2
from shoal.proto.job_pb2 import Job
from shoal.trainer.client.handle import JobHandle
from shoal.trainer.client.master_link import MasterLink


class MasterClient:
    """Many clients share a dataset's tasks. Each record comes at least once an epoch.

    Args:
        etcd: Its URL. It and the job's name default to SHOAL_ETCD and SHOAL_JOB.
        dir: Instead of those, the folder of a master on this host that has no etcd.
        wait: Whether the last call waits for other processes' tasks, to take over if one dies.
    """

    def __init__(
        self,
        etcd: str | None = None,
        job: str | None = None,
        *,
        dir: str | os.PathLike[str] | None = None,
        wait: bool = True,
    ) -> None:
        self._wait = wait
        settings = Settings.load({"etcd": etcd, "job": job, "dir": dir})
        logs.configure("client", settings, unless_configured=True)
        handle = JobHandle(settings)
        self._membership, self._peers = handle.membership, Peers(handle.membership, handle.access)
        self._close = weakref.finalize(self, _leave, self._membership, self._peers)
        self._wait_out = partial(wait_out, timeout=settings.storage_timeout)
        self._join: master_pb2.JoinRequest | None = None
        self._source: tuple[Plan, Catalog, Reader] | None = None
        self._records: Iterator[Any] = iter(())
        self._task: int | None = None  # the last one, until the master knows that it is done
        self._epoch = 0
        self._bad: set[int] = set()

    def set_dataset(
        self,
        files: PathLike | Iterable[PathLike],
        *,
        format: str | None = None,
        epochs: int = 1,
        shuffle: bool = False,
        seed: int = 0,
        format_options: Mapping[str, Any] | None = None,
        max_bad_records: int = 0,
    ) -> None:
        """Register the dataset, or agree with the one that the job has. It waits for a master."""
        if not self._close.alive and not self._join:
            raise ShoalError("The client is closed. Make a new one.")
        dataset = Dataset(
            files,
            format=format,
            batch_size=1,
            shuffle=shuffle,
            format_options=format_options,
            max_bad_records=max_bad_records,
        )
        spec = job_pb2.Spec(
            data=describe(dataset),
            seed=whole_number("seed", seed, 0, 2**64 - 1),
            record_epochs=whole_number("epochs", epochs, 1),
        )
        if self._join:
            check_same(self._join.spec, spec)
            return
        limits = master_pb2.Limits(max_epochs=epochs, max_bad_records=dataset.max_bad_records)
        self._join = master_pb2.JoinRequest(spec=spec, limits=limits)
        self._master = MasterLink(self._membership, self._peers, self._join, _no_weights)
        try:
            while not self._master.joined and not self._over():
                self._ask()
        except BaseException:
            self._join = None
            raise

    def next_record(self) -> Any | None:
        """A `str`, `bytes` or dict, by the format. None once all epochs are done."""
        if not self._join:
            raise ShoalError("The client has no dataset. Call set_dataset() first.")
        try:
            while self._close.alive:
                if (record := next(self._records, None)) is not None:
                    return record
                if self._over():
                    self._epoch = self._epoch if self._stopped else self._join.spec.record_epochs
                    self.close()
                elif not self._ask():
                    break
        except BaseException:
            self._close()  # so that its task is not taken for done, and goes to another
            self._join = None
            raise
        return None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.next_record, None)

    @property
    def epoch(self) -> int:
        """The epoch, counted from 0, that the master dealt the last record in. At the end, their number."""
        return self._epoch

    def close(self) -> None:
        """Leave the job. An unfinished task goes to another client."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _stopped(self) -> bool:
        return self._membership.view.job.reason == STOPPED

    def _over(self) -> bool:
        assert self._join
        run, view = Run(self._membership), self._membership.view
        self._join.run = run_number(view.job)
        if not (job := run.end_for_trainer(view, lambda job: not cut_short(job), launched=False)):
            return False
        if job.state == Job.FAILED:
            raise JobFailedError(job.reason)
        if not self._source:
            check_same(read_manifest(folders.latest(job)).spec, self._join.spec)
        return True

    def _ask(self) -> bool:
        """Take the next step toward a task. False if others have all that are left."""
        try:
            if not self._master.joined:
                self._try_to_join()
            else:
                reply = self._master.take(self._task, hurried=not self._wait)
                if self._master.joined:
                    self._task = reply.task if reply.HasField("task") else None
                if reply.HasField("task"):
                    self._membership.stop_waiting()
                    self._records = self._read(reply.task)
                    return True
                if reply.spent:
                    return False
            self._membership.say_waiting(
                "other clients to finish their tasks" * self._master.joined
            )
        except CallError as error:
            self._membership.say_waiting(str(error))
            self._membership.pause()
        return True

    def _try_to_join(self) -> None:
        assert self._join
        if (reply := self._master.join()) and not self._source:
            spec, catalog = self._join.spec, Catalog(reply.files)
            reader = self._wait_out(partial(Reader, spec.data, catalog, location(reply.dir)))
            self._source = Plan(spec, reply.plan), catalog, reader

    def _read(self, task: int) -> Iterator[Any]:
        assert self._source and self._join
        plan, catalog, reader = self._source
        self._epoch, number = divmod(task, plan.tasks)
        numbers = plan.task_records(self._epoch, number)
        records = self._wait_out(lambda: reader.read(numbers))
        try:
            return iter(records.rows(range(len(numbers))))
        except ValueError:
            good = []
        for at in range(len(numbers)):
            try:
                good += records.rows(range(at, at + 1))
            except ValueError as error:
                self._skip(int(numbers[at]), f"{catalog.name(numbers[at : at + 1])}: {error}")
        return iter(good)

    def _skip(self, record: int, why: str) -> None:
        assert self._join
        if record not in self._bad:
            self._bad.add(record)
            if len(self._bad) > self._join.limits.max_bad_records:
                raise ShoalError(
                    f"Cannot read {why.rstrip('.')}. Mend it, or raise max_bad_records."
                )
            log.warning("leaves out %s", why)


def _leave(membership: Membership, peers: Peers) -> None:
    if not membership.forked:
        peers.close()
        membership.close()


def _no_weights(folder: Location) -> NoReturn:
    raise ShoalError("This job trains a model, so it has no records for a MasterClient.")
