import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from shoal.checkpoint.manifest import write_manifest
from shoal.checkpoint.weights import Weights
from shoal.lane.headers import Exchange, Push
from shoal.proto import job_pb2
from shoal.proto import pserver_pb2 as pb
from shoal.pserver.refusal import RefusedError
from shoal.pserver.shard import Shard
from shoal.pserver.snapshot import Snapshot
from shoal.pserver.tables import tables
from shoal.tensors.blocks import Layout, lazy_memory
from shoal.tensors.rows import Bounds, Rows
from tests.simulation import table
from tests.simulation.model import Model, make_spec
from tests.support.waiting import wait_until

FENCE = pb.Fence(shard="id", generation=1, term=1)
SAVE = pb.SaveRequest(fence=FENCE, folder="step-00000001.t1.a2.g1")
PATIENCE = 60  # it only turns a hang into a failure


class Rig:
    """A shard with 3 tasks of 2 batches, whose first weight moves by each gradient."""

    def __init__(self, width=0, slots=1, spec=None):
        spec = spec or make_spec(records=6, batch_size=1, batches_per_step=width)
        self.manifest = Model(spec, counts_of=None).write_initial(Path.cwd())
        plan = job_pb2.Plan(records=6, task_batches=2, run_records=1)
        self.manifest.MergeFrom(job_pb2.Manifest(spec=spec, plan=plan))
        write_manifest(Path.cwd(), self.manifest)
        self.shard, self._slots = Shard("id"), slots
        self.load()
        memory = lazy_memory(2 * Layout(spec.tensors).size)
        self.weights, self._gradients = np.frombuffer(memory, np.float32).reshape(2, -1)
        self._lane = self.shard.open_lane(pb.Fence(generation=1), memory)

    def load(self, generation=1, term=1, shard="id"):
        fence = pb.Fence(shard=shard, generation=generation, term=term)
        return self.shard.load(
            pb.LoadRequest(fence=fence, checkpoint=".", slots=self._slots)
        ).ledger

    def push(self, task, index, gradient=1.0, epoch=0, term=1, step=0, rows=(), **more):
        self._gradients[0] = gradient
        push = Push(epoch=epoch, task=task, index=index, records=1, present=b"\1\0\0\0\0\0", **more)
        return self.shard.exchange(self._lane, Exchange(term=term, push=push, step=step), rows)[0]

    def pull(self, step):
        return self.shard.exchange(self._lane, Exchange(term=1, step=step))[0]


def test_a_repeated_push_is_acknowledged_and_not_applied():
    rig = Rig()
    assert [rig.push(1, 0).step, rig.push(1, 0).step, rig.weights[0]] == [1, 1, 1]
    for task, index in [(1, 1), (0, 0), (0, 1)]:
        rig.push(task, index)
    assert (rig.load().watermark, dict(rig.load().open)) == (2, {})
    rig.push(2, 0)
    rig.push(2, 1)
    assert [rig.push(0, 1).step, rig.weights[0], rig.load().epoch] == [6, 6, 1]


@pytest.mark.parametrize(
    "batch", [{"task": 0, "index": 1}, {"task": 3, "index": 0}, {"task": 0, "index": 0, "epoch": 1}]
)
def test_a_batch_out_of_order_is_refused(batch):
    with pytest.raises(RefusedError, match="out of order"):
        Rig().push(**batch)


def test_a_stale_gradient_gets_a_share_of_the_rate_if_it_asks_for_that():
    rig = Rig()
    for task in range(3):
        rig.push(task, 0, computed_at=0)
    assert rig.weights[0] == pytest.approx(before := 1 + 2**-0.99 + 3**-0.98)
    rig.push(0, 1)
    rig.push(1, 1, computed_at=4)
    assert rig.weights[0] == pytest.approx(before + 2)


def test_only_what_changed_is_sent_back():
    rig = Rig()
    assert [rig.pull(0).changed, rig.pull(0).changed] == [b"\1" * 6, bytes(6)]
    assert rig.push(0, 0).changed == b"\1" + bytes(5)


def test_old_terms_and_generations_and_strangers_are_refused():
    rig = Rig()
    rig.push(0, 0)
    assert rig.load(term=2).steps == 1
    for refused in (lambda: rig.push(0, 1), rig.load, lambda: rig.load(term=3, shard="other")):
        with pytest.raises(RefusedError):
            refused()
    assert rig.load(generation=2, term=2).steps == 0
    with pytest.raises(RefusedError):
        rig.push(0, 0, term=2)


def test_a_late_copy_of_a_request_does_not_rewrite_a_checkpoint():
    rig = Rig()
    Path(SAVE.folder).mkdir()
    rig.shard.snapshot(SAVE)
    rig.shard.write(SAVE)
    for request in (rig.shard.snapshot, rig.shard.write):
        with pytest.raises(RefusedError):
            request(SAVE)


@contextmanager
def stuck_in_save(rig, monkeypatch):
    """Gives the write's future, and a function that makes a call on another thread."""
    write, stuck, free = Snapshot.write, threading.Event(), threading.Event()

    def slow_write(snapshot, guard):
        stuck.set()
        free.wait()
        return write(snapshot, guard)

    monkeypatch.setattr(Snapshot, "write", slow_write)
    Path(SAVE.folder).mkdir()
    rig.shard.snapshot(SAVE)
    with ThreadPoolExecutor() as pool:
        try:
            save = pool.submit(rig.shard.write, SAVE)
            wait_until(stuck.is_set, "the save")
            yield save, pool.submit
        finally:
            free.set()


def test_pushes_go_on_during_a_save_until_their_copies_fill_the_room(monkeypatch):
    def push(task, index, count):
        rows = Rows(True, 0, np.arange(count), np.ones((count, table.DIM), np.float32))
        return rig.push(task, index, rows=[rows]).step

    monkeypatch.setattr(tables, "LEAST_COPIED_BYTES", 0)
    table.add_table(spec := make_spec(records=6, batch_size=1, batches_per_step=0))
    rig, ids = Rig(spec=spec), Rows(True, 0, np.arange(9000), np.empty((9000, 0), np.float32))
    push(0, 0, 9000)
    before = rig.shard.look_up(rig._lane, [ids])[1][0]
    with stuck_in_save(rig, monkeypatch) as (save, call):
        assert [call(push, *args).result(PATIENCE) for args in ((0, 1, 5), (1, 0, 8000))] == [2, 3]
        held = call(push, 1, 1, 5)
        wait_until(lambda: rig.shard._changed._waiters or held.done(), "the push to arrive")
        assert not held.done()
        assert call(rig.shard.read_ledger, pb.LedgerRequest(fence=FENCE)).result(PATIENCE)
    assert held.result() == 4
    written = job_pb2.Manifest(spec=spec, parts=[save.result().part], rows=save.result().rows)
    saved = Weights(Path(SAVE.folder), written)
    (rows,) = (layer.mapped() for layer in saved.tables[table.NAME].all)
    assert (rows["weight"] == before[rows["ids"]]).all() and len(rows["ids"]) == 9000
    assert saved.last(spec.tensors[0].name)[0] == 1


def test_its_figures_have_the_rows_admitted_evicted_and_held_back():
    table.add_table(spec := make_spec(records=6, batch_size=1, batches_per_step=0))
    rig, bounds = Rig(spec=spec), Bounds(min_count=2, steps_to_live=1)
    for index, (ids, sightings) in enumerate([([1, 2], [2, 2]), ([3, 4, 5, 6], [2, 1, 1, 1])]):
        values, seen = np.ones((len(ids), table.DIM), np.float32), np.array(sightings, np.uint32)
        rig.push(0, index, rows=[Rows(True, 0, np.array(ids), values, bounds, seen)])
    found = {f[0]: f[2] for f in rig.shard.figures() if f[3] == {"table": table.NAME}}
    names = "rows", "rows_admitted_total", "rows_evicted_total", "ids_held_back"
    assert [found[f"table_{name}"] for name in names] == [1, 3, 2, 3]


def test_a_new_generation_does_not_wait_for_a_save(monkeypatch):
    rig = Rig()
    rig.push(0, 0)
    with stuck_in_save(rig, monkeypatch) as (save, call):
        assert call(rig.load, generation=2).result(PATIENCE).steps == 0
    assert isinstance(save.exception(), RefusedError)


def test_a_sync_step_is_summed_in_task_order_and_waits_for_its_commit():
    rig = Rig(width=3, slots=2)
    rig.push(2, 0, 3.0)
    rig.push(2, 0, 99.0)  # the first wins
    rig.push(1, 0, -1e9)
    with pytest.raises(RefusedError, match="not complete"):
        rig.pull(step=1)
    reply = rig.push(0, 0, 1e9)  # in order of arrival, the 3 would be rounded away
    assert (reply.step, reply.complete, rig.weights[0]) == (0, True, 0)
    assert (rig.pull(step=1).step, rig.weights[0]) == (1, 1)


def test_a_past_generations_memory_is_freed_without_the_collector():
    rig = Rig()
    rig.push(0, 0)
    blocks = weakref.ref(rig.shard._state.blocks)
    gc.disable()
    try:
        rig.load(generation=2)
        assert blocks() is None
    finally:
        gc.enable()


def test_the_average_is_not_overwritten_by_rows_that_a_lane_has_missed():
    spec = make_spec(records=6, batch_size=1, batches_per_step=0)
    spec.tensors[0].shape[:], spec.averaging.decay = [6, 1], 0.5
    rig = Rig(spec=spec)
    behind = rig.shard.open_lane(pb.Fence(generation=1), lazy_memory(2 * Layout(spec.tensors).size))
    for index in range(2):
        rig.shard.exchange(behind, Exchange(term=1))
        row = Rows(False, 0, np.zeros(1, np.int64), np.ones((1, 1), np.float32))
        push = Push(0, 0, index, records=1, present=bytes(6))
        rig.shard.exchange(rig._lane, Exchange(term=1, push=push), [row])
    _, rows = rig.shard.exchange(behind, Exchange(term=1, averaged=True))
    assert (rows, behind.buffer.weights[0]) == ((), 1.5)


def test_masters_and_shards_never_import_torch():
    roles = "import sys, shoal.cli.app, shoal.master.process, shoal.pserver.process"
    done = subprocess.run(
        [sys.executable, "-c", f"{roles}; print('torch' in sys.modules)"], capture_output=True
    )
    assert done.stdout.strip() == b"False"
