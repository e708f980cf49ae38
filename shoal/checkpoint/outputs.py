"""What a finished job leaves for its user, made from the final checkpoint."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache

import numpy as np

from shoal.checkpoint.weights import Weights
from shoal.data.catalog import Catalog
from shoal.data.plan import Plan
from shoal.files import Location, replacing
from shoal.job.folder import MODEL_FILE
from shoal.proto import job_pb2

SKIPPED_FILE = "skipped.jsonl"


@dataclass(frozen=True)
class Skipped:
    """A batch, or one bad record, that an epoch did not train on.

    Each of `records` is (file, record counted from 1), or (None, index) for a DataLoader.
    """

    epoch: int
    reason: str
    records: tuple[tuple[str | None, int], ...]


def list_skipped(manifest: job_pb2.Manifest) -> Iterator[Skipped]:
    plan, catalog = Plan(manifest.spec, manifest.plan), Catalog(manifest.files)
    task_records = lru_cache(maxsize=1)(plan.task_records)
    for skip in manifest.ledger.skips:
        batch = skip.batch
        if skip.items:
            records = np.array(skip.items)
        elif skip.HasField("record"):
            records = np.array([skip.record])
        else:
            start = batch.index * plan.batch_size
            records = task_records(batch.epoch, batch.task)[start : start + plan.batch_size]
        yield Skipped(batch.epoch, skip.reason, tuple(catalog.places(records)))


def write_outputs(job_dir: Location, checkpoint: Location, manifest: job_pb2.Manifest) -> None:
    """Drafts grow in the checkpoint's folder, where pruning finds what a crash leaves."""
    weights = Weights(checkpoint, manifest)
    with replacing(job_dir / MODEL_FILE, scratch=checkpoint) as file:
        weights.write_safetensors(file)
    if manifest.ledger.skips:
        with replacing(job_dir / SKIPPED_FILE, scratch=checkpoint) as file:
            for skipped in list_skipped(manifest):
                file.write(json.dumps(asdict(skipped)).encode() + b"\n")
