"""A job's state, as `shoal status` shows it."""

from typing import Any

import grpc

from shoal.cluster import rpc
from shoal.cluster.view import ENDS, TRAINER, View
from shoal.proto import master_pb2, master_pb2_grpc
from shoal.proto.job_pb2 import Job

_ASK_SECONDS = 1.0


def live_progress(view: View) -> tuple[int, int]:
    """The epoch and step from the master or, failing that, those of the last checkpoint."""
    if view.master and view.job.state == Job.RUNNING:
        with rpc.open_channel(view.master.address) as channel:
            request = master_pb2.StatusRequest(master=view.master.id)
            try:
                reply = master_pb2_grpc.MasterStub(channel).Status(request, timeout=_ASK_SECONDS)
            except grpc.RpcError:
                reply = master_pb2.StatusReply()
        if reply.HasField("step"):
            return reply.epoch, reply.step
    return view.job.epoch, view.job.step


def status(view: View) -> dict[str, Any]:
    job = view.job
    ended = job.state in ENDS
    epoch, step = live_progress(view)
    active = {shard.id for shard in job.shards} | ({view.master.id} if view.master else set())
    return {
        "state": _state(view),
        "waiting_for": None if ended else view.waiting_for() or None,
        "reason": job.reason if ended else None,
        "epoch": epoch,
        "step": step,
        "generation": job.generation,
        "pservers": job.pservers,
        "dir": job.dir or None,
        "checkpoint": job.checkpoint or None,
        "checkpoint_step": job.step,
        "members": [
            {
                "role": member.role,
                "id": member.id,
                "host": member.host,
                "pid": member.pid,
                "standby": member.role != TRAINER and member.id not in active,
            }
            for member in view.members.values()
        ],
    }


def _state(view: View) -> str:
    job = view.job
    if job.state in ENDS:
        return "finished" if job.state == Job.FINISHED else "failed"
    if not view.master or job.state == Job.WAITING:
        return "waiting"
    if not view.serves(job.generation):
        return "recovering"
    return "running" if view.staying(TRAINER) else "waiting"
