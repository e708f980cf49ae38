"""Runs a job on a Ray cluster. Each of its nodes is a task, which Ray places and runs again if it dies.

The calling process is node 0. It runs no roles, but serves the store unless there is an etcd.
"""

import logging
import math
import signal
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray

from shoal.cluster.net import addresses
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.job.folder import RUNS
from shoal.job.run import Run
from shoal.launch.local import TICK_SECONDS, Launcher
from shoal.launch.node import Node
from shoal.process import logs
from shoal.process.exits import FAILED, REFUSED
from shoal.process.logs import log
from shoal.process.settings import Settings
from shoal.proto.job_pb2 import Job

_RETURN_SECONDS = 5.0  # from the end of a node's lease, until its task must have returned


def run_on_ray(settings: Settings, script: Sequence[str]) -> int:
    assert settings.ray and settings.dir
    path = Path(script[0]).resolve()
    _connect(settings.ray, path.parent, settings.dir)
    nodes = 1 + max(settings.trainer_count, settings.shards)
    settings = replace(settings, nodes=nodes, node_rank=0)
    with Node(_listening_here(settings), trainers=settings.trainer_count, idle=True) as node:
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
    leave = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, runtime_env=environment, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise ShoalError(
            f"Cannot start on the Ray cluster {address!r}: {error} Run this on one of its machines, "
            "with --ray auto or the address that `ray start --head` printed."
        ) from None
    signal.signal(signal.SIGTERM, leave)  # which Ray has replaced


def _listening_here(settings: Settings) -> Settings:
    """At the address by which Ray's other machines know this one."""
    own = addresses.join(ray.util.get_node_ip_address(), 0)
    return replace(settings, listen=settings.listen or own)


def _run_node(settings: Settings, script: list[str] | None) -> int:
    logs.configure("run", settings)
    try:
        with Launcher(_listening_here(settings), script) as launcher:
            return launcher.supervise()
    except ShoalError as error:
        log.error("%s", error)
        return REFUSED


class _Task(NamedTuple):
    rank: int
    trains: bool  # or else it is there only for a shard


class _Tasks:
    def __init__(self, node: Node, settings: Settings, script: list[str]) -> None:
        self._watcher, self._run = node.watcher, Run(node.watcher)
        self._settings, self._script = settings, script
        self._wanted: set[_Task] = set()
        self._running: dict[Any, _Task] = {}  # or waiting for room, by their references
        self._cancelled: list[Any] = []
        self._seen: dict[int, float] = {}  # when each rank was last registered
        self._statuses: list[int] = []

    def supervise(self) -> int:
        """Return the status to exit with."""
        while True:
            view, now = self._watcher.view, time.monotonic()
            self._seen |= dict.fromkeys(view.nodes, now)
            training = [
                task
                for task in self._running.values()
                if task.trains and now - self._seen.get(task.rank, -math.inf) < _RETURN_SECONDS
            ]
            if not training and (self._statuses or self._run.ended):
                return max(self._statuses, default=FAILED * (view.job.state == Job.FAILED))
            if self._run.ended:  # a task that got room now would start the job again
                self._cancel(set(self._running.values()) - set(training))
            else:
                self._resize()
            if training and view.job.state == Job.RUNNING:
                self._statuses.clear()  # it goes on without the nodes that have given up
            self._collect()

    def end(self) -> None:
        """Each node ends its processes in order, and so the job takes a last checkpoint."""
        self._cancel(set(self._running.values()))
        count, patience = len(self._cancelled), self._settings.grace_period + _RETURN_SECONDS
        ray.wait(self._cancelled, num_returns=count, timeout=patience)

    def _resize(self) -> None:
        view, settings = self._watcher.view, self._settings
        trainers = view.wanted_trainers(settings.trainer_count)
        count = max(trainers, view.wanted_shards(settings.shards))
        wanted = {_Task(number + 1, number < trainers) for number in range(count)}
        self._cancel(self._wanted - wanted)
        for task in sorted(wanted - self._wanted):
            self._running[self._submit(task, count + 1)] = task
        self._wanted = wanted

    def _submit(self, task: _Task, nodes: int) -> Any:
        settings = self._settings
        needs = {"CPU": settings.threads or 1} | settings.trainer_resources if task.trains else {}
        options = {"num_cpus": needs.pop("CPU", 0), "num_gpus": needs.pop("GPU", 0)}
        remote = ray.remote(max_retries=-1, max_calls=1, scheduling_strategy="SPREAD")(_run_node)
        return remote.options(name=f"node-{task.rank}", resources=needs, **options).remote(
            replace(settings, nodes=nodes, node_rank=task.rank, trainers=1),
            self._script if task.trains else None,
        )

    def _cancel(self, tasks: set[_Task]) -> None:
        for reference in [r for r, task in self._running.items() if task in tasks]:
            del self._running[reference]
            ray.cancel(reference)
            self._cancelled.append(reference)

    def _collect(self) -> None:
        self._watcher.pause(TICK_SECONDS)
        for reference in ray.wait(list(self._running), timeout=0)[0]:
            task = self._running.pop(reference)
            try:
                status = ray.get(reference)
            except ray.exceptions.RayError as error:
                log.error("Ray cannot run node %d. Is Shoal installed there? %s", task.rank, error)
                status = REFUSED
            self._statuses += [status] * task.trains
