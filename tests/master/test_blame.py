"""Who is blamed for a failure, through the scenarios of test_training."""

import pytest

from shoal.errors import DismissedError
from shoal.master.blame import MOST_FAULTS, MOST_TRIES
from shoal.proto.job_pb2 import Batch, Member
from shoal.proto.master_pb2 import Failure
from tests.master.test_training import PATIENCE, STORAGE_TIMEOUT, Stage

pytestmark = pytest.mark.pure


def fail(stage, trainer, kind=Failure.RAISED):
    """At the first batch of its next grant, which is returned."""
    start, _ = stage.ask(trainer)
    grant, failure = (
        stage.last[trainer],
        Failure(batch=Batch(index=start), message="why", kind=kind),
    )
    stage.ask(trainer, done=start, failure=failure)
    return grant


def test_a_failed_batch_waits_for_a_trainer_that_was_there_and_has_not_failed_it():
    stage = Stage("ab")
    fail(stage, "a")
    stage.join("newcomer")
    assert [stage.ask("a"), stage.ask("newcomer"), stage.ask("b")] == [None, None, (0, 1)]


def test_a_trainer_that_is_still_starting_is_waited_for_but_not_for_ever():
    stage = Stage("a")
    stage.members["b"] = Member(id="b", role="trainer")
    fail(stage, "a")
    assert stage.ask("a") is None
    stage.now = PATIENCE
    assert stage.ask("a") == (0, 1)


def test_a_batch_is_blamed_once_every_trainer_has_failed_it():
    stage = Stage("ab")
    for trainer in "abaa":
        assert not stage.training.failure
        fail(stage, trainer)
    assert stage.training.failure == "why"


def test_a_trainer_that_keeps_failing_where_another_succeeds_is_put_out():
    stage = Stage("ab")
    for _ in range(MOST_FAULTS):
        assert stage.training.knows("a")
        start = fail(stage, "a").start
        stage.ask("b")
        stage.ask("b", done=start + 1, leave=True)
    (news,) = stage.training.take_news().put_out.values()
    assert news.startswith("a (pid") and not stage.training.failure
    with pytest.raises(DismissedError, match="why"):
        stage.join("a")


def test_only_a_second_trainer_or_a_lone_one_may_call_a_batch_not_finite():
    assert fail(Stage("a"), "a").alone
    stage = Stage("ab")
    first = fail(stage, "a", Failure.NOT_FINITE)
    stage.ask("b")
    assert (first.alone, list(first.doubted), list(stage.last["b"].doubted)) == (
        False,
        [],
        [Batch()],
    )


def test_the_storage_uses_up_no_tries_but_only_time():
    stage = Stage()
    for _ in range(2 * MOST_TRIES):
        fail(stage, "a", Failure.STORAGE)
    assert (stage.training.failure, stage.training.take_news().hold_up) == ("", "the storage: why")
    stage.ask("a")
    stage.now = STORAGE_TIMEOUT
    fail(stage, "a", Failure.STORAGE)  # the job has moved, so this is another outage
    assert not stage.training.failure
    stage.now *= 2
    fail(stage, "a", Failure.STORAGE)
    assert "--storage-timeout" in stage.training.failure
