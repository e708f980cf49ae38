"""What the master does next, as tables. Each line says how a job differs from a healthy one."""

from dataclasses import replace

import pytest

from shoal.master.decisions import (
    Action,
    Barrier,
    Situation,
    barrier,
    common_ledger,
    during_io,
    next_action,
)
from shoal.proto.job_pb2 import Batch, Ledger, Skip

pytestmark = pytest.mark.pure

HEALTHY = Situation(
    intact=True,
    enough_shards=True,
    shard_leaving=False,
    resized=False,
    stop=False,
    leaving=False,
    trainers=True,
    loaded=True,
)


def play(decide, table):
    """Each word is a field that is true, or with a minus one that is false."""
    for words, expected in table:
        changes = {word.lstrip("-"): not word.startswith("-") for word in words.split()}
        assert decide(replace(HEALTHY, **changes)) is expected, words


def test_a_lost_shard_is_replaced_and_loaded_before_anything_else():
    play(next_action, [
        ("",                                    Action.WAIT),
        ("-intact -enough_shards",              Action.WAIT),
        ("-intact ledgers_due done",            Action.RECOVER),
        ("-loaded ledgers_due interval_over",   Action.LOAD),
        ("-intact -enough_shards stop",         Action.STOP),
        ("-intact rewind_due",                  Action.REWIND),
    ])  # fmt: skip


def test_a_checkpoint_waits_for_every_grant_and_for_equal_ledgers():
    play(next_action, [
        ("interval_over busy",                  Action.WAIT),
        ("interval_over busy ledgers_due",      Action.RECLAIM),
        ("interval_over -level",                Action.WAIT),
        ("interval_over",                       Action.CHECKPOINT),
    ])  # fmt: skip


def test_only_stopping_and_leaving_go_on_without_a_trainer_to_level_the_ledgers():
    play(next_action, [
        ("-level -trainers interval_over",      Action.WAIT),
        ("-level -trainers done",               Action.WAIT),
        ("-level -trainers hooks_due",          Action.WAIT),
        ("-level -trainers stop",               Action.CHECKPOINT),
        ("-level -trainers shard_leaving",      Action.CHECKPOINT),
        ("-level -trainers leaving",            Action.CHECKPOINT),
    ])  # fmt: skip


def test_a_hook_runs_between_two_seals():
    play(next_action, [
        ("hooks_due busy",                      Action.WAIT),
        ("hooks_due",                           Action.SEAL),
        ("hooks_due sealed",                    Action.WAIT),
        ("hooks_due sealed answered",           Action.SEAL),
        ("hooks_due sealed answered stop",      Action.SEAL),  # or the hook would run again
    ])  # fmt: skip


def test_a_leaving_master_saves_first_unless_it_cannot():
    play(next_action, [
        ("leaving busy",                        Action.WAIT),
        ("leaving",                             Action.CHECKPOINT),
        ("leaving busy hurried",                Action.CHECKPOINT),
        ("leaving backing_off",                 Action.RESIGN),
        ("leaving -intact",                     Action.RESIGN),
        ("leaving -loaded",                     Action.RESIGN),
    ])  # fmt: skip


def test_a_job_that_must_fail_saves_first_unless_it_cannot():
    play(next_action, [
        ("failed busy",                         Action.WAIT),
        ("failed busy hurried",                 Action.CHECKPOINT),
        ("failed rewind_due -level",            Action.CHECKPOINT),
        ("failed leaving backing_off",          Action.FAIL),
        ("failed -intact",                      Action.FAIL),
    ])  # fmt: skip


def test_of_several_reasons_for_a_barrier_the_first_counts():
    play(barrier, [
        ("keep_due done",                       Barrier.KEEP),
        ("done stop",                           Barrier.FINISH),
        ("stop shard_leaving",                  Barrier.STOP),
        ("resized full",                        Barrier.RELEASE),
        ("resized -enough_shards",              None),
        ("full leaving",                        Barrier.FULL),
        ("full hooks_due",                      Barrier.HOOKS),
        ("leaving interval_over",               Barrier.RESIGN),
        ("interval_over hooks_due",             Barrier.INTERVAL),
    ])  # fmt: skip


def test_training_and_hooks_go_on_after_a_checkpoint_has_failed():
    play(barrier, [
        ("backing_off interval_over",           None),
        ("backing_off interval_over hooks_due", Barrier.HOOKS),
    ])  # fmt: skip


def test_while_the_disk_is_busy_tasks_are_reclaimed_and_hooks_run():
    play(lambda now: during_io(now)[0], [
        ("ledgers_due",                         Action.RECLAIM),
        ("done",                                Action.WAIT),
        ("ledgers_due -loaded",                 Action.WAIT),
        ("ledgers_due -intact",                 Action.WAIT),
        ("interval_over hooks_due",             Action.SEAL),
    ])  # fmt: skip


@pytest.mark.parametrize(
    "other", [Ledger(open={0: 1, 1: 1}), Ledger(open={0: 2}, epoch=1), Ledger(watermark=1)]
)
def test_shards_that_have_applied_other_batches_have_no_common_ledger(other):
    assert common_ledger([Ledger(open={0: 2}), other]) is None


def test_the_common_ledger_has_every_shards_requests_and_each_skip_once():
    batch, record = Skip(batch=Batch(index=1)), Skip(batch=Batch(index=1), record=0)
    ledgers = [Ledger(skips=[record]), Ledger(skips=[batch, record], stop=True), Ledger(save=True)]
    assert common_ledger(ledgers) == Ledger(skips=[batch, record], stop=True, save=True)
