import pytest

from shoal.data.plan import Plan
from shoal.master.queues.async_queue import AsyncQueue
from shoal.master.queues.sync_queue import SyncQueue
from shoal.proto import job_pb2
from shoal.proto.job_pb2 import Ledger

pytestmark = pytest.mark.pure


class Table:
    """A queue over 4 tasks of 10 batches. Time stands still, so grants grow to a whole task."""

    def __init__(self, ledgers=(Ledger(),), width=0, limit=1000):  # noqa: B008
        spec = job_pb2.Spec(data=job_pb2.Data(batch_size=1), batches_per_step=width)
        plan = Plan(spec, job_pb2.Plan(records=40, task_batches=10, run_records=1))
        self.queue = (SyncQueue if width else AsyncQueue)(plan, ledgers)
        self.queue.bound(limit, None)
        self._last = {}

    def ask(self, trainer, done=None, now=0):
        """Report the last grant, done up to `done` or wholly, and take the next."""
        last = self._last.get(trainer)
        self.queue.report(trainer, last, last.stop if last and done is None else done or 0, now)
        grant = self._last[trainer] = self.queue.take(trainer, now)
        return grant and (grant.epoch, list(grant.tasks), grant.start, grant.stop)


def test_a_lone_trainer_gets_the_batches_in_order_up_to_the_limit():
    table = Table(limit=43)
    assert [table.ask("a") for _ in range(7)] == [
        (0, [0], 0, 1),
        (0, [0], 1, 10),
        (0, [1], 0, 10),
        (0, [2], 0, 10),
        (0, [3], 0, 10),
        (1, [0], 0, 3),
        None,
    ]
    assert table.queue.step == 43


def test_an_epoch_ends_only_when_its_last_batch_is_applied():
    table = Table([Ledger(watermark=2, open={2: 9, 3: 9})])
    assert [table.ask("a"), table.ask("b"), table.ask("a")] == [
        (0, [2], 9, 10),
        (0, [3], 9, 10),
        None,
    ]
    assert table.ask("b") == (1, [0], 0, 10)


def test_a_stalled_task_goes_on_at_the_lowest_index_that_a_shard_lacks():
    table = Table(limit=10)
    table.ask("a")
    assert table.ask("a") == (0, [0], 1, 10)
    assert table.ask("b") is None  # the limit is all granted
    assert (table.queue.stalled(9, patience=10), table.queue.stalled(10, patience=10)) == (
        [],
        ["a"],
    )
    table.queue.observe([Ledger(open={0: 5}), Ledger(open={0: 4})])
    assert table.queue.suspect("a", ()) == (0, 0, 4)
    table.queue.release("a")
    assert [table.ask("b") for _ in range(3)] == [(0, [0], 4, 5), (0, [0], 5, 10), None]


def test_a_barrier_grants_only_what_makes_the_ledgers_equal():
    table = Table([Ledger(epoch=1), Ledger(watermark=1, open={1: 9, 2: 10, 3: 10})])
    table.queue.hold(True)
    assert (table.queue.step, table.queue.level) == (39, False)
    assert [table.ask("a"), table.ask("a")] == [(0, [1], 9, 10), None]
    assert (table.queue.step, table.queue.level, table.queue.busy) == (40, True, set())


def test_max_staleness_bounds_the_lead_over_the_slowest_live_holder():
    table = Table()
    table.queue.bound(1000, 2)
    table.ask("slow")
    assert [table.ask("fast") for _ in range(3)] == [(0, [2], 0, 1), (0, [2], 1, 3), None]
    table.ask("slow")
    assert table.ask("fast") == (0, [2], 3, 4)
    table.queue.release("slow")
    assert table.ask("fast") is not None


def test_sync_tasks_are_dealt_over_the_live_trainers_and_the_rest_stand_by():
    table = Table(width=2)
    assert [table.ask("a"), table.ask("b"), table.ask("c")] == [(0, [0, 1], 0, 1), None, None]
    assert [table.ask("a"), table.ask("b"), table.ask("c")] == [
        (0, [0], 1, 10),
        (0, [1], 1, 10),
        None,
    ]
    table.queue.observe([Ledger(steps=4), Ledger(steps=3)])
    assert (table.queue.suspect("b", [0]), table.queue.suspect("b", [1])) == ((0, 1, 4), None)
    table.queue.release("b")
    assert [table.ask("a", done=4), table.ask("c")] == [(0, [0], 4, 10), (0, [1], 4, 10)]
