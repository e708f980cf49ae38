"""What a model average stores for each trained tensor, and the weights that follow from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.proto import job_pb2

AVERAGE, CURRENT, PREVIOUS = "average", "average_current", "average_previous"


def average_fields(averaging: job_pb2.Averaging) -> dict[str, str]:
    """Each field's dtype. A sum of thousands of terms would lose its low digits in float32."""
    if averaging.HasField("decay"):
        return {AVERAGE: "float32"}
    return {CURRENT: "float64", PREVIOUS: "float32"}


def average_of(
    weights: NDArray[Any], fields: Mapping[str, NDArray[Any]], counts: job_pb2.Averaged
) -> NDArray[np.float32]:
    if not (steps := counts.current + counts.previous):
        return weights
    if AVERAGE in fields:
        return fields[AVERAGE]
    return np.asarray((fields[CURRENT] + fields[PREVIOUS]) / steps, np.float32)
