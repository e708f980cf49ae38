"""The commands that run a job's processes. Each imports only its own role."""

import signal
from collections.abc import Callable
from contextlib import nullcontext
from typing import NoReturn

from shoal.cli.dashboard import dashboard_beside
from shoal.cli.options import needing_extra
from shoal.errors import ShoalError, StorageError
from shoal.launch.local import Launcher
from shoal.launch.node import settled
from shoal.launch.slurm import with_slurm
from shoal.process.exits import CRASHED, INTERRUPTED, LEFT
from shoal.process.logs import log
from shoal.process.settings import Settings
from shoal.process.signals import interrupt_on


def run(settings: Settings, script: list[str]) -> int:
    """Run a whole job, or one node's share of it, and restart any process that dies."""

    def leave(number: int) -> NoReturn:
        signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm sends it more than once
        log.info("ending the job's processes; run again with --dir %r to go on", folder)
        raise SystemExit(INTERRUPTED if number == signal.SIGINT else LEFT)

    if settings.ray and (settings.nodes or settings.head):
        raise ShoalError("Ray chooses the nodes. With --ray, leave out --nodes and --head.")
    settings = settled(with_slurm(settings))
    folder = str(settings.dir)
    interrupt_on(signal.SIGTERM, leave)
    interrupt_on(signal.SIGINT, leave)
    with dashboard_beside(settings) if settings.dashboard else nullcontext():
        return (_run_on_ray if settings.ray else _run_here)(settings, script)


def _run_here(settings: Settings, script: list[str]) -> int:
    with Launcher(settings, script) as launcher:
        log.info("the job's folder is %r", str(settings.dir))
        return launcher.supervise()


def _run_on_ray(settings: Settings, script: list[str]) -> int:
    with needing_extra("ray"):
        from shoal.launch.on_ray import run_on_ray

    return run_on_ray(settings, script)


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
