"""Whether the skips in a ledger are more than the user allows."""

import numpy as np

from shoal.data.catalog import Catalog
from shoal.errors import ShoalError
from shoal.job.agenda import MOST_SKIPPED_STEPS
from shoal.proto import job_pb2


def check_skips(ledger: job_pb2.Ledger, catalog: Catalog, most_bad: int, last_step: int) -> None:
    for bad in _bad_records(ledger, catalog):
        if len(bad) <= most_bad:
            continue
        record, reason = list(bad.items())[most_bad]
        whole = "A file of the stream" if catalog.segment.number else "The dataset"
        raise ShoalError(
            f"{whole} has more than max_bad_records={most_bad} bad records. The next is "
            f"{catalog.name(np.array([record]))}: {reason}. Mend them, or raise max_bad_records."
        )
    if ledger.diverged:
        raise ShoalError(
            f"The job has diverged: it skipped {MOST_SKIPPED_STEPS:,} steps in a row, the last "
            f"because of: {ledger.skips[-1].reason}. Lower the learning rate, or check the data "
            "and the model."
        )
    if ledger.steps and not ledger.records and (ledger.epoch or ledger.steps >= last_step):
        raise ShoalError(
            f"Every batch was skipped, the first because of: {ledger.skips[0].reason}. "
            "Nothing was trained; check decode and the model."
        )


def _bad_records(ledger: job_pb2.Ledger, catalog: Catalog) -> list[dict[int, str]]:
    """Those that count together: a dataset's over all epochs, or each file's of a segment."""
    skips = [skip for skip in ledger.skips if skip.HasField("record")]
    if not (number := catalog.segment.number):
        return [{skip.record: skip.reason for skip in skips}]
    skips = [skip for skip in skips if skip.batch.epoch == number - 1]
    files, _ = catalog.locate(np.array([skip.record for skip in skips], np.int64))
    by_file: dict[int, dict[int, str]] = {}
    for file, skip in zip(files.tolist(), skips, strict=True):
        by_file.setdefault(file, {})[skip.record] = skip.reason
    return list(by_file.values())
