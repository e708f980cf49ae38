"""Means weighted by records, as messages carry them. Pure."""

from collections.abc import Mapping

from shoal.proto import job_pb2


def add_to_means(
    means: Mapping[str, job_pb2.Mean], values: Mapping[str, float], records: int
) -> None:
    """`means` is a message's map, which makes an entry on first use."""
    for name, value in values.items():
        mean = means[name]
        mean.sum += value * records
        mean.weight += records


def means_of(means: Mapping[str, job_pb2.Mean]) -> dict[str, float]:
    return {name: mean.sum / mean.weight for name, mean in sorted(means.items()) if mean.weight}
