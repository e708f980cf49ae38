"""A job's state, as `shoal status` shows it."""

import math
import time
from typing import Any

from shoal.cluster.net.rpc import CallError
from shoal.cluster.peers import Peers
from shoal.cluster.view import ENDS, PSERVER, TRAINER, View
from shoal.job import timing
from shoal.proto import master_pb2
from shoal.proto.job_pb2 import Job, Member, Report, StreamReport

ASK_SECONDS = 1.0


def ask_master(view: View, peers: Peers | None) -> tuple[master_pb2.StatusReply, str]:
    """The master's figures or, failing that, the last checkpoint's and why."""
    job, trouble = view.job, ""
    if peers and view.master and job.state == Job.RUNNING:
        request = master_pb2.StatusRequest(master=view.master.id)
        try:
            if (reply := peers.ask(view.master, "Status", request, ASK_SECONDS)).HasField("step"):
                return reply, ""
        except CallError as error:
            trouble = str(error)
    return master_pb2.StatusReply(epoch=job.epoch, step=job.step, report=job.report), trouble


def status(view: View, peers: Peers | None) -> dict[str, Any]:
    job, state, (live, trouble) = view.job, state_of(view), ask_master(view, peers)
    ended, report = job.state in ENDS, live.report
    metrics = dict(job.report.metrics) | dict(report.metrics)
    if (
        state != "running" or report.stream.waits
    ) and not ended:  # it has no speed, whatever it had
        live = master_pb2.StatusReply(epoch=live.epoch, step=live.step)
    moving = state == "running" and report.steps_per_second > 0 and report.total_steps
    waiting_for = view.waiting_for("data" if report.stream.waits else "")
    left = max(0, report.total_steps - live.step)
    return {
        "state": state,
        "waiting_for": waiting_for if waiting_for and goes_on(view) else None,
        "reason": job.reason if ended else None,
        "stage": job.stage + 1,
        "epoch": live.epoch,
        "step": live.step,
        "total_steps": report.total_steps or None,
        "seconds_left": left / report.steps_per_second if moving else None,
        **_speed(live.report),
        # JSON has no NaN.
        "metrics": {n: v if math.isfinite(v) else None for n, v in sorted(metrics.items())},
        "stream": _stream(report.stream) if report.HasField("stream") else None,
        "generation": job.generation,
        "pservers": job.pservers,
        "dir": job.dir or None,
        "checkpoint": job.checkpoint or None,
        "checkpoint_step": job.step,
        "checkpoint_age": checkpoint_age(job),
        "checkpoint_interval": job.checkpoint_interval if job.generation else None,
        "recoveries": [{"time": r.time, "cause": r.cause, "step": r.step} for r in job.recoveries],
        "members": [_member(member, view, live) for member in view.members.values()],
        "trouble": trouble or None,
    }


def goes_on(view: View) -> bool:
    """Whether there may be more to see."""
    return view.job.state not in ENDS or (view.between_fits and bool(view.members))


def checkpoint_age(job: Job) -> float | None:
    return max(0.0, time.time() - job.checkpoint_time) if job.checkpoint_time else None


def newest_age(stream: StreamReport) -> float | None:
    """Of the newest file that has been trained."""
    return max(0.0, time.time() - stream.trained.newest) if stream.trained.files else None


def _stream(stream: StreamReport) -> dict[str, Any]:
    return {
        "files_trained": stream.trained.files,
        "backlog": stream.backlog,
        "unfinished": stream.unfinished,
        "newest_age": newest_age(stream),
        "set_aside": stream.set_aside,
        "last_set_aside": stream.last_set_aside or None,
    }


def _speed(report: Report) -> dict[str, Any]:
    spent = report.timing
    return {
        "samples_per_second": report.samples_per_second if spent.batches else None,
        "staleness": timing.staleness(spent),
        "batch_seconds": timing.per_batch(spent) or None,
        "bottleneck": timing.bottleneck(spent),
    }


def _member(member: Member, view: View, live: master_pb2.StatusReply) -> dict[str, Any]:
    active = {shard.id for shard in view.job.shards} | ({view.master.id} if view.master else set())
    standby = member.role != TRAINER and member.id not in active
    speed = _speed(live.trainers[member.id])
    if member.role == PSERVER and not standby:  # every batch goes to every shard
        speed["samples_per_second"] = _speed(live.report)["samples_per_second"]
    return {
        "role": member.role,
        "id": member.id,
        "host": member.host,
        "pid": member.pid,
        "standby": standby,
        "address": member.address or None,
        "metrics_address": member.metrics or None,
        "lane": live.trainers[member.id].lane or None,
        **speed,
    }


def state_of(view: View) -> str:
    job = view.job
    if job.state in ENDS:
        return "finished" if job.state == Job.FINISHED else "failed"
    if not view.master or job.state == Job.WAITING:
        return "waiting"
    if not view.serves(job.generation):
        return "recovering"
    return "running" if view.staying(TRAINER) else "waiting"
