"""Tries `decode` on a sample of each new file of a stream, before the master takes the file."""

from contextlib import closing
from copy import copy

import numpy as np
import torch

from shoal.data.catalog import Catalog
from shoal.data.plan import BatchId, Plan
from shoal.errors import ShoalError, StorageError
from shoal.files import Location
from shoal.proto import job_pb2
from shoal.proto.master_pb2 import Verdict
from shoal.trainer.batches.feed import Feed, is_the_machines
from shoal.trainer.batches.sources import Source
from shoal.trainer.failures import STORAGE

_SAMPLE_RECORDS = 1 << 14  # of a segment
_LEAST_BATCHES, _MOST_BATCHES = 2, 256  # of a file: its first, its last, and evenly between


def vet(source: Source, draft: job_pb2.Segment, job_dir: Location) -> list[Verdict]:
    """Raises what is no file's fault."""
    wanted = _SAMPLE_RECORDS // (len(draft.files) * source.described.batch_size)
    batches, verdicts = min(_MOST_BATCHES, max(_LEAST_BATCHES, wanted)), []
    spec = job_pb2.Spec(data=job_pb2.Data(batch_size=source.described.batch_size))
    for file, version in zip(draft.files, draft.versions, strict=True):
        alone, own = copy(draft), copy(source)
        del alone.files[:]
        alone.files.append(file)
        own.open(catalog := Catalog.of_segment(alone), job_dir)
        plan = Plan(spec, job_pb2.Plan(records=file.records, task_batches=1))
        with closing(Feed(own, plan, catalog, torch.device("cpu"))) as feed:
            refusal = _refusal(feed, batches, source.max_bad_records)
        verdicts.append(Verdict(path=file.path, version=version, refusal=refusal))
    return verdicts


def _refusal(feed: Feed, batches: int, most_bad: int) -> str:
    bad: list[job_pb2.Skip] = []
    for task in np.unique(np.linspace(0, feed.plan.tasks - 1, batches).round()).tolist():
        try:
            bad += feed.get(batch := BatchId(0, int(task), 0)).skips
        except StorageError:
            raise
        except ShoalError as error:
            return str(error)
        except Exception as error:
            if is_the_machines(error):
                raise
            if (failure := feed.blame(batch, error)).kind == STORAGE:
                raise failure from None
            return failure.headline
        if len(bad) > most_bad:
            return (
                f"Decoding {feed.catalog.name(np.array([bad[0].record]))} raised {bad[0].reason}. "
                f"The file has more than max_bad_records={most_bad} such records."
            )
    return ""
