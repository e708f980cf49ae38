"""Runs a job on Ray. Each of the job's nodes is a task, which Ray places and runs again if it dies.

The calling process is node 0. It runs no roles, but serves the store unless there is an etcd.
"""

import logging
import math
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import ray

from shoal.cluster.net import addresses
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.job.folder import RUNS
from shoal.job.run import Run
from shoal.launch.local import TICK_SECONDS, Launcher
from shoal.launch.node import Node
from shoal.process import logs
from shoal.process.exits import FAILED, FINISHED, REFUSED
from shoal.process.logs import Notice, log
from shoal.process.settings import Settings
from shoal.process.signals import interrupt_on
from shoal.proto.job_pb2 import Job, NodeEntry

_RETURN_SECONDS = 5.0  # from the end of a node's lease, until its task must have returned
_START_SECONDS = 30.0  # a task that has room has registered by then


def run_on_ray(settings: Settings, script: Sequence[str]) -> int:
    assert settings.ray and settings.dir
    path = Path(script[0]).resolve()
    _connect(settings.ray, path.parent, settings.dir)
    nodes = 1 + max(settings.trainer_count, settings.shards)
    settings = replace(settings, nodes=nodes, node_rank=0)
    entry = NodeEntry(trainers=settings.trainer_count, idle=True)
    with Node(_listening_here(settings), entry) as node:
        log.info("the job's folder is %r", str(node.dir))
        settings = replace(settings, token=node.settings.token, head=node.settings.head)
        tasks = _Tasks(node, settings, [path.name, *script[1:]])
        try:
            return tasks.supervise()
        finally:
            tasks.end()


def _connect(address: str, folder: Path, job_dir: Location) -> None:
    inside = isinstance(job_dir, Path) and job_dir.is_relative_to(folder) and job_dir != folder
    environment = {
        "working_dir": str(folder),
        "excludes": [RUNS, *[str(job_dir).removeprefix(str(folder))] * inside],
        "env_vars": {"PYTHONUNBUFFERED": "1"},
    }
    # Ray takes this as a number of attempts. Its own 20 would try a wrong address for 14 minutes.
    os.environ.setdefault("RAY_gcs_server_port_wait_time_s", "1")
    leave = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, runtime_env=environment, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise ShoalError(
            f"Cannot start on the Ray cluster {address!r}: {error}\nRun this on one of its machines, "
            "with --ray auto or the address that `ray start --head` printed."
        ) from None
    signal.signal(signal.SIGTERM, leave)  # which Ray has replaced


def _listening_here(settings: Settings) -> Settings:
    """At the address by which Ray's other machines know this one."""
    own = addresses.join(ray.util.get_node_ip_address(), 0)
    return replace(settings, listen=settings.listen or own)


class _Exit(NamedTuple):
    status: int
    gave_up: bool  # so the status says nothing of a job that goes on


def _run_node(settings: Settings, script: list[str] | None) -> _Exit:
    def cancelled(_: int) -> NoReturn:
        raise KeyboardInterrupt

    interrupt_on(signal.SIGINT, cancelled)
    logs.configure("run", settings)
    try:
        with Launcher(_listening_here(settings), script) as launcher:
            return _Exit(launcher.supervise(), bool(launcher.failure))
    except ShoalError as error:
        log.error("%s", error)
        return _Exit(REFUSED, True)


class _Task(NamedTuple):
    rank: int
    trains: bool  # or else it is there only for a shard


class _Tasks:
    def __init__(self, node: Node, settings: Settings, script: list[str]) -> None:
        self._watcher, self._run = node.watcher, Run(node.watcher)
        self._settings, self._script = settings, script
        self._submitted: set[_Task] = set()  # and still wanted
        self._pending: dict[Any, _Task] = {}  # that have not returned, by their references
        self._seen: dict[int, float] = {}  # when each rank was last registered
        self._exits: list[_Exit] = []
        self._began = time.monotonic()

    def supervise(self) -> int:
        """Return the status to exit with."""
        no_room = Notice(logging.INFO, after=_START_SECONDS)
        while True:
            view, now, ended = self._watcher.view, time.monotonic(), self._run.ended
            self._seen |= dict.fromkeys(view.nodes, now)
            if not ended:
                self._resize()
            trainers = {task for task in self._pending.values() if task.trains} & self._submitted
            placed = {
                t for t in trainers if now < self._seen.get(t.rank, -math.inf) + _RETURN_SECONDS
            }
            if ended:  # a task that got room now would start the job again
                self._cancel(self._submitted - placed)
            if placed and view.job.state == Job.RUNNING:
                self._exits = [each for each in self._exits if not each.gave_up]
            if not placed and (ended or self._is_given_up(bool(trainers), now)):
                return self._status(view.job)
            count = len(trainers - placed)
            no_room.show(f"waiting for Ray to have room for {count} of the trainers" * bool(count))
            self._collect()

    def end(self) -> None:
        """Each node ends its processes in order, and so the job takes a last checkpoint."""
        self._cancel(set(self._submitted))
        pending, patience = list(self._pending), self._settings.grace_period + _RETURN_SECONDS
        ray.wait(pending, num_returns=len(pending), timeout=patience)

    def _status(self, job: Job) -> int:
        if not self._exits and job.state != Job.FINISHED:
            log.error("the job has no trainer left%s", job.reason and f": {job.reason}")
            return FAILED
        return max((each.status for each in self._exits), default=FINISHED)

    def _is_given_up(self, some_wait: bool, now: float) -> bool:
        """While no trainer is placed. One bad machine may fail before the others have begun."""
        if not some_wait:
            # A cancelled task that has yet to return may hold the rank of a trainer still to come.
            return not self._pending.keys() - self._references(self._submitted)
        starting = now < self._began + _START_SECONDS
        return any(not (each.gave_up and starting) for each in self._exits)

    def _resize(self) -> None:
        view, settings = self._watcher.view, self._settings
        trainers = view.wanted_trainers(settings.trainer_count)
        count = max(trainers, view.wanted_shards(settings.shards))
        wanted = {_Task(number + 1, number < trainers) for number in range(count)}
        self._cancel(self._submitted - wanted)
        taken = {task.rank for task in self._pending.values()}
        for task in sorted(task for task in wanted - self._submitted if task.rank not in taken):
            self._pending[self._submit(task, count + 1)] = task
            self._submitted.add(task)

    def _submit(self, task: _Task, nodes: int) -> Any:
        settings = self._settings
        needs = {"CPU": settings.threads or 1} | settings.trainer_resources if task.trains else {}
        options = {"num_cpus": needs.pop("CPU", 0), "num_gpus": needs.pop("GPU", 0)}
        remote = ray.remote(max_retries=-1, max_calls=1, scheduling_strategy="SPREAD")(_run_node)
        own = replace(settings, nodes=nodes, node_rank=task.rank, trainers=1)
        try:
            configured = remote.options(name=f"node-{task.rank}", resources=needs, **options)
            return configured.remote(own, self._script if task.trains else None)
        except ValueError as error:
            raise ShoalError(f"Ray refuses --ray-resources: {error}") from None

    def _references(self, tasks: set[_Task]) -> list[Any]:
        return [reference for reference, task in self._pending.items() if task in tasks]

    def _cancel(self, tasks: set[_Task]) -> None:
        for reference in self._references(tasks):
            ray.cancel(reference)
        self._submitted -= tasks

    def _collect(self) -> None:
        self._watcher.pause(TICK_SECONDS)
        for reference in ray.wait(list(self._pending), timeout=0)[0]:
            if (task := self._pending.pop(reference)) in self._submitted:
                self._exits += [_exit_of(reference, task)] * task.trains


def _exit_of(reference: Any, task: _Task) -> _Exit:
    try:
        return _Exit(*ray.get(reference))
    except ray.exceptions.RayError as error:
        log.error("Ray cannot run node %d. Is Shoal installed there? %s", task.rank, error)
        return _Exit(REFUSED, True)
