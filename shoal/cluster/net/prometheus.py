"""Serves a process's figures to Prometheus."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from shoal.cluster.net import addresses
from shoal.errors import ShoalError
from shoal.process.settings import Settings


class Figure(NamedTuple):
    name: str  # a counter's ends in _total
    help: str
    value: float
    labels: Mapping[str, str] = {}


Collect = Callable[[], Iterable[Figure]]


def serve_metrics(settings: Settings, collect: Collect) -> str:
    """Return the address that they can be scraped from."""
    import prometheus_client as client  # here, since most processes serve none

    assert settings.metrics
    host, port = addresses.split(settings.metrics)
    registry = client.CollectorRegistry()
    client.ProcessCollector(registry=registry)
    registry.register(_Collector(collect, settings.job or ""))
    try:
        server, _ = client.start_http_server(port, host, registry)
    except OSError as error:
        raise ShoalError(
            f"Cannot serve metrics on {settings.metrics!r}: {error.strerror}. Give --metrics an "
            "address of this machine and a free port."
        ) from None
    return addresses.join(addresses.reachable(host, settings), server.server_port)


class _Collector:
    def __init__(self, figures: Collect, job: str) -> None:
        # Prometheus keeps the label "job" for itself.
        self._figures, self._labels = figures, {"job_name": job.encode(errors="replace").decode()}

    def collect(self) -> Iterable[Any]:
        from prometheus_client import Metric

        families: dict[str, Metric] = {}
        for name, help, value, labels in self._figures():
            family = name.removesuffix("_total")
            kind = "gauge" if family == name else "counter"
            metric = families.setdefault(name, Metric(f"shoal_{family}", help, kind))
            metric.add_sample(f"shoal_{name}", {**self._labels, **labels}, value)
        return families.values()
