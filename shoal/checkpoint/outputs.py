"""What a finished job leaves for its user, made from the final checkpoint."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import chain, groupby

import numpy as np

from shoal.checkpoint.weights import Weights
from shoal.data.catalog import Catalog
from shoal.data.plan import Plan
from shoal.data.stream.log import read_segment
from shoal.data.stream.set_aside import read_set_aside
from shoal.files import Location, replacing
from shoal.job.folder import MODEL_FILE
from shoal.proto import job_pb2

SKIPPED_FILE = "skipped.jsonl"


@dataclass(frozen=True)
class Skipped:
    """A batch, or one bad record, that an epoch did not train on.

    Each of `records` is (file, record counted from 1), or (None, index) for a DataLoader. A file
    that a stream has set aside is (file, 0).
    """

    epoch: int
    reason: str
    records: tuple[tuple[str | None, int], ...]


def list_skipped(job_dir: Location, manifest: job_pb2.Manifest) -> Iterator[Skipped]:
    if not manifest.stream:
        plan = Plan(manifest.spec, manifest.plan)
        yield from _named(manifest.ledger.skips, plan, Catalog(manifest.files))
        return
    folder = job_dir / manifest.stream
    for epoch, skips in groupby(manifest.ledger.skips, lambda skip: skip.batch.epoch):
        segment = read_segment(folder, epoch + 1)
        yield from _named(skips, Plan(manifest.spec, segment.plan), Catalog(segment.files))
    for path, each in read_set_aside(folder).items():
        yield Skipped(each.epoch, each.reason, ((path, 0),))


def _named(skips: Iterable[job_pb2.Skip], plan: Plan, catalog: Catalog) -> Iterator[Skipped]:
    task_records = lru_cache(maxsize=1)(plan.task_records)
    for skip in skips:
        batch = skip.batch
        if skip.items:
            records = np.array(skip.items)
        elif skip.HasField("record"):
            records = np.array([skip.record])
        else:
            start = batch.index * plan.local_size
            records = task_records(batch.epoch, batch.task)[start : start + plan.local_size]
        yield Skipped(batch.epoch, skip.reason, tuple(catalog.places(records)))


def write_outputs(
    job_dir: Location, stage_dir: Location, checkpoint: Location, manifest: job_pb2.Manifest
) -> None:
    """Drafts grow in the checkpoint's folder, where pruning finds what a crash leaves."""
    weights = Weights(checkpoint, manifest)
    with replacing(stage_dir / MODEL_FILE, scratch=checkpoint) as file:
        weights.write_safetensors(file)
    skips = list_skipped(job_dir, manifest)
    if first := next(skips, None):
        with replacing(stage_dir / SKIPPED_FILE, scratch=checkpoint) as file:
            for skipped in chain([first], skips):
                file.write(json.dumps(asdict(skipped)).encode() + b"\n")
    elif manifest.stream:  # a file that was set aside has been mended
        (stage_dir / SKIPPED_FILE).unlink(missing_ok=True)
