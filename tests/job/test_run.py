"""Whether the job is over, as a process sees it that first looked at one moment or another."""

from types import SimpleNamespace

import pytest

from shoal.cluster.store.interface import Entry, Snapshot
from shoal.cluster.store.messages import encode
from shoal.cluster.view import JOB_KEY, MASTER, MEMBER_PREFIX, STOPPED, TRAINER, View
from shoal.cluster.watcher import Look
from shoal.job import run as run_module
from shoal.job.run import GATHER_SECONDS, Run, run_number
from shoal.process.exits import FAILED, FINISHED, LEFT
from shoal.proto.job_pb2 import Job, Member

pytestmark = pytest.mark.pure

LATE = GATHER_SECONDS + 1


def job(state, run=1, id="job", reason=""):
    return Job(state=state, run=run, id=id, reason=reason)


def view_of(record, *roles):
    values = {MEMBER_PREFIX + role: Member(id=role, role=role) for role in roles} | {
        JOB_KEY: record
    }
    return View(Snapshot(1, {key: Entry(encode(value), 1, 0) for key, value in values.items()}))


@pytest.fixture
def start(monkeypatch):
    """Starts a process at time 0. It gives a function that shows the process a later store."""
    clock = SimpleNamespace()
    monkeypatch.setattr(run_module, "time", clock)

    def start(first):
        def sees(record, *roles, at=0):
            clock.monotonic, view = lambda: at, view_of(record, *roles)
            return Run(SimpleNamespace(first_look=Look(0, view_of(first)), view=view))

        return sees

    return start


def end(run, *, satisfied=False, launched=False):
    return run.end_for_trainer(run._watcher.view, lambda job: satisfied, launched=launched)


def test_the_number_rises_only_when_an_ended_job_is_taken_further():
    assert run_number(Job()) == 1
    assert run_number(job(Job.RUNNING, run=3)) == 3
    assert run_number(job(Job.FINISHED, run=3)) == run_number(job(Job.FAILED, run=3)) == 4


@pytest.mark.parametrize("state", [Job.RUNNING, Job.FINISHED])
def test_a_record_from_before_runs_had_numbers_goes_on_as_run_one(state):
    assert run_number(job(state, run=0)) == 1


@pytest.mark.parametrize(("state", "status"), [(Job.FINISHED, FINISHED), (Job.FAILED, FAILED)])
@pytest.mark.parametrize("first", [Job(), job(Job.RUNNING)], ids=["no job", "running"])
def test_an_end_after_the_first_look_is_the_processs_own(start, first, state, status):
    sees = start(first)
    run = sees(job(Job.RUNNING), at=LATE)
    assert (run.ended, run.over, end(run), run.exit_status()) == (False, False, None, LEFT)
    run = sees(job(state), MASTER, TRAINER)
    assert (run.ended, run.over, end(run), run.exit_status()) == (True, True, job(state), status)


def test_a_server_that_finds_the_job_ended_stays_only_while_a_trainer_may_take_it_further(start):
    sees = start(ended := job(Job.FINISHED))
    assert (sees(ended).awaited, sees(ended).ended) == (True, False)
    assert not sees(ended, at=GATHER_SECONDS).over
    assert not sees(ended, TRAINER, at=LATE).over
    assert sees(ended, MASTER, at=LATE).over


def test_once_the_next_run_has_begun_it_outlasts_its_trainers(start):
    run = start(job(Job.FINISHED))(job(Job.WAITING, run=2), at=LATE)
    assert (run.awaited, run.over) == (False, False)


@pytest.mark.parametrize(
    "later", [job(Job.FAILED, run=2), job(Job.FAILED, id="anew")], ids=["next run", "emptied store"]
)
def test_a_run_that_began_and_ended_between_two_looks_is_over_at_once(start, later):
    run = start(job(Job.FAILED))(later, MASTER, TRAINER)
    assert (run.awaited, run.over, end(run, launched=True)) == (False, True, later)


def test_a_late_trainer_takes_a_finished_job_as_it_is_unless_it_asks_for_more(start):
    sees = start(finished := job(Job.FINISHED, reason="max_epochs"))
    assert end(sees(finished), satisfied=True) == finished
    assert end(sees(finished, at=LATE)) is None


@pytest.mark.parametrize("cut_short", [job(Job.FAILED), job(Job.FINISHED, reason=STOPPED)])
def test_a_late_trainer_gives_up_on_a_job_that_was_cut_short_if_no_master_comes(start, cut_short):
    sees = start(cut_short)
    assert end(sees(cut_short)) is None
    assert end(sees(cut_short, MASTER, at=LATE)) is None
    assert end(sees(cut_short, at=LATE), launched=True) is None
    assert end(sees(cut_short, at=LATE)) == cut_short
