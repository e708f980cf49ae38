"""`shoal trainer`: runs the user's script as a member of a job."""

import os
import runpy
import sys
from collections.abc import Sequence

from shoal.errors import JobFailedError, ShoalError
from shoal.process import lifeline, logs
from shoal.process.exits import FAILED, FINISHED, INTERRUPTED, REFUSED
from shoal.process.settings import Settings
from shoal.trainer.client.handle import JobHandle
from shoal.trainer.failures import users_traceback
from shoal.trainer.run import joining


def run_trainer(settings: Settings, command: Sequence[str]) -> int:
    # Registered before the script's slow imports, so that the other roles know one is coming.
    script = joining.script = joining.Script(JobHandle(settings))
    sys.argv = list(command)
    sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
    try:
        try:
            runpy.run_path(command[0], run_name="__main__")
        finally:
            joining.close_loops()
        return FINISHED
    except SystemExit as error:
        if error.code in (None, 0) or script.has_begun:
            raise
        if not isinstance(error.code, int):
            logs.show(str(error.code))
        return REFUSED
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if isinstance(error, JobFailedError) and lifeline.held():
            return FAILED  # `shoal run` says why, once for all trainers
        logs.show(users_traceback(error))
        if script.report_crash:
            script.report_crash(error)
        in_job = script.report_crash and not isinstance(error, ShoalError)
        return FAILED if in_job or isinstance(error, JobFailedError) else REFUSED
    finally:
        script.handle.membership.close()
