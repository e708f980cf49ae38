"""A shard's ledger and journal, over an epoch of three tasks with 2, 2 and 1 batches."""

import pytest

from shoal.data.plan import Plan
from shoal.lane.headers import Exchange, Push, Reply
from shoal.proto import job_pb2
from shoal.proto.job_pb2 import Hooks
from shoal.pserver.journal import Journal
from shoal.pserver.ledger import Ledger

pytestmark = pytest.mark.pure

APPLIED, REPEATED, REFUSED = "applied", "repeated", "refused"


def make_plan(width=0):
    spec = job_pb2.Spec(data=job_pb2.Data(batch_size=1), batches_per_step=width)
    return Plan(spec, job_pb2.Plan(records=5, task_batches=2, run_records=1))


def push(epoch=0, task=0, index=0, records=1, **more):
    return Push(epoch, task, index, records, present=b"", **more)


def offer(ledger, batch):
    if not ledger.is_next(batch):
        return REPEATED if ledger.has(batch) else REFUSED
    assert not ledger.has(batch)
    ledger.add_step([batch])
    return APPLIED


@pytest.mark.parametrize("reloaded", [False, True], ids=["in memory", "reloaded at each push"])
def test_each_batch_is_applied_once_and_in_its_tasks_order(reloaded):
    ledger = Ledger(make_plan(), job_pb2.Ledger())
    script = [
        # batch     outcome   epoch, watermark, open
        ((0, 1, 1), REFUSED,  (0, 0, {})),
        ((0, 1, 0), APPLIED,  (0, 0, {1: 1})),
        ((0, 1, 0), REPEATED, (0, 0, {1: 1})),
        ((0, 1, 1), APPLIED,  (0, 0, {1: 2})),
        ((0, 1, 2), REFUSED,  (0, 0, {1: 2})),  # past the task's end
        ((0, 3, 0), REFUSED,  (0, 0, {1: 2})),  # no such task
        ((0, 0, 0), APPLIED,  (0, 0, {0: 1, 1: 2})),
        ((0, 0, 1), APPLIED,  (0, 2, {})),
        ((0, 0, 0), REPEATED, (0, 2, {})),
        ((1, 0, 0), REFUSED,  (0, 2, {})),      # the epoch has a batch to go
        ((0, 2, 0), APPLIED,  (1, 0, {})),
        ((0, 2, 0), REPEATED, (1, 0, {})),
        ((1, 0, 0), APPLIED,  (1, 0, {0: 1})),
    ]  # fmt: skip
    for batch, outcome, place in script:
        assert offer(ledger, push(*batch)) == outcome, batch
        stored = ledger.message()
        assert (stored.epoch, stored.watermark, dict(stored.open)) == place, batch
        ledger = Ledger(make_plan(), stored) if reloaded else ledger
    assert (ledger.steps, ledger.records) == (6, 6)


def test_a_sync_step_counts_once_however_many_batches_it_has():
    ledger = Ledger(plan := make_plan(width=2), job_pb2.Ledger())
    for step in range(plan.epoch_steps):
        ledger.add_step([push(*batch) for batch in plan.batches_of(step)])
    assert ledger.message() == job_pb2.Ledger(epoch=1, steps=3, records=5)


def test_a_skipped_batch_is_a_step_without_records_and_is_listed_once():
    ledger, skip = Ledger(make_plan(), job_pb2.Ledger()), job_pb2.Skip(reason="why")
    skipped = push(records=0, skips=(skip,))
    assert [offer(ledger, skipped), offer(ledger, skipped)] == [APPLIED, REPEATED]
    assert ledger.message() == job_pb2.Ledger(
        open={0: 1}, steps=1, skips=[skip], skipped_in_a_row=1
    )


def journal_of(ledger, now=0):
    return Journal(make_plan(), ledger, now, first_shard=True)


def ask(journal, **request):
    journal.answer(Exchange(term=1, **request), reply := Reply())
    return reply


def test_the_means_are_of_the_last_steps_epoch():
    journal, means = journal_of(job_pb2.Ledger()), []
    for step in range(1, 8):
        journal.add_step([push(metrics={"loss": step})], step, step, now=0)
        means.append(ask(journal).means["loss"])
    assert means == [1, 1.5, 2, 2.5, 3, 6, 6.5]


def test_a_line_of_the_log_is_offered_once_it_is_whole_and_until_it_is_written():
    journal = journal_of(job_pb2.Ledger(hooks=Hooks(log_every=2)))
    script = [
        # step, written, the lines on offer
        (1, 0, []),
        (2, 0, [2]),
        (3, 0, [2]),
        (4, 0, [2, 4]),
        (5, 2, [4, 5]),  # an epoch's end ends a line
        (6, 5, []),
        (7, 5, [7]),
    ]
    for step, written, lines in script:
        journal.add_step([push()], step, step, now=step)
        assert [window.step for window in ask(journal, logged=written).windows] == lines
        journal = journal_of(journal.message(), now=step)


def test_a_request_halts_trainers_until_a_newer_state_of_the_hooks_answers_it():
    journal = journal_of(job_pb2.Ledger(hooks=Hooks(serial=3)))
    assert [ask(journal).halt, ask(journal, save=True).halt] == [False, True]
    journal.seal(Hooks(serial=3), now=0)
    assert ask(journal).halt
    journal.seal(Hooks(serial=4), now=0)
    assert not ask(journal).halt
