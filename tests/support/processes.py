"""Runs `shoal` commands as real processes, and keeps what they print."""

import ctypes
import multiprocessing.connection
import multiprocessing.forkserver
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest.mock import patch

from shoal.process import lifeline
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
SHOAL = [sys.executable, "-m", "shoal"]
_CLONE_NEWNET = 0x40000000

# Forking from a process that has imported torch saves seconds for each trainer.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])
_polling = threading.Lock()  # a process's status can be read only once, and start() reads all


def fork(target, *arguments):
    # The server finds what it preloads only by the variable.
    with patch.dict(os.environ, PYTHONPATH=str(ROOT)):
        multiprocessing.forkserver.ensure_running()
    process = _context.Process(target=target, args=arguments, daemon=True)
    with _polling:
        process.start()
    return process


def _main(arguments, log, environment, fault, network):
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(environment)
    tempfile.tempdir = None
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})  # a launcher may have blocked it
    if network:
        with open(network) as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
    sys.modules["torch"].set_num_threads(1)
    if fault:
        fault()
    from shoal.cli.app import main

    sys.argv = ["shoal", *arguments]
    main()


class Process:
    """`fault` is called in the new process first. With `command`, nothing is forked or patched."""

    def __init__(self, arguments, log, *, environment=None, fault=None, network=None, command=None):
        self.log, arguments = Path(log), [str(argument) for argument in arguments]
        self.log.touch()
        environment = {name: str(value) for name, value in (environment or {}).items()}
        if command:
            with self.log.open("ab") as file:
                process = subprocess.Popen(
                    [*command, *arguments],
                    stdout=file,
                    stderr=file,
                    env=os.environ | environment,
                    cwd=self.log.parent,
                    start_new_session=True,
                )
            self._poll = process.poll
        else:
            process = fork(_main, arguments, log, environment, fault, network)
            self._poll = lambda: process.exitcode
        self.pid = process.pid

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def running(self):
        return self._poll() is None

    def wait(self, timeout=120):
        wait_until(lambda: not self.running, f"{self.log.name} to exit", timeout)
        return self._poll()

    def says(self, text):
        wait_until(lambda: text in self.output, f"{self.log.name} to say {text!r}")

    def page_url(self):
        return wait_until(lambda: re.search(r"page is at (\S+)\n", self.output), "its page")[1]

    def signal(self, number):
        assert self.running, f"{self.log.name} had already exited:\n{self.output}"
        os.kill(self.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        assert self.wait() == -signal.SIGKILL


class ForkedRole:
    """Stands in for the Popen of a launcher's master or shard, which takes seconds to import."""

    def __init__(self, command, env, **_):
        environment = {name: value for name, value in env.items() if name != lifeline.VARIABLE}
        self._process = fork(
            _main, command[-1:], os.path.abspath("roles.log"), environment, None, None
        )
        self.pid, self.returncode = self._process.pid, None
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def wait(self, timeout=None):
        if not multiprocessing.connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        with _polling:
            self._process.join()
            self.returncode = self._process.exitcode
        return self.returncode
