"""The commands that run a job's processes. Each imports only its own role."""

import signal
from collections.abc import Callable

from shoal.errors import ShoalError, StorageError
from shoal.launch.local import Launcher
from shoal.process.exits import CRASHED, INTERRUPTED, LEFT
from shoal.process.logs import log
from shoal.process.settings import Settings


def run(settings: Settings, script: list[str]) -> int:
    """Run a whole job on this machine, and restart any of its processes that dies."""

    def leave(number: int, _: object) -> None:
        log.info("ending the job's processes; run again with --dir %r to go on", folder)
        raise SystemExit(INTERRUPTED if number == signal.SIGINT else LEFT)

    launcher = Launcher(settings, script)
    folder = str(launcher.settings.dir)
    signal.signal(signal.SIGTERM, leave)
    signal.signal(signal.SIGINT, leave)
    with launcher:
        log.info("the job's folder is %r", folder)
        status = launcher.supervise()
    if launcher.failure:
        log.error("the job failed: %s", launcher.failure)
    return status


def master(settings: Settings) -> int:
    """Run a job's master. Further ones stand by."""
    from shoal.master.process import run_master

    return _serve(run_master, settings)


def pserver(settings: Settings) -> int:
    """Run one of a job's shards. Further ones stand by."""
    from shoal.pserver.process import run_pserver

    return _serve(run_pserver, settings)


def trainer(settings: Settings, script: list[str]) -> int:
    """Run a script as one of a job's trainers."""
    from shoal.trainer.run.script import run_trainer

    return run_trainer(settings, script)


def _serve(role: Callable[[Settings], int], settings: Settings) -> int:
    """Python's own status for an exception would say that the job has failed."""
    try:
        return role(settings)
    except StorageError as error:
        log.error("%s", error)
        return CRASHED
    except ShoalError:
        raise
    except Exception:
        log.exception("this process has crashed")
        return CRASHED
