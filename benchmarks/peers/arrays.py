"""The workloads' batches for peers that have no torch."""

import numpy as np

from benchmarks.support.common import BATCH, BATCHES, FIELDS, ROWS, WIDTHS


def make_batches(workload, seed):
    """Inputs and targets, each of shape [BATCHES, batch, width]."""
    rng, shape = np.random.default_rng(seed), (BATCHES, BATCH[workload])
    if workload == "sparse":
        draws = rng.zipf(1.1, (*shape, FIELDS)) % ROWS  # reduced first: no int64 overflow
        ids = (draws * 2654435761 + np.arange(FIELDS) * 97) % ROWS
        return ids, rng.integers(0, 2, (*shape, 1)).astype("float32")
    x = rng.standard_normal((*shape, WIDTHS[workload][0]), dtype="float32")
    return x, rng.integers(0, 10, (*shape, 1)) if workload == "dense" else x.sum(-1, keepdims=True)
