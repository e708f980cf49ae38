"""One term of a master: from its election to a job that has a plan and a first checkpoint."""

import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

from shoal.checkpoint import fits, frozen
from shoal.checkpoint.folders import Name
from shoal.cluster.membership import Membership
from shoal.cluster.peers import Peers
from shoal.cluster.view import ENDS, JOB_KEY, View
from shoal.data.catalog import Catalog
from shoal.data.index import check_unchanged, index_files
from shoal.data.reader import Reader
from shoal.data.sizes import make_plan
from shoal.data.stream.log import begin_stream
from shoal.errors import JobMismatchError, ShoalError
from shoal.files import Location, make_folder
from shoal.job.claims import claim_folder
from shoal.job.folder import stage_folder
from shoal.job.record import DeposedError, JobRecord
from shoal.job.run import Run
from shoal.job.stores import note_store
from shoal.master.background import TICK_SECONDS, Background
from shoal.master.checkpoints.files import CheckpointFiles
from shoal.master.checkpoints.origin import peek
from shoal.master.fit_gate import Fit, FitGate
from shoal.master.reading.state import Reading
from shoal.master.reading.supervisor import supervise_reading
from shoal.master.roster import Members, Roster
from shoal.master.service import MasterService
from shoal.master.stream.intake import Intake
from shoal.master.supervisor import Supervisor
from shoal.master.training import Training
from shoal.process.logs import log
from shoal.process.settings import Settings
from shoal.process.waiting import wait_out
from shoal.proto.job_pb2 import DataFile, Job, Ledger, Manifest, Spec

T = TypeVar("T")

_MOST_REASON_CHARACTERS = 20_000
_OF_A_STAGE = ("checkpoint", "checkpoint_time", "epoch", "step", "report")  # in the record


class _Stored(NamedTuple):
    """The stage's newest checkpoint."""

    name: Name
    manifest: Manifest
    settled: bool  # or else it was saved only because the job failed

    def holds_for(self, spec: Spec, files: list[DataFile]) -> bool:
        """A job that failed before it had saved any work starts afresh with another spec or data."""
        manifest = self.manifest
        if not self.settled and not (manifest.ledger.steps and manifest.spec == spec):
            return False
        try:
            check_unchanged(manifest.files, files)
        except JobMismatchError:
            if self.settled:
                raise
            return False
        return True


class Term:
    def __init__(
        self,
        membership: Membership,
        peers: Peers,
        settings: Settings,
        folder: Location,
        view: View,
        wanted: Fit | None,
    ) -> None:
        """It is about the record's fit, unless a trainer has `wanted` another."""
        self._membership, self._peers, self._elected_in = membership, peers, view
        self._settings, self._dir = settings, folder
        self._record, job = JobRecord(membership, view), view.job
        ended, fit = job.state in ENDS, Fit(job.fit, job.stage)
        if moves := bool(wanted and wanted.number + ended > job.fit):
            fit = wanted or fit
        least_run = self._record.run if ended and fit.number == job.fit else 0
        self._gate = FitGate(fit, least_run=least_run, opened=not (ended or moves))
        # What the record says of this stage.
        self._last = job if fit.stage == job.stage else Job()
        self._files = CheckpointFiles(stage_folder(folder, fit.stage), settings.keep_checkpoints)
        self._run, self._background = Run(membership), Background(membership, self._meanwhile)

    def lead(self, service: MasterService) -> Fit | None:
        """Return when the fit has ended, this master has resigned, or with another that is wanted.

        Raises DeposedError or StoreError when the term is cut short, and ShoalError if this master
        may not lead this job.
        """
        job = self._record.job
        if job.dir and job.dir != str(self._dir):
            raise ShoalError(
                f"Job {self._settings.job!r} has its folder at {job.dir!r}, not {str(self._dir)!r}. "
                "Pass that --dir, or start a new job with another --job."
            )
        job_id = job.id or secrets.token_hex(8)
        with ExitStack() as claim:
            self._wait_out(lambda: claim.enter_context(claim_folder(self._dir, "job", job_id)))
            try:
                self._on_disk(note_store, self._dir, self._settings, job_id)
                self._lead(service, job_id)
            except DeposedError:
                if not self._gate.successor:
                    raise
            except ShoalError as error:
                reason = str(error)
                if len(reason) > _MOST_REASON_CHARACTERS:
                    half = _MOST_REASON_CHARACTERS // 2
                    reason = f"{reason[:half]}\n...\n{reason[-half:]}"
                self._record.write(state=Job.FAILED, reason=reason, shards=[])
        return self._gate.successor

    def _lead(self, service: MasterService, job_id: str) -> None:
        membership, record, files = self._membership, self._record, self._files
        stored = self._on_disk(self._find_stored)
        roster = self._open(service, job_id, stored)
        manifest, ledger = self._settle(roster, stored)
        if manifest.spec.record_epochs:
            reading = Reading(record.job.dir, manifest, ledger or Ledger(), self._members)
            begin = partial(service.serve, roster, reading)
            supervise_reading(membership, record, files, reading, begin, self._wait_out)
            return
        if not ledger:
            self._initialize(roster, manifest)
        record.write(reason="")
        settings = self._settings
        training = Training(
            record.job, roster, manifest, settings.task_timeout, settings.storage_timeout
        )
        service.serve(roster, training)
        with self._intake(training, manifest):
            Supervisor(membership, self._peers, settings, record, files, training).run()

    def _intake(self, training: Training, manifest: Manifest) -> AbstractContextManager[None]:
        if not manifest.stream:
            return nullcontext()
        record, timeout = self._record, self._settings.storage_timeout
        return Intake(
            self._membership,
            training.supply,
            self._dir,
            manifest,
            lambda: record.job.epoch,
            timeout,
        )

    def _find_stored(self) -> _Stored | None:
        """None only for a stage that is known to be new."""
        last, gate = self._last, self._gate
        gate.closed = fits.is_closed(self._dir, gate.fit.number)
        if gate.fit.stage:
            for folder in (self._files.dir.parent, self._files.dir):
                make_folder(folder)
        failed = last.state == Job.FAILED
        pointer = "" if failed and not last.step else last.checkpoint
        if not (newest := self._files.newest(pointer, expected=self._outlived_store())):
            return None
        provisional = last.provisional and (failed or last.state == Job.WAITING)
        return _Stored(*newest, not provisional and not (failed and not newest[1].ledger.steps))

    def _open(self, service: MasterService, job_id: str, stored: _Stored | None) -> Roster:
        """Write this term into the record. A fit is opened only once a trainer has joined it."""
        record, job, gate = self._record, self._record.job, self._gate
        term, generation = self._files.highest
        opening: dict[str, Any] = {
            "id": job_id,
            "dir": str(self._dir),
            "fit": gate.fit.number,
            "stage": gate.fit.stage,
            "term": max(job.term, term) + 1,
            "generation": max(job.generation, generation),
            "pservers": job.pservers or self._settings.shards,
            "pservers_flag": self._settings.shards,
            "grpc_only": self._settings.transport == "grpc",
            "tcp_only": self._settings.transport == "tcp",
            "provisional": bool(stored and not stored.settled),
            "reason": "",
        }
        spec = stored.manifest.spec if stored and stored.settled else None
        roster = Roster(gate, str(self._files.dir), spec, job.global_zero, self._members)
        if gate.opened:
            record.write(**opening)
            view = self._elected_in
            roster.take_over(view.has_shards(job), view.older_than(JOB_KEY), self._membership.id)
        service.serve(roster)
        if gate.closed or not (gate.opened and spec):
            self._wait_for(roster.all_limits)
        if not gate.opened:
            opening |= {name: getattr(self._last, name) for name in _OF_A_STAGE}
            gate.opened = True
            record.write(**opening, state=Job.WAITING, shards=[], goal=None)
        log.info("leads the job in term %d", record.job.term)
        return roster

    def _outlived_store(self) -> bool:
        """Whether some process has seen the stage run, though the store has no trace of that."""
        generation, stage = self._record.job.generation, self._gate.fit.stage
        return any(m.generation > generation and m.stage >= stage for m in self._members().values())

    def _settle(self, roster: Roster, stored: _Stored | None) -> tuple[Manifest, Ledger | None]:
        """What all of the stage's checkpoints have in common, and the ledger that it goes on from."""
        spec, record = roster.spec, self._record
        assert spec
        record.write(records_only=spec.record_epochs > 0)
        if spec.data.files and not record.job.checkpoint:  # only a trainer knows if they have moved
            self._wait_for(lambda: roster.all_limits() or self._is_stopped())
        if spec.data.files and not record.job.shards:
            record.write(reason="the master to index the dataset")
        files = self._on_disk(self._index, roster, stored)
        if stored and stored.holds_for(spec, files):
            last = stored.manifest
            manifest = Manifest(
                spec=last.spec,
                plan=last.plan,
                files=files,
                origin=last.origin,
                embeddings=last.embeddings,
                schedule=last.schedule,
                stream=last.stream,
            )
            self._on_disk(frozen.adopt, self._dir, self._files.folder(stored.name), last, manifest)
            return manifest, last.ledger
        if stored and stored.manifest.ledger.steps:
            log.warning("the model or data has changed since the job failed, so it starts afresh")
        groups = None
        if files:
            with self._membership.changed:
                most_bad = max(limits.max_bad_records for limits in roster.all_limits())
            reader = self._on_disk(Reader, spec.data, Catalog(files), self._dir)
            self._background.run(reader.check_bad, most_bad)
            groups = reader.groups
        manifest = Manifest(spec=spec, plan=make_plan(spec, files, groups), files=files)
        if spec.data.watched:
            manifest.stream = self._on_disk(begin_stream, self._dir)
        record.write(checkpoint="", step=0, epoch=0)
        self._on_disk(self._files.start_afresh, stored and stored.name)
        return manifest, None

    def _index(self, roster: Roster, stored: _Stored | None) -> list[DataFile]:
        """The data is read in the way that it was for the checkpoint that the job goes on from."""
        with self._membership.changed:
            spec, origin = roster.spec, roster.origin()
        assert spec
        read_before = bool(stored and stored.settled)
        like = peek(origin) if origin and spec.data.files and not read_before else None
        if stored and not like and (read_before or stored.manifest.spec == spec):
            like = stored.manifest
        return index_files(
            spec, self._dir, like=like.files if like else (), read_before=read_before
        )

    def _initialize(self, roster: Roster, manifest: Manifest) -> None:
        """Have one trainer write its initial values, which become checkpoint zero."""
        written = None
        while not written:
            self._record.write(reason="a trainer to write the initial values")
            self._wait_for(roster.live)
            name = self._on_disk(self._files.begin, self._record.job, 0)
            with self._membership.changing():
                if self._outlived_store():  # its values would be trained ones
                    raise DeposedError
                roster.ask_for_initial(str(self._files.folder(name)))
            self._wait_for(lambda: roster.initial() or roster.lacks_initializer())
            written = roster.initial()
        manifest.embeddings[:] = written.embeddings
        if (initial := written.initial).HasField("frozen"):
            manifest.frozen.CopyFrom(initial.frozen)
        self._on_disk(self._files.complete, name, manifest, Ledger(), initial.parts, initial.rows)

    def _on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        return self._wait_out(lambda: self._background.run(work, *arguments))

    def _wait_out(self, action: Callable[[], T]) -> T:
        def pause(what: str, seconds: float) -> None:
            if self._record.job.state not in ENDS:
                self._record.write(reason=what)
            self._membership.wait_for(lambda: self._is_over() or self._is_stopped(), seconds)
            self._check_not_over()
            if self._is_stopped():
                raise ShoalError(f"The job was stopped while it waited for {what}")

        return wait_out(action, self._settings.storage_timeout, pause)

    def _members(self) -> Members:
        return self._membership.view.members

    def _is_over(self) -> bool:
        membership = self._membership
        over = membership.leaving or self._run.over or bool(self._gate.successor)
        return over or not self._record.leading(membership.view)

    def _is_stopped(self) -> bool:
        return self._membership.view.stop and self._record.job.state not in ENDS

    def _meanwhile(self, done: Callable[[], bool]) -> None:
        if not self._membership.wait_for(done, TICK_SECONDS):
            self._check_not_over()

    def _check_not_over(self) -> None:
        if self._is_over():
            raise DeposedError

    def _wait_for(self, predicate: Callable[[], object]) -> None:
        membership = self._membership

        def done() -> object:
            return predicate() or self._is_over() or self._is_stopped()

        with membership.changed:
            while not membership.wait_for(done, 1.0):
                membership.say_waiting()
            self._check_not_over()
            if not predicate():
                raise ShoalError("The job was stopped before it began.")
