"""Runs a deployment's containers as processes, each in a network namespace of its own."""

import ctypes
import importlib
import itertools
import json
import multiprocessing
import os
import signal
import socket
import sys
import urllib.request
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import grpc
import psutil
import pytest

from tests.chaos.hosts import Host, isolated, make_hosts
from tests.deploy.tools import PATH, call, need, run
from tests.support.processes import ROOT, fork
from tests.support.waiting import wait_until

NEW_MOUNTS, _NEW_USERS, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_SERVING = b"\x08\x01"
libc = ctypes.CDLL(None)


def play(scenario, containers, folder, start=None):
    """Call `scenario(cluster)` in a process that has a network and an /etc/hosts of its own."""
    need("ip", "unshare", "nsenter", "mount", "etcd")
    if run(*isolated(["unshare", "--mount", "true"])).returncode:
        pytest.skip("this machine cannot make network namespaces")
    logs = folder / "logs"
    logs.mkdir()
    process = fork(_play, scenario, containers, folder, start or start_here)
    try:
        wait_until(lambda: process.exitcode is not None, "the scenario", timeout=280)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for log in sorted(logs.iterdir()):
            print(f"--- {log.name}\n{log.read_text()[-3000:]}")
    assert process.exitcode == 0, (logs / "scenario").read_text()


def _play(scenario, containers, folder, start):
    os.setsid()
    _redirect(folder / "logs/scenario")
    uid, gid = os.geteuid(), os.getegid()
    assert libc.unshare(_NEW_NETWORK | NEW_MOUNTS | (_NEW_USERS if uid else 0)) == 0
    if uid:
        for file, text in (
            ("setgroups", "deny"),
            ("uid_map", f"0 {uid} 1"),
            ("gid_map", f"0 {gid} 1"),
        ):
            Path("/proc/self", file).write_text(text)
    os.environ["PATH"] = PATH
    for name in [name for name in os.environ if name.startswith("SHOAL_")]:
        del os.environ[name]
    (folder / "hosts").write_text("127.0.0.1 localhost\n")
    call("mount", "--make-rprivate", "/")
    call("mount", "--bind", folder / "hosts", "/etc/hosts")
    make_hosts(0)
    # Containers are forked from here, so this process never uses gRPC itself.
    multiprocessing.current_process().daemon = False
    importlib.import_module("sklearn.datasets")
    try:
        scenario(Cluster(containers, folder, start))
    finally:
        _kill(psutil.Process().children(recursive=True))


def _kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _redirect(log):
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def start_here(container):
    """Become the container's command, with its paths moved to where its volumes are here."""
    places = container.mounts | {"/opt/shoal/examples": ROOT / "examples"}

    def moved(word):
        for path, source in places.items():
            if Path(word).is_relative_to(path):
                return str(source / Path(word).relative_to(path))
        assert not word.startswith("/"), f"{word} is on no volume"
        for path, source in container.mounts.items():
            word = word.replace(f" {path} ", f" {source} ")  # in a shell's script
        return word

    os.environ.update({name: moved(value) for name, value in container.environment.items()})
    os.chdir(moved(container.folder or "/tmp"))
    command = [moved(word) for word in container.command]
    if command[0] != "shoal":
        os.execvp(command[0], command)
    sys.argv = command
    importlib.import_module("shoal.cli.app").main()


class Task:
    """A function that runs in a process on a host."""

    def __init__(self, host, log, function, *arguments):
        def main():
            _redirect(log)
            with open(host.namespace) as namespace:
                assert libc.setns(namespace.fileno(), _NEW_NETWORK) == 0
            function(*arguments)

        log.write_text("")
        self.host, self.log = host, log
        self._process = multiprocessing.get_context("fork").Process(target=main, daemon=True)
        self._process.start()

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def running(self):
        return self._process.exitcode is None

    def wait(self):
        wait_until(lambda: not self.running, f"{self.log.name} to exit")
        return self._process.exitcode

    def kill(self):
        assert self.running, f"{self.log.name} had already exited"
        process = psutil.Process(self._process.pid)
        _kill([process, *process.children(recursive=True)])
        assert self.wait() == -signal.SIGKILL


class Cluster:
    def __init__(self, containers, folder, start):
        self.containers, self.folder, self._start = containers, folder, start
        self._numbers = itertools.count()
        self._console = Host(next(self._numbers))

    def up(self, role):
        return [self.start(role) for _ in range(self.containers[role].replicas)]

    def start(self, role):
        host = Host(number := next(self._numbers))
        container = self._with_volumes(self.containers[role], number)
        with open("/etc/hosts", "a") as hosts:
            hosts.writelines(f"{host.address} {name}\n" for name in container.names)
        task = Task(host, self.folder / f"logs/{number}-{role}", self._start, container)
        task.container = container
        return task

    def wait_healthy(self, task):
        def passes(probe):
            ((kind, how),) = probe.items()
            assert task.running, f"{task.log.name} exited"
            log = task.log.with_suffix(".probe")
            if kind == "exec":
                inside = replace(task.container, command=how["command"], joins=True)
                return Task(task.host, log, self._start, inside).wait() == 0
            return Task(self._console, log, _probe, kind, task.host.address, how).wait() == 0

        assert task.container.probes
        for probe in task.container.probes:
            wait_until(partial(passes, probe), f"{task.log.name} to pass {probe}")

    def console(self, *command):
        container = replace(self._with_volumes(self.containers["console"], 0), command=command)
        task = Task(self._console, self.folder / "logs/console", self._start, container)
        assert task.wait() == 0, task.output
        return task.output

    def status(self):
        return json.loads(self.console("shoal", "status", "--json"))

    def _with_volumes(self, container, number):
        mounts = {
            path: source or self.folder / f"private-{number}{path}"
            for path, source in container.mounts.items()
        }
        for source in mounts.values():
            source.mkdir(parents=True, exist_ok=True)
        return replace(container, mounts=mounts)


def _probe(kind, address, how):
    """What a kubelet does. It has no token and no certificate."""
    target = f"{address}:{how['port']}"
    if kind == "grpc":
        with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=5) == _SERVING
    elif kind == "httpGet":
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://{target}{how['path']}", timeout=5).close()
    else:
        socket.create_connection((address, how["port"]), 5).close()
