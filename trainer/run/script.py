"""`shoal trainer`: runs the user's script as a member of a job."""

import os
import runpy
import sys
from collections.abc import Sequence
from contextlib import suppress

from shoal.cluster.store.interface import StoreError
from shoal.errors import DismissedError, JobFailedError, JobMismatchError, ShoalError
from shoal.process import lifeline, logs
from shoal.process.exits import CRASHED, FAILED, FINISHED, INTERRUPTED, REFUSED
from shoal.process.settings import Settings
from shoal.proto.job_pb2 import Job
from shoal.trainer.client.handle import JobHandle
from shoal.trainer.failures import users_traceback
from shoal.trainer.run import joining


def run_trainer(settings: Settings, command: Sequence[str]) -> int:
    # Registered before the script's slow imports, so that the other roles know one is coming.
    script = joining.script = joining.Script(JobHandle(settings))
    membership = script.handle.membership
    sys.argv = list(command)
    sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
    try:
        try:
            runpy.run_path(command[0], run_name="__main__")
        finally:
            joining.close_loops()
        _end(script)
        return FINISHED
    except SystemExit as error:
        # An exit from inside a fit may be this trainer's alone, as on a notice of preemption.
        if error.code in (None, 0) and not script.unfinished:
            _end(script)
        if error.code in (None, 0) or script.has_begun or membership.forked:
            raise
        if not isinstance(error.code, int):
            logs.show(str(error.code))
        return _status_outside_job(script.handle)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if membership.forked:
            raise
        return _report(script, error)
    finally:
        if not membership.forked:
            membership.close()


def _end(script: joining.Script) -> None:
    if (last := script.unfinished or script.fits.last) and not script.handle.membership.forked:
        script.handle.end_script(last.fit)


def _report(script: joining.Script, error: Exception) -> int:
    if isinstance(error, JobFailedError) and lifeline.held():
        return FAILED  # `shoal run` says why, once for all trainers
    logs.show(users_traceback(error))
    if (left := script.left) and left.in_batch:
        left.report(error)
        if not isinstance(error, ShoalError):
            return FAILED
    if isinstance(error, JobFailedError):
        return FAILED
    if isinstance(error, JobMismatchError):
        return CRASHED if isinstance(error, DismissedError) else REFUSED
    return _status_outside_job(script.handle)


def _status_outside_job(handle: JobHandle) -> int:
    """A script that has worked in another trainer is not bad input. A launcher knows that itself."""
    if lifeline.held():
        return REFUSED
    with suppress(StoreError):
        handle.membership.refresh()
    begun = handle.membership.view.job.state in (Job.RUNNING, Job.RECOVERING)
    return CRASHED if begun else REFUSED
