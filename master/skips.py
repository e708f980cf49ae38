"""Whether the skips in a ledger are more than the user allows."""

import numpy as np

from shoal.data.catalog import Catalog
from shoal.errors import ShoalError
from shoal.job.agenda import MOST_SKIPPED_STEPS
from shoal.proto import job_pb2


def check_skips(ledger: job_pb2.Ledger, catalog: Catalog, most_bad: int, last_step: int) -> None:
    # A record that is bad in every epoch counts once.
    bad = {skip.record: skip.reason for skip in ledger.skips if skip.HasField("record")}
    # A stream has set aside the files with too many. One that was found too late must not end it.
    if len(bad) > most_bad and not catalog.segment.number:
        record, reason = list(bad.items())[most_bad]
        raise ShoalError(
            f"The dataset has more than max_bad_records={most_bad} bad records. The next is "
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
