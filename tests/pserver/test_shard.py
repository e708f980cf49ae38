import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from shoal.checkpoint.manifest import write_manifest
from shoal.lane.headers import Exchange, Push
from shoal.proto import job_pb2
from shoal.proto import pserver_pb2 as pb
from shoal.pserver.shard import RefusedError, Shard
from shoal.pserver.state import ShardState
from shoal.tensors.blocks import Layout, lazy_memory
from shoal.tensors.rows import Rows
from tests.simulation import table
from tests.simulation.model import Model, make_spec
from tests.support.waiting import wait_until

FENCE = pb.Fence(shard="id", generation=1, term=1)
PATIENCE = 60  # it only turns a hang into a failure


class Rig:
    """A shard with 3 tasks of 2 batches, whose first weight moves by each gradient."""

    def __init__(self, width=0, slots=1, spec=None):
        spec = spec or make_spec(records=6, batch_size=1, batches_per_step=width)
        part, _ = Model(spec).write_initial(Path())
        plan = job_pb2.Plan(records=6, task_batches=2, run_records=1)
        write_manifest(Path.cwd(), job_pb2.Manifest(spec=spec, plan=plan, parts=[part]))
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

    def push(self, task, index, gradient=1.0, epoch=0, term=1, step=0):
        self._gradients[0] = gradient
        push = Push(epoch=epoch, task=task, index=index, records=1, present=b"\1\0\0\0\0\0")
        return self.shard.exchange(self._lane, Exchange(term=term, push=push, step=step))[0]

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


def test_a_part_is_closed_only_by_the_flush_that_training_does_not_wait_for():
    def is_open():
        return any(f"{Path.cwd()}/next/" in file.path for file in psutil.Process().open_files())

    rig, request = Rig(), pb.SaveRequest(fence=FENCE, folder="next")
    Path("next").mkdir()
    rig.shard.save(request)
    assert is_open()
    rig.shard.flush(request)
    assert not is_open()


def test_a_repeated_save_leaves_the_part_as_it_is():
    rig, folder = Rig(), Path("next")
    folder.mkdir()
    request = pb.SaveRequest(fence=FENCE, folder=str(folder))
    saved = (part := folder / rig.shard.save(request).part.file).read_bytes()
    rig.push(0, 0)
    with pytest.raises(RefusedError, match="already"):
        rig.shard.save(request)
    assert part.read_bytes() == saved


@contextmanager
def stuck_in_save(rig, monkeypatch, error=None):
    """Gives the save's future, and a function that makes a call on another thread."""
    write, stuck, free = ShardState.write, threading.Event(), threading.Event()

    def slow_write(state, folder):
        stuck.set()
        free.wait()
        if error:
            raise error
        return write(state, folder)

    monkeypatch.setattr(ShardState, "write", slow_write)
    Path("next").mkdir()
    with ThreadPoolExecutor() as pool:
        try:
            save = pool.submit(rig.shard.save, pb.SaveRequest(fence=FENCE, folder="next"))
            wait_until(stuck.is_set, "the save")
            yield save, pool.submit
        finally:
            free.set()


def wait_until_blocked(rig, call):
    wait_until(lambda: rig.shard._changed._waiters or call.done(), "the call to reach the shard")
    assert not call.done()


def test_a_shard_answers_what_changes_nothing_while_its_save_is_stuck(monkeypatch):
    spec = make_spec(records=6, batch_size=1, batches_per_step=0)
    table.add_table(spec)
    rig = Rig(spec=spec)
    ids = Rows(True, 0, np.arange(3), np.empty((3, 0), np.float32))
    with stuck_in_save(rig, monkeypatch) as (_, call):
        layout, _ = call(rig.shard.share, FENCE).result(PATIENCE)
        lane = call(rig.shard.open_lane, FENCE, lazy_memory(2 * layout.size)).result(PATIENCE)
        assert call(rig.shard.look_up, lane, ids).result(PATIENCE)[1].shape == (3, table.DIM)
        assert call(rig.shard.measure, FENCE).result(PATIENCE).tables[0].name == table.NAME


def test_a_push_waits_for_a_save_and_is_not_in_it(monkeypatch):
    rig = Rig()
    with stuck_in_save(rig, monkeypatch) as (save, call):
        wait_until_blocked(rig, push := call(rig.push, 0, 0))
    assert (save.result().ledger.steps, push.result().step) == (0, 1)


def test_a_new_generation_waits_for_a_save_and_goes_on_if_it_fails(monkeypatch):
    rig = Rig()
    rig.push(0, 0)
    with stuck_in_save(rig, monkeypatch, OSError("full")) as (save, call):
        wait_until_blocked(rig, load := call(rig.load, generation=2))
    assert (type(save.exception()), load.result().steps) == (OSError, 0)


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
