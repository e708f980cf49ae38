"""The master looks after the job while a disk is slow, and ends it only once all is written."""

import os
import signal
import time
from functools import partial

from shoal.master import term
from shoal.master.checkpoints.files import CheckpointFiles
from shoal.master.reporting.events import Events
from shoal.master.roster import Roster
from tests.support.waiting import wait_until


def write_events_slowly(marks):
    def write(events, points):
        time.sleep(0.5)
        (marks / f"events-{points[-1].step}").touch()

    Events.write = write


def test_the_last_steps_events_are_written_before_the_job_finishes(new_job):
    job = new_job(steps=20)
    job.master(fault=partial(write_events_slowly, job.folder))
    job.pserver()
    job.trainer()
    job.wait_status("the end", lambda status: status["state"] == "finished")
    assert (job.folder / "events-20").exists()
    job.finish()


def stick_in_commits(marks):
    complete = CheckpointFiles.complete

    def stuck(files, name, *more):
        if name.step:
            (marks / "stuck").touch()
            wait_until((marks / "free").exists, "the disk")
        complete(files, name, *more)

    CheckpointFiles.complete = stuck


def test_a_dead_trainers_tasks_are_reclaimed_while_a_commit_is_stuck(new_job):
    job = new_job(gates=[30], batch_seconds=0.02)
    master = job.master(
        1, "--checkpoint-interval", 0.01, fault=partial(stick_in_commits, job.folder)
    )
    job.pserver()
    job.trainer()
    wait_until((job.folder / "stuck").exists, "a checkpoint")
    os.kill(job.wait_gate(30)[0], signal.SIGKILL)
    master.says("its tasks go back to the queue")
    (job.folder / "free").touch()
    job.open_gate(30)
    job.trainer()
    job.finish()
    assert job.counts() == {2}


def index_until_a_lenient_trainer_joins(marks):
    """The second trainer to join allows 7 bad records."""
    admit, index_files, joined = Roster.admit, term.index_files, {}

    def admit_leniently(roster, request):
        request.limits.max_bad_records = 7 if joined.keys() - {request.trainer} else 0
        admit(roster, request)
        joined[request.trainer] = True

    def index(*arguments, **options):
        (marks / "indexing").touch()
        wait_until(lambda: len(joined) == 2, "the second trainer")
        return index_files(*arguments, **options)

    Roster.admit, term.index_files = admit_leniently, index
    term.Reader.check_bad = lambda reader, most: (marks / "allowed").write_text(str(most))


def test_a_trainer_that_joins_during_indexing_has_its_max_bad_records_counted(new_job):
    job = new_job(steps=1)
    job.master(fault=partial(index_until_a_lenient_trainer_joins, job.folder))
    job.pserver()
    job.trainer()
    wait_until((job.folder / "indexing").exists, "the index")
    job.trainer()
    job.finish()
    assert (job.folder / "allowed").read_text() == "7"
