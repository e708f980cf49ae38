"""Starts and ends the processes of a job on this host."""

import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from shoal.cluster.view import PSERVER, TRAINER
from shoal.launch import slurm
from shoal.process import cgroups, lifeline
from shoal.process.settings import Settings

LOCAL_RANK = "SHOAL_LOCAL_RANK"  # tells a trainer which of the host's GPUs is its own
_FIRST_DEATH_SECONDS, _FIRST_FAULT_SECONDS, _MOST_PAUSE_SECONDS = 0.1, 0.5, 300.0


@dataclass(eq=False)
class Child:
    """A role that the launcher keeps filled, by one process after another."""

    role: str
    rank: int = 0
    process: subprocess.Popen[bytes] | None = None
    start_at: float = 0.0
    deaths: int = 0  # since the job last made progress
    # Exits with an error. Others' progress says nothing of its machine, so only a long life ends them.
    faults: int = 0
    replaced: bool = False
    dismissed: bool = False
    idle: bool = False  # it found the job ended, and no trainer to take it further

    def schedule_restart(self, now: float, *, faulty: bool) -> float:
        """Return the pause, which grows while its processes keep ending."""
        self.faults = faulty + (self.faults if now < self.start_at + _MOST_PAUSE_SECONDS else 0)
        after_death = _FIRST_DEATH_SECONDS * (2.0 ** min(self.deaths, 12) - 1)
        after_fault = _FIRST_FAULT_SECONDS * 2.0 ** min(self.faults - 1, 12) * faulty
        pause = min(max(after_death, after_fault), _MOST_PAUSE_SECONDS)
        self.start_at, self.deaths, self.replaced = now + pause, self.deaths + 1, True
        return pause


def describe_exit(code: int) -> str:
    if code < 0:
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


class Spawner:
    def __init__(
        self, settings: Settings, script: Sequence[str], on_exit: Callable[[], None]
    ) -> None:
        self._settings, self._script, self._on_exit = settings, script, on_exit
        self._first_rank = slurm.tasks_before() * settings.trainer_count
        self._lifeline = os.pipe()
        self.offers = tempfile.TemporaryFile()  # noqa: SIM115
        fcntl.fcntl(self.offers, fcntl.F_SETFL, os.O_APPEND)
        self._inherited = self._lifeline[0], self.offers.fileno()

    def start(self, child: Child) -> subprocess.Popen[bytes]:
        # -P keeps the current folder's modules from shadowing the ones that Shoal imports.
        command = [sys.executable, "-P", "-m", "shoal", child.role]
        trainer = child.role == TRAINER
        # A child inherits the mask, so Ctrl-C cannot hit it before it has chosen to ignore that.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            process = subprocess.Popen(
                [*command, "--", *self._script] if trainer else command,
                env=self._environment(child.role)
                | {LOCAL_RANK: str(self._first_rank + child.rank)},
                stdin=None if trainer else subprocess.DEVNULL,
                pass_fds=self._inherited,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        def watch() -> None:
            process.wait()
            self._on_exit()

        threading.Thread(target=watch, name="shoal-child", daemon=True).start()
        return process

    def close(self) -> None:
        for descriptor in self._lifeline:
            os.close(descriptor)
        self.offers.close()

    def _environment(self, role: str) -> dict[str, str]:
        settings, environment = self._settings, dict(os.environ)
        settings = replace(settings, tcp_port=0)  # shards cannot share one
        if role == PSERVER and settings.metrics:  # the port is the master's
            settings = replace(settings, metrics=settings.metrics.rpartition(":")[0] + ":0")
        if role == TRAINER:
            threads = max(1, cgroups.cores() // settings.trainer_count)
            environment.setdefault("OMP_NUM_THREADS", str(threads))
        else:
            environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            settings = replace(settings, log_level=settings.log_level or "warning")
        # This copy of Shoal may have been found through the script's folder or sys.path.
        root = Path(__file__).parents[2]
        if root.name not in ("site-packages", "dist-packages"):
            paths = filter(None, (environment.get("PYTHONPATH"), str(root)))
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        environment[lifeline.VARIABLE] = ",".join(map(str, self._inherited))
        return environment | settings.environment()


def end(children: Sequence[Child], patience: float) -> None:
    """Ask processes to leave, and kill those that take too long or meet a second Ctrl-C."""
    processes = [child.process for child in children if child.process]
    deadline = time.monotonic() + patience
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
            process.wait()
