"""A master's metrics for Prometheus."""

from collections.abc import Iterator

from shoal.cluster.net.prometheus import Figure
from shoal.cluster.view import MASTER, PSERVER, TRAINER, View
from shoal.job.status import checkpoint_age, newest_age
from shoal.job.timing import per_batch, staleness
from shoal.proto.job_pb2 import StreamReport
from shoal.proto.master_pb2 import StatusReply


def master_figures(view: View, status: StatusReply | None) -> Iterator[Figure]:
    """Only the master that leads has a `status`, so that each of the job's figures is there once."""
    yield Figure("master_leading", "Whether this master leads.", status is not None)
    if status is None:
        return
    job, report = view.job, status.report
    yield Figure("running", "0 while the job waits or recovers.", not view.waiting_for())
    yield Figure("generation", "It rises whenever the shards load a checkpoint.", job.generation)
    yield Figure("term", "It rises with each election.", job.term)
    for role in (MASTER, PSERVER, TRAINER):
        yield Figure("members", "The job's processes.", len(view.staying(role)), {"role": role})
    if (age := checkpoint_age(job)) is not None:
        yield Figure("checkpoint_age_seconds", "Since the last checkpoint.", age)
    if not status.HasField("step"):
        return
    yield Figure("step", "The steps that are applied.", status.step)
    yield Figure("last_step", "The step at which the job ends.", report.total_steps)
    yield Figure("epoch", "Counted from 0.", status.epoch)
    if report.HasField("stream"):
        yield from _stream_figures(report.stream)
    for name, value in report.metrics.items():
        yield Figure("metric", "The loss, and what is logged or validated.", value, {"name": name})
    for phase, seconds in per_batch(report.timing).items():
        yield Figure("batch_seconds", "Where a batch's time goes.", seconds, {"phase": phase})
    if (steps := staleness(report.timing)) is not None:
        rate = report.samples_per_second if view.staying(TRAINER) else 0
        yield Figure("samples_per_second", "Of the whole job.", rate)
        text = "The steps between a batch's weights and its own."
        yield Figure("staleness", text, steps)
    for id in status.trainers.keys() & view.members.keys():
        rate = status.trainers[id].samples_per_second
        yield Figure("trainer_samples_per_second", "Of each trainer.", rate, {"trainer": id})


def _stream_figures(stream: StreamReport) -> Iterator[Figure]:
    yield Figure("stream_files_trained", "Since the stream began.", stream.trained.files)
    yield Figure("stream_backlog_files", "Ready, and not trained yet.", stream.backlog)
    yield Figure("stream_unfinished_files", "Still being written.", stream.unfinished)
    yield Figure("stream_set_aside_files", "Damaged, or unlike the others.", stream.set_aside)
    if (age := newest_age(stream)) is not None:
        yield Figure("stream_newest_age_seconds", "Of the newest trained file.", age)
