"""The master's state through scenarios. The test plays the trainers, the shards and the clock."""

from dataclasses import replace

import pytest

from shoal.errors import ShoalError
from shoal.job.agenda import CALL_FIELDS, hook_name
from shoal.master.blame import MOST_TRIES
from shoal.master.decisions import Action, barrier, next_action
from shoal.master.fit_gate import Fit, FitGate
from shoal.master.roster import Roster
from shoal.master.training import Training
from shoal.proto import job_pb2
from shoal.proto import master_pb2 as pb
from shoal.proto.job_pb2 import Batch, Hooks, Job, Ledger, Member, Skip
from shoal.proto.pserver_pb2 import LedgerReply
from tests.master.test_decisions import HEALTHY

pytestmark = pytest.mark.pure

PATIENCE, STORAGE_TIMEOUT = 10, 600
SPEC = job_pb2.Spec(data=job_pb2.Data(batch_size=1))
HOOKS = pb.Agenda()
CLUSTER = replace(HEALTHY, loaded=False)  # what the store alone says


class Stage:
    """An async job whose epoch is one task of 4 batches, in generation 1 of term 1."""

    def __init__(self, trainers="a", ledger=None, **limits):
        self.members, self.last, self.now, self.generation = {}, {}, 0, 1
        plan = job_pb2.Plan(records=4, task_batches=4, run_records=1)
        roster = Roster(FitGate(Fit()), "dir", SPEC, "", lambda: self.members)
        self.training = Training(
            Job(term=1), roster, job_pb2.Manifest(spec=SPEC, plan=plan), PATIENCE, STORAGE_TIMEOUT
        )
        self.limits = {"max_steps": 4} | limits
        for trainer in trainers:
            self.join(trainer)
        self.training.load(1, 0, [ledger or Ledger()], self.now)

    def join(self, trainer, **limits):
        self.members[trainer] = Member(id=trainer, role="trainer")
        request = pb.JoinRequest(trainer=trainer, spec=SPEC, limits=self.limits | limits)
        self.training.roster.admit(request)
        self.training.welcome(request)

    def ask(self, trainer, **news):
        """Report the last work as done. Get (start, stop), a hook's name, a task or None."""
        last = self.last.pop(trainer, None)
        if isinstance(last, pb.Grant):
            news = {"last": last, "done": last.stop} | news
        elif last:
            answer = {field: getattr(last, field) for field in CALL_FIELDS}
            answer |= {"task": last.task} if last.HasField("task") else {}
            news = news | {"answer": answer | news.get("answer", {"hooks": self.hooks})}
        request = pb.NextRequest(**{"trainer": trainer, "generation": self.generation} | news)
        if not self.training.hear(request, self.now):
            return None
        reply = self.training.reply(request, self.training.take(request, self.now))
        if reply.HasField("grant"):
            self.last[trainer] = reply.grant
            return reply.grant.start, reply.grant.stop
        if reply.HasField("call"):
            self.last[trainer], self.hooks = reply.call, reply.hooks
            return reply.call.task if reply.call.HasField("task") else hook_name(reply.call.hook)
        return None

    def decide(self):
        situation = self.training.assess(CLUSTER, self.now)
        self.training.hold(barrier(situation) is not None)
        return next_action(situation)

    def reclaim(self, applied):
        assert self.decide() is Action.RECLAIM
        gone = self.training.begin_reclaim()
        self.training.observe([at(applied)])
        return self.training.reclaim(gone, (), self.now)

    def seal(self, applied=0, full="", **requests):
        """Returns the hooks' state that the shards end with."""
        assert self.decide() is Action.SEAL
        newer = self.training.hooks_to_seal(self.now)
        while newer:
            hooks, reply = (
                newer,
                LedgerReply(ledger=at(applied, hooks=newer, **requests), full=full),
            )
            newer, requests = self.training.note_seal(1, [reply]), {}
        self.decide()
        return hooks


def at(steps, **more):
    epoch, index = divmod(steps, 4)
    return Ledger(epoch=epoch, open={0: index} if index else {}, steps=steps, records=steps, **more)


def before_validation_ends(tasks):
    hooks = Hooks(begun=True, last=job_pb2.VALIDATION_START, last_step=4, validation_tasks=tasks)
    stage = Stage("ab", at(4, hooks=hooks), agenda=pb.Agenda(val_every_n_epochs=1))
    stage.seal(4)
    return stage


def test_the_job_goes_as_far_as_any_trainer_asks_and_no_further():
    stage = Stage(max_steps=2)
    assert [stage.ask("a") for _ in range(3)] == [(0, 1), (1, 2), None]
    assert (stage.decide(), stage.training.end_reason(at(2))) == (Action.CHECKPOINT, "max_steps")
    stage.join("b", max_steps=3)
    stage.join("c", max_steps=1)
    assert (stage.decide(), stage.training.end_reason(at(2))) == (Action.WAIT, "")
    assert [stage.ask("a"), stage.ask("a")] == [(2, 3), None]


def test_a_dead_trainers_task_goes_on_from_what_the_shards_have_applied():
    stage = Stage("ab")
    assert [stage.ask("a"), stage.ask("a"), stage.ask("b")] == [(0, 1), (1, 4), None]
    del stage.members["a"]
    reclaimed = stage.reclaim(applied=2)
    assert (reclaimed.lost, stage.training.knows("a"), stage.ask("b")) == (["a"], False, (2, 3))


def test_a_trainer_that_dies_while_the_ledgers_are_read_waits_for_the_next_reading():
    stage = Stage("ab")
    stage.ask("a")
    gone = stage.training.begin_reclaim()
    del stage.members["a"]
    assert stage.training.reclaim(gone, (), stage.now).lost == []
    assert stage.reclaim(applied=0).lost == ["a"]


def test_a_stalled_trainer_loses_its_task_but_stays_in_the_job():
    stage = Stage("ab")
    stage.ask("a")
    stage.now = PATIENCE - 1
    assert (stage.decide(), stage.ask("b")) == (Action.WAIT, None)
    stage.now = PATIENCE
    assert "a makes none in the batch of item 0" in stage.reclaim(applied=0).hold_up
    assert (stage.ask("b"), stage.training.knows("a")) == ((0, 1), True)


def test_a_batch_that_kills_every_trainer_fails_the_job():
    stage = Stage("wxyz")
    for trainer in "wxyz":
        assert (stage.training.failure, stage.ask(trainer)) == ("", (0, 1))
        del stage.members[trainer]
        stage.reclaim(applied=0)
    assert "died 4 times while running the batch of item 0" in stage.training.failure


def test_a_batch_that_raises_is_tried_again_and_then_fails_the_job():
    stage, failure = Stage(), pb.Failure(batch=Batch(), message="why")
    for _ in range(MOST_TRIES):
        assert stage.ask("a") == (0, 1)
        stage.ask("a", done=0, failure=failure)
    assert (stage.training.failure, stage.ask("a")) == ("why", None)


@pytest.mark.parametrize(("trainers", "failure"), [("a", "why"), ("ab", "")])
def test_a_trainer_that_leaves_with_an_error_fails_the_job_if_it_is_the_last(trainers, failure):
    stage = Stage(trainers)
    stage.ask("a", leave=True, failure=pb.Failure(message="why"))
    assert stage.training.failure == failure


def test_work_that_was_rolled_back_does_not_count():
    stage = Stage()
    assert [stage.ask("a"), stage.ask("a")] == [(0, 1), (1, 4)]
    stage.training.unload()
    assert stage.decide() is Action.LOAD
    stage.training.load(2, 0, [Ledger()], stage.now)
    assert (stage.ask("a"), stage.training.step) == (None, 0)  # its lanes are to the old shards
    stage.generation = 2
    assert (stage.ask("a"), stage.last["a"].generation) == ((0, 1), 2)


def test_a_report_of_an_earlier_terms_grant_does_not_count():
    stage, old = Stage(), pb.Grant(generation=1, term=0, tasks=[0], stop=3)
    assert stage.ask("a", last=old, done=3) == (0, 1)


def test_too_many_bad_records_fail_the_job_when_the_ledgers_show_them():
    stage, skips = Stage(max_bad_records=1), [Skip(record=0), Skip(record=0), Skip(record=2)]
    stage.ask("a", bad_records=True)
    assert stage.decide() is Action.RECLAIM
    stage.training.observe([at(1, skips=skips[:2])])
    with pytest.raises(ShoalError, match="max_bad_records=1"):
        stage.training.observe([at(1, skips=skips)])


def test_nothing_is_granted_until_the_job_has_gone_back_to_a_ckpt_path():
    stage = Stage(origin="elsewhere")
    assert (stage.decide(), stage.ask("a")) == (Action.REWIND, None)
    stage.training.note_rewound("elsewhere")
    assert (stage.decide(), stage.ask("a")) == (Action.WAIT, (0, 1))


def test_hooks_run_in_order_on_global_zero_and_only_while_the_shards_are_sealed():
    stage = Stage("ab", agenda=HOOKS)

    def run_hooks(applied, *names):
        for name in names:
            stage.seal(applied)
            assert [stage.ask("b"), stage.ask("a"), stage.ask("a")] == [None, name, None]
        stage.seal(applied)

    assert stage.ask("a") is None
    run_hooks(0, "on_fit_start", "on_train_epoch_start")
    assert [stage.ask("a") for _ in range(3)] == [(0, 1), (1, 4), None]
    run_hooks(4, "on_train_epoch_end", "on_fit_end")
    assert stage.decide() is Action.CHECKPOINT


def test_a_slow_hook_is_never_given_to_another_but_a_dead_trainers_is():
    stage = Stage("ab", agenda=HOOKS)
    stage.seal()
    stage.ask("a")
    stage.now = PATIENCE
    assert stage.training.chase_calls(stage.now) == "on_fit_start to return in a"
    assert stage.ask("b") is None
    del stage.members["a"]
    assert stage.ask("b") is None  # until the death has been counted
    assert (stage.reclaim(applied=0).lost, stage.ask("b")) == (["a"], "on_fit_start")


def test_a_global_zero_that_never_asks_for_its_hook_is_replaced():
    stage = Stage("ab", agenda=HOOKS)
    stage.seal()
    for now, work in [(PATIENCE - 1, None), (PATIENCE, "on_fit_start")]:
        stage.training.chase_calls(now)
        assert stage.ask("b") == work


def test_validation_is_shared_and_its_hook_waits_for_every_task():
    stage = before_validation_ends(tasks=3)
    assert [stage.ask(trainer) for trainer in "abaa"] == [0, 1, 2, None]
    assert [stage.ask("b", answer={"result": b"b"}), stage.ask("a")] == [None, "on_validation_end"]
    assert list(stage.last["a"].results) == [b"", b"b", b""]


def test_overdue_validation_goes_to_another_trainer_and_the_first_answer_wins():
    stage = before_validation_ends(tasks=1)
    assert [stage.ask("b"), stage.ask("a")] == [0, None]
    assert "b makes none in validation" in stage.training.chase_calls(PATIENCE)
    assert stage.ask("a") == 0
    stage.ask("b", answer={"result": b"first"})
    stage.ask("a", answer={"result": b"second"})
    assert list(stage.last["a"].results) == [b"first"]


def test_the_job_has_the_hooks_of_the_trainer_that_would_run_them():
    stage = Stage(agenda=HOOKS)
    stage.join("plain", agenda=None)
    assert stage.ask("plain") is None
    stage.members["a"].leaving = True
    assert (stage.decide(), stage.ask("plain")) == (Action.WAIT, (0, 1))


def test_a_requested_checkpoint_is_kept_before_training_goes_on():
    stage = Stage()
    assert [stage.ask("a"), stage.ask("a", halt=True)] == [(0, 1), None]
    assert list(stage.seal(1, save=True).keep) == ["saved-00000001"]
    assert (stage.decide(), stage.ask("a")) == (Action.CHECKPOINT, None)
    stage.training.note_kept()
    assert (stage.decide(), stage.ask("a")) == (Action.WAIT, (1, 4))


def test_a_stop_outlives_the_master_that_heard_of_it():
    stage = Stage(ledger=at(1, stop=True))
    assert stage.ask("a") is None
    hooks = stage.seal(1, stop=True)
    assert stage.decide() is Action.CHECKPOINT
    assert stage.training.end_reason(at(1, hooks=hooks)) == "should_stop"


def test_a_full_shard_ends_training_with_a_checkpoint():
    stage = Stage()
    stage.ask("a")
    stage.ask("a", halt=True)
    stage.seal(1, full="no room")
    assert (stage.decide(), stage.training.full) == (Action.CHECKPOINT, "no room")
    assert stage.ask("a") is None
