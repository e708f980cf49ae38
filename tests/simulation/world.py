"""One simulated job: its processes, its faults, and the checks of P1, P2, P4 and P5."""

import logging
import os
import sys
import tempfile
import zlib
from collections import Counter, defaultdict
from contextlib import ExitStack, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from random import Random
from unittest.mock import patch

import numpy as np

from shoal import urls
from shoal.checkpoint import folders, kept, manifest, pruning
from shoal.checkpoint.fits import final_checkpoint
from shoal.checkpoint.tables import files as row_files
from shoal.checkpoint.tables.files import within
from shoal.checkpoint.weights import Weights
from shoal.cluster import peers
from shoal.cluster.membership import Membership
from shoal.cluster.net import rpc
from shoal.cluster.net.access import Access
from shoal.cluster.store.messages import decode, encode
from shoal.cluster.view import JOB_KEY, MASTER, PSERVER, SCALE_KEY, TRAINER, View
from shoal.data import index, reader
from shoal.data import storage as data_storage
from shoal.data.plan import current_plan
from shoal.data.stream.set_aside import read_set_aside
from shoal.errors import DismissedError, ShoalError, StorageError
from shoal.job.claims import claim_folder
from shoal.job.folder import prepare_folder, stage_folder
from shoal.job.run import Run
from shoal.master.process import campaign
from shoal.master.service import MasterService
from shoal.process.settings import Settings
from shoal.proto import job_pb2, master_pb2
from shoal.proto.job_pb2 import Job
from shoal.proto.master_pb2 import Failure
from shoal.pserver import process as pserver_process
from shoal.pserver.lanes.stream import serve_stream
from shoal.pserver.service import ShardService
from shoal.pserver.shard import Shard
from shoal.pserver.snapshot import Snapshot
from shoal.pserver.state import ShardState
from shoal.pserver.tables import chain
from shoal.pserver.tables import tables as shard_tables
from shoal.pserver.tables.snapshot import TableSnapshot
from shoal.trainer.client.fits import Fits
from shoal.trainer.client.handle import JobHandle
from shoal.trainer.client.session import Session
from tests.simulation import hooks, store, stream, table
from tests.simulation.model import COPIES, Model, expected_counts, make_spec
from tests.simulation.network import Network
from tests.simulation.scheduler import InlineExecutor, Process, Scheduler
from tests.simulation.storage import Bucket, Storage

_MEMORY_DISK = "/dev/shm" if os.path.isdir("/dev/shm") else None
_decoded = lru_cache(16)(decode)  # every role reads the same manifests, and JSON is slow
_LEASE = 2.0
_ARRIVAL_GAP = 4.0  # the longest, between two files of a stream
_CALM_SECONDS = 500.0  # a job that has not ended this long after its last fault hangs


@dataclass(frozen=True)
class Work:
    """What decides the result of a sync job."""

    records: int
    batch_size: int
    batches_per_step: int
    steps: int
    hooks: bool = False
    stop: str | None = None
    table: bool = False
    stages: bool = False  # the script trains a first stage in two fits, and then a second
    clipped: bool = False
    stream: bool = False  # the last fit's data
    segments: tuple = ()  # the files of each, for a calm run to be given in the same way


class CheckedShard(Shard):
    def __init__(self, id, world):
        super().__init__(id)
        self._world, self._scheduler, self._stage = world, world.scheduler, 0

    @property
    def steps(self):
        return self._state.ledger.steps if self._state else 0

    def snapshot(self, request):
        """Shards do not take theirs at the same moment, and a trainer may push in between."""
        self._scheduler.sleep(self._scheduler.random.choice([0, 0, 0.1, 1.5]))
        self._offered = within(request.rows, self._state.tables._buckets) if self._state else []
        return super().snapshot(request)

    def write(self, request):
        fired, steps = self._world.fired, self.steps
        reply = super().write(request)
        new = [file for file in reply.rows if request.folder.endswith(file.home)]
        older = [file for file in self._offered if file.delta]
        fired["train during a save"] += self.steps > steps
        fired["write a delta"] += any(file.delta for file in new)
        if new and older and not any(file in older for file in reply.rows):
            fired["merge deltas" if new[0].delta else "write a new base"] += 1
        return reply

    def exchange(self, *arguments):
        try:
            return super().exchange(*arguments)
        finally:
            applied = self._world.most_applied
            applied[self._stage] = max(applied[self._stage], self.steps)

    def load(self, request):
        stage = self._world.job().stage
        before, applied = (self._generation, self.steps), self._world.most_applied[stage]
        reply, self._stage = super().load(request), stage
        assert (request.fence.generation, reply.ledger.steps) >= before, "P1: applied work was lost"
        if self._world.theme == "drains" and request.fence.generation > before[0]:
            assert reply.ledger.steps >= applied, "P4: a drain has cost some steps"
        return reply


class World:
    def __init__(self, seed, work=None, trace=False):
        """With `work`, a calm run of it on one shard and one trainer."""
        random = self.random = Random(seed)
        self.calm, self.trace = work is not None, trace
        self.work = work or Work(
            *random.choice([(7, 2), (23, 3), (40, 1)]),
            batches_per_step=random.choice([0, 0, 0, 1, 2, 4]),
            steps=random.choice([12, 27]),
            hooks=seed % 3 != 1,
            stop=(None, "hook", None, "push", None)[seed % 5],
            table=seed % 2 == 1,
            stages=seed % 11 < 4,
            clipped=seed % 4 < 2,
        )
        if not work and seed % 17 >= 12:
            self.work = replace(self.work, stream=True, stop=None)
        # A theme leaves out the faults under which its own promise need not hold.
        self.theme = None if self.calm else {5: "sickness", 6: "drains"}.get(seed % 7)
        self.fired, self.most_applied, self._norms = Counter(), Counter(), {}
        self._committed = set()
        self.scheduler = Scheduler(random)
        self.network = Network(self.scheduler, self.fired)
        self.store = store.Server(self.scheduler, self._check_write)
        self.spec = make_spec(self.work.records, self.work.batch_size, self.work.batches_per_step)
        if self.work.table:
            table.add_table(self.spec)
        staleness = None if self.work.batches_per_step else random.choice([None, None, 0, 2])
        self.limits = master_pb2.Limits(
            max_steps=self.work.steps,
            max_staleness=staleness,
            agenda=hooks.AGENDA if self.work.hooks else None,
        )
        self.settings = Settings(
            pservers=1 if self.calm else random.randint(1, COPIES),
            checkpoint_interval=1e9 if self.calm else random.choice([0.3, 1.5, 5]),
            keep_checkpoints=random.choice([1, 3]),
            task_timeout=20 if self.theme else random.choice([1, 4, 20]),
            transport="grpc",
        )
        self.batch_seconds = random.choice([0.05, 0.5, 1.0])
        self.disk_seconds = random.choice([0.02, 0.02, 0.6])
        self.in_bucket = not self.calm and seed % 13 < 5
        self.processes, self.results = [], defaultdict(list)
        self._arriving = False

    def run(self):
        """Return the final weights. Raises AssertionError if a promise is broken."""
        with ExitStack() as stack:
            folder = tempfile.TemporaryDirectory(prefix="simulation-", dir=_MEMORY_DISK)
            self.storage = Storage(self.scheduler, Path(stack.enter_context(folder)))
            if self.in_bucket:
                self.storage = Bucket(self.scheduler, self._request)
                self.fired["job in a bucket"] += 1
            self.dir = self.storage.dir
            if self.work.stream:
                self.files = stream.Files(Path(folder.name, "data"), self.work.records)
            self._simulate_surroundings(stack)
            stack.callback(self.scheduler.close)
            with self.storage.seen():
                prepare_folder(self.dir)
            self._start_all()
            last_fault = 0.0 if self.calm else self._plan_faults()
            self.scheduler.run(self._all_exited, last_fault + _CALM_SECONDS)
            self.storage.end()
            with self.storage.seen():
                return self._check_end()

    # Processes.

    def start(self, role, delay, sick=False):
        process = Process(f"{role}{len(self.processes)}")
        process.role, process.terminated, process.membership = role, False, None
        process.in_call, process.sick = False, sick
        process.store = store.Client(self.store, self.network)
        self.processes.append(process)
        main = {MASTER: self._master, PSERVER: self._shard, TRAINER: self._trainer}[role]

        def run():
            process.membership = Membership(process.store, role, _LEASE, process.name)
            main(process, process.membership)
            process.membership.close()
            self.note(f"{process.name} exits")
            self.scheduler.kill(process)

        self.scheduler.spawn(process, run, delay)

    def _start_all(self):
        counts = {MASTER: self.random.randint(1, 2), TRAINER: self.random.randint(1, 4)}
        for role in (MASTER, PSERVER, TRAINER):
            for _ in range(1 if self.calm else counts.get(role, self.settings.pservers)):
                self.start(role, self.random.random())

    def _master(self, process, member):
        service = MasterService(member)
        self.network.servers[process.name] = process, service, None
        member.start()
        campaign(
            member, peers.Peers(member, Access(self.settings)), service, self.settings, self.dir
        )
        assert Run(member).over or member.leaving

    def _shard(self, process, member):
        shard = CheckedShard(member.id, self)
        handler = lambda requests, _: serve_stream(shard, requests)  # noqa: E731
        self.network.servers[process.name] = process, ShardService(shard), handler
        member.start()
        pserver_process.serve(member, shard, self.settings.grace_period)
        assert Run(member).over or member.leaving

    def _trainer(self, process, member):
        def work():
            self.scheduler.sleep(self.random.random() * self.batch_seconds)

        def work_in_call():
            process.in_call = True
            work()
            process.in_call = False

        handle, fits, mix = JobHandle(self.settings, membership=member), Fits(), 0
        try:
            for call, join in enumerate(self._script()):
                fits.number(join, None)
                model = Model(
                    join.spec, self._counts_of, self.work.stop, work_in_call, mix, self.work.clipped
                )
                session = Session(handle, join, model.write_initial, last=fits.last)
                for batch in model.batches(session):
                    try:
                        rows = model.look_up(session, batch)
                    except StorageError as error:
                        session.fail(batch, str(error), Failure.STORAGE)
                        continue
                    work()
                    if process.terminated:
                        return session.leave()
                    if not session.void and not self._fails(process, session, batch):
                        self.note(f"{process.name} pushes {tuple(batch)}")
                        session.push(*model.gradients(batch, rows))
                end = session.end
                assert end.state == Job.FINISHED, end.reason
                self.fired["replay a closed fit"] += end.fit < self.job().fit
                session.close()
                member.announce_fits(end.fit + 1)
                fits.count(join, None, end, stopped=False)
                self.results[call].append(result := self._final_weights(end))
                mix = zlib.crc32(result[1]) / 2**32
                work()
        except ShoalError as error:
            if isinstance(error, DismissedError):
                assert process.sick, "P4: a healthy trainer was put out"
                self.fired["put out"] += 1
            else:
                assert "Cannot write the initial values" in str(error), f"the job failed: {error}"
            return self.start(TRAINER, 5 * self.random.random(), process.sick)
        return handle.end_script(fits.last.fit)

    def _script(self):
        """The last fit has the job's own spec and limits."""
        earlier = [self.work.steps // 4, self.work.steps // 2] if self.work.stages else []
        for steps in (*earlier, None):
            join = master_pb2.JoinRequest(spec=self.spec, limits=self.limits, in_script=True)
            if steps:
                join.spec.seed, join.limits.max_steps = 1, steps
            elif self.work.stream:
                data = join.spec.data
                data.format, data.length, data.watched[:] = "lines", 0, [str(self.files.folder)]
                join.limits.ClearField("max_steps")
                join.limits.poll_interval, join.limits.idle_timeout = 0.5, _ARRIVAL_GAP + 1
                self._plan_arrivals()
            yield join

    def _fails(self, process, session, batch):
        """The dataset is on the job's storage."""
        if self.storage.trouble in ("fails", "loses the folder"):
            kind = Failure.STORAGE
        elif process.sick and self.random.random() < 0.8:
            kind = self.random.choice([Failure.RAISED, Failure.NOT_FINITE])
            skips = kind == Failure.NOT_FINITE and session.confirm_non_finite(batch)
            assert not skips, "P1: a sound batch was skipped"
        else:
            return False
        self.note(f"{process.name} fails {tuple(batch)}: {Failure.Kind.Name(kind)}")
        session.fail(batch, "it is sick, or cannot read", kind)
        return True

    def _all_exited(self):
        return not any(process.alive for process in self.processes)

    def _plan_arrivals(self):
        """From when the first trainer comes to the stream."""
        begun, self._arriving, at = self._arriving, True, 0.0
        if self.calm and not begun:
            self._deliver_in_turn(0)
        elif not begun:
            for number in range(stream.FILES):
                at += self.random.random() * _ARRIVAL_GAP
                self.scheduler.at(at, partial(self.files.deliver, number))
            self.scheduler.at(at, self.files.deliver_damaged)

    def _deliver_in_turn(self, delivered):
        if delivered == len(list(self.dir.glob("streams/*/segments/*.json"))):
            self.files.deliver(*self.work.segments[delivered], marked=True)
            delivered += 1
        if delivered < len(self.work.segments):
            self.scheduler.at(0.2, partial(self._deliver_in_turn, delivered))

    # Faults.

    def _plan_faults(self):
        random = self.random
        span = 2 + self.work.steps * self.batch_seconds * (1 + self.work.hooks)
        span += (span / 2 + 4) * self.work.stages
        faults = [self._kill] * 4 + [self._pause] * 4 + [self._terminate, self._cut_off] * 2
        faults += [self._scale, self._drain, self._lose_storage, self._lose_storage]
        if self.theme == "drains":
            faults = [self._drain]
        elif self.theme == "sickness":
            self.scheduler.at(2 + random.random() * span / 2, self._sicken)
        else:
            faults += [self._restart_store, self._lose_everything]
        for _ in range(random.randint(1, 8)):
            self.scheduler.at(random.random() * span, random.choice(faults))
        self.network.trouble = 0 if self.theme else random.choice([0, 0.003, 0.02])
        self.scheduler.at(span + 10, lambda: setattr(self.network, "trouble", 0.0))
        return span + 10

    def _vulnerable(self):
        """A sick trainer is found out only beside a healthy one, so one of those is spared."""
        spared = self.theme == "sickness" and next(p for p in self.processes if p.role == TRAINER)
        return [p for p in self.processes if p.alive and p.membership and p is not spared]

    def _victim(self, fault, role=None):
        role = role or self.random.choice([MASTER, PSERVER, TRAINER])
        live = [p for p in self._vulnerable() if p.role == role]
        if not live:
            return None
        victim = self.random.choice([p for p in live if p.in_call] or live)
        self.fired[f"{fault} {role}"] += 1
        self.fired[f"{fault} in a hook or validation"] += victim.in_call
        self.note(f"{fault} {victim.name}")
        return victim

    def _kill(self, role=None):
        if victim := self._victim("kill", role):
            self.fired["kill between two fits"] += self._between_two_fits()
            self.scheduler.kill(victim)
            self.start(victim.role, self.random.random() * 4)

    def _terminate(self, victim=None):
        if victim := victim or self._victim("terminate"):
            victim.terminated = True
            if victim.role != TRAINER:
                self.scheduler.spawn(victim, victim.membership.announce_leaving)
            self.start(victim.role, self.random.random() * 4)

    def _drain(self):
        share = self.random.choice([0.5, 1])
        victims = [
            p for p in self._vulnerable() if not p.terminated and self.random.random() < share
        ]
        self.fired["drain several roles"] += len({victim.role for victim in victims}) > 1
        self.note(f"drain {[victim.name for victim in victims]}")
        for victim in victims:
            self.scheduler.at(self.random.random() * 0.05, partial(self._terminate, victim))

    def _sicken(self):
        self.fired["sick trainer"] += 1
        self.start(TRAINER, 0, sick=True)

    def _lose_storage(self):
        trouble = self.random.choice(["fails", "loses checkpoints/", "loses the folder"])
        if self.in_bucket or (self.theme and not self.job().generation):
            trouble = "fails"  # a trainer gives up on a folder that it has never seen
        if self.storage.begin(trouble, self.random.random() * 6 * _LEASE):
            self.fired[f"storage {trouble}"] += 1
            self.note(f"the storage {trouble}")
            if role := self.random.choice([None, MASTER, PSERVER]):  # so that it is needed
                self._kill(role)

    def _pause(self, victim=None):
        if victim := victim or self._victim("pause"):
            victim.paused_until = self.scheduler.now + self.random.random() * 5 * _LEASE
            if self.random.random() < 0.7:
                self.start(victim.role, self.random.random())

    def _cut_off(self):
        if victim := self._victim("cut off"):
            victim.store.cut_off_until = self.scheduler.now + self.random.random() * 4 * _LEASE

    def _restart_store(self):
        self.fired["restart store"] += 1
        self.note("restart store")
        self.store.restart(self.random.random() * 3 * _LEASE)

    def _scale(self):
        count = self.random.randint(1, COPIES)
        self.fired["scale"] += 1
        self.note(f"scale to {count}")
        request = job_pb2.Scale(pservers=count, pservers_flag=self.settings.pservers)
        self.store.write(SCALE_KEY, encode(request), 0, {})
        for _ in range(count - self.settings.pservers):
            self.start(PSERVER, self.random.random())

    def _lose_everything(self):
        if self.job().state != Job.FINISHED or self._between_two_fits():
            self.fired["lose everything"] += 1
            self.note("lose everything")
            for process in self.processes:
                self.scheduler.kill(process)
            self.store = store.Server(self.scheduler, self._check_write)
            self.settings = replace(self.settings, pservers=self.random.randint(1, COPIES))
            self._start_all()

    def _disk(self, *_, risk=1):
        """A process may stall at any write, and others go on meanwhile."""
        if any(self.network.suffers("slow disk") for _ in range(risk)):
            self._pause(self.scheduler.current())
        self.scheduler.sleep(self.random.random() ** 3 * self.disk_seconds)
        self.storage.use()

    def _request(self):
        """To a bucket. They are many, and most are quick."""
        if self.random.random() < 0.2:
            self._disk()
        self.storage.use()

    def _slowly(self, work):
        """A shard has let go of its lock meanwhile, so other requests come in between."""

        def run(*args, **options):
            self._disk()
            result = work(*args, **options)
            self._disk()
            return result

        return run

    # Checks.

    def job(self):
        return View(self.store.read()).job

    def _between_two_fits(self):
        job = self.job()
        return (
            job.stage < self.work.stages
            if job.state == Job.FINISHED
            else job.fit > 0 and job.state == Job.WAITING
        )

    def _final_weights(self, end):
        with self.storage.seen():
            return self._checked_weights(final_checkpoint(end))

    def _check_norm(self, apply):
        def checked(state, buffer, norm):
            if self.work.clipped and self.work.batches_per_step:
                first = self._norms.setdefault((self.job().stage, state.ledger.steps), norm)
                assert norm is not None and norm == first, "P2: a step has had two norms"
            apply(state, buffer, norm)

        return checked

    def _weights(self, folder):
        with self.storage.seen():
            return self._checked_weights(folder)

    def _counts_of(self, plan, ledger):
        counts, last = np.zeros(self.work.records, int), ledger.hooks.segment
        if not last.number:
            return expected_counts(plan, ledger, counts.size)
        with self.storage.seen():
            *earlier, logged = stream.segments_through(self.dir, last)
        assert logged == last, "P1: a segment is not the log's"
        for segment in earlier:
            counts[self.files.records_of(segment)] += 1
        counts[self.files.records_of(last)] += expected_counts(plan, ledger, last.plan.records)
        return counts

    def _checked_weights(self, folder):
        """P1 and P5: a checkpoint opens, and holds each record as often as its ledger says."""
        try:
            stored = manifest.read_manifest(folder)
            saved, plan = Weights(folder, stored), _plan_of(stored)
        except (manifest.DamagedError, StorageError) as error:
            raise AssertionError(f"P5: {error}") from None
        weights = np.array([saved.parts.tensor(tensor) for tensor in stored.spec.tensors])
        counts = self._counts_of(plan, stored.ledger)
        assert np.abs(weights[:COPIES] - counts).max() < 1e-3, f"P1: {folder.name} is wrong"
        batches = sum(plan.size(task) for task in range(stored.ledger.watermark))
        batches += sum(stored.ledger.open.values())
        assert stored.ledger.steps == plan.start_of(stored.ledger.epoch) - (-batches // plan.width)
        wrong = hooks.with_wrong_rows(stored.ledger.hooks)
        assert not wrong, f"P1: the hooks {wrong} saw other rows than those of their step"
        rows = table.check_stored(saved, stored, counts, folder.name) if self.work.table else b""
        return stored.ledger.steps, weights.tobytes() + rows

    def _check_write(self, key, old, value):
        if key == JOB_KEY:
            before, after = decode(old.value, Job) if old else Job(), decode(value, Job)
            state = Job.State.Name(after.state)
            self.note(
                f"job: {state} t{after.term} g{after.generation} {after.checkpoint} {after.reason}"
            )
            again = before.state == Job.FINISHED and after.fit == before.fit
            if again and after.report.HasField("stream"):  # roles that came too late are a new run
                again = False
                for _ in range(after.pservers):
                    self.start(PSERVER, 0)
            assert not again and after.fit >= before.fit, "P4: a finished fit was taken up again"
            assert after.state != Job.FAILED, f"the job failed: {after.reason}"
            if after.checkpoint not in ("", before.checkpoint) and after.state != Job.RECOVERING:
                self._committed.add(after.checkpoint)
                self._weights(folders.latest(after))

    def _check_end(self):
        left = [process.name for process in self.processes if process.alive]
        assert not left, f"P4: {left} still wait for {View(self.store.read()).waiting_for()!r}"
        assert self.job().state == Job.FINISHED, "P4: all have exited, but the job is not finished"
        steps, weights = final = self._weights(final_checkpoint(self.job()))
        stored = manifest.read_manifest(final_checkpoint(self.job()))
        epoch_steps = _plan_of(stored).epoch_steps
        if self.work.stream:
            epoch_ends = self._check_stream(stored)
        else:
            epoch_ends = range(0, steps + 1, epoch_steps)
            assert steps in self._last_steps(epoch_steps), f"P1: the job took {steps} steps"
        assert self.job().stage == self.work.stages, "P1: a stage was left out"
        assert self.results[max(self.results)][0] == final, "P1: trainers got other weights"
        assert all(len(set(each)) == 1 for each in self.results.values()), (
            "P1: trainers got other weights"
        )
        folder = stage_folder(self.dir, self.job().stage)
        # In a bucket, a deposed master may complete one whose files its successor has removed.
        for name in folders.whole(folder):
            if not self.in_bucket or str(name) in self._committed:
                self._weights(folders.folder(folder, name))
        if self.work.hooks:
            ran = [(hook, step) for hook, step, *_ in hooks.history(stored.ledger.hooks)]
            assert ran == hooks.expected_hooks(steps, epoch_ends), f"P1: the hooks were {ran}"
            assert kept.steps(folder).keys() == hooks.expected_kept(steps), "P5: others are kept"
            for name, step in kept.steps(folder).items():
                assert self._weights(folders.folder(folder, name))[0] == step, f"P5: {name}"
        return weights, stored.ledger.hooks.callbacks, self._norms

    def _check_stream(self, stored):
        """Return the last step of each segment."""
        counts = self._counts_of(_plan_of(stored), stored.ledger)
        assert (counts == 1).all(), f"P1: the stream's records have counted {counts}"
        segments = stream.segments_through(self.dir, stored.ledger.hooks.segment)
        self.work = replace(self.work, segments=tuple(map(stream.numbers_of, segments)))
        aside = [Path(path).name for path in read_set_aside(self.dir / stored.stream)]
        assert aside == [stream.DAMAGED] * (not self.calm), f"P1: {aside} were set aside"
        self.fired["a stream of several segments"] += len(segments) > 1
        return [segment.last_step for segment in segments]

    def _last_steps(self, epoch_steps):
        work = self.work
        if work.stop == "hook" and work.hooks:
            return [min(work.steps, -(-hooks.STOP_STEP // epoch_steps) * epoch_steps)]
        if work.stop == "push":  # in async mode, batches come in any order
            return [hooks.STOP_STEP] if work.batches_per_step else range(1, work.steps + 1)
        return [work.steps]

    # Surroundings.

    def note(self, text):
        if self.trace:
            print(f"{self.scheduler.now:8.3f} {text}")

    def _simulate_surroundings(self, stack):
        def swap(owner, name, value):
            stack.enter_context(patch.object(owner, name, value))

        # Wherever a module of Shoal's has one of these, and under whichever name.
        pairs = [
            *self.scheduler.stand_ins(),
            (rpc.open_channel, self.network.open_channel),
            (claim_folder, lambda *_: nullcontext()),  # a simulated death closes no file
            (urls.filesystem, lambda url, **_: (self.storage, url.partition("://")[2])),
            (data_storage.retried, lambda action: action()),
        ]
        stand_ins = {id(real): stand_in for real, stand_in in pairs}
        for module in [m for name, m in sys.modules.items() if name.startswith("shoal.")]:
            for name in [name for name, value in vars(module).items() if id(value) in stand_ins]:
                swap(module, name, stand_ins[id(vars(module)[name])])
        for owner, method in (
            (ShardState, "__init__"),
            (Snapshot, "write"),
            (TableSnapshot, "runs"),
        ):
            swap(owner, method, self._slowly(getattr(owner, method)))
        self._shrink_limits(swap)
        for module in (row_files, index, reader):
            swap(module, "ThreadPoolExecutor", InlineExecutor)
        swap(ShardState, "apply_staged", self._check_norm(ShardState.apply_staged))
        swap(manifest, "decode", lambda text, kind: copy(_decoded(text, kind)))
        swap(os, "fsync", self._disk)
        for name in ("prune", "sweep"):
            swap(pruning, name, partial(self._after_a_stall, getattr(pruning, name)))
        log = logging.getLogger("shoal")
        swap(log, "isEnabledFor", lambda level: self.trace)
        swap(log, "handle", self._note_log)

    def _after_a_stall(self, work, *arguments):
        self._disk(risk=15)
        work(*arguments)

    def _shrink_limits(self, swap):
        """So that a table of a few rows has several files, and fills the room for copies."""
        swap(row_files, "LEAST_FILE_BYTES", self.random.choice([400, 1 << 20]))
        swap(chain, "MOST_DELTAS", self.random.choice([1, 2, 8]))
        swap(shard_tables, "LEAST_COPIED_BYTES", self.random.choice([0, 1 << 20]))

    def _note_log(self, record):
        self.note(f"{self.scheduler.current().name}: {record.getMessage()}")


def _plan_of(stored):
    return current_plan(stored.spec, stored.plan, stored.ledger.hooks)


@cache
def calm_weights(work):
    return World(0, work).run()


def simulate(seed, trace=False):
    """Check one seed, and return its world."""
    world = World(seed, trace=trace)
    world.weights = world.run()
    if world.work.batches_per_step:
        assert world.weights == calm_weights(world.work), "P2: the bits differ from a calm run's"
    return world
