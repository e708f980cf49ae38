"""Means weighted by records or by `batch_weight`, as messages carry them. Pure."""

from collections.abc import Mapping

from shoal.proto import job_pb2


def add_to_means(
    means: Mapping[str, job_pb2.Mean],
    values: Mapping[str, float],
    weight: float,
    shares: Mapping[str, float] = {},
) -> None:
    """`means` is a message's map, which makes an entry on first use.

    A value that stands for only a part of the weight has that in `shares`.
    """
    for name, value in values.items():
        mean, own = means[name], weight * shares.get(name, 1.0)
        mean.sum += value * own
        mean.weight += own


def means_of(means: Mapping[str, job_pb2.Mean]) -> dict[str, float]:
    return {name: mean.sum / mean.weight for name, mean in sorted(means.items()) if mean.weight}


def metrics_of(ledger: job_pb2.Ledger) -> dict[str, float]:
    """The means of the batches' values, and what hooks have logged."""
    return dict(sorted({**means_of(ledger.metrics), **ledger.hooks.metrics}.items()))


def add_to_sums(
    sums: dict[str, list[float]],
    values: Mapping[str, float],
    weight: float,
    shares: Mapping[str, float] = {},
) -> None:
    """As `add_to_means`, at a fraction of the cost: for what runs at every step."""
    for name in values:
        mean, own = sums.setdefault(name, [0.0, 0.0]), weight * shares.get(name, 1.0)
        mean[0] += values[name] * own
        mean[1] += own
