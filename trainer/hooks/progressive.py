"""Progressive validation: a stream's metrics on each batch, from before it was trained on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shoal.job.scores import MOST_SCORE_BYTES
from shoal.process.logs import log
from shoal.proto import job_pb2
from shoal.trainer.failures import summary
from shoal.trainer.model.metrics import Metrics
from shoal.trainer.model.objective import Objective


class Progressive:
    """A batch's states travel with its gradients, so each counts exactly as often as those."""

    def __init__(self, metrics: Metrics, streams: bool) -> None:
        self._metrics, self.wanted = metrics, streams and bool(metrics.names)

    def running(self, objective: Objective) -> Callable[[nn.Module, Any], torch.Tensor | None]:
        """From a model and a batch to the loss."""

        def run(model: nn.Module, batch: Any) -> torch.Tensor | None:
            if not self.wanted:
                return objective.run(model, batch)[0]
            with self._metrics.watching_loss():
                loss, arguments = objective.run(model, batch)
            with torch.no_grad():
                self._metrics.update(
                    tuple(a.detach() if torch.is_tensor(a) else a for a in arguments)
                )
            return loss

        return run

    def begin_batch(self) -> None:
        if self.wanted:
            self._metrics.reset()

    def of_batch(self) -> tuple[bytes, ...]:
        return (self._metrics.pack(for_shard=True),) if self.wanted else ()

    def reports(self, name: str) -> bool:
        """A metric with several values gives each a suffix."""
        ours = tuple(f"train_{each}_" for each in self._metrics.names)
        return self.wanted and f"{name}_".startswith(ours)

    def merge(self, scores: job_pb2.Scores) -> dict[str, float]:
        """Over a segment. One that is too small or too large for a metric does not end the job."""
        if scores.lost:
            log.warning(
                "the metrics' states for this segment are over %d MiB, so it has no train_ metrics; "
                "use ones of a fixed size, such as AUROC(thresholds=200)",
                MOST_SCORE_BYTES >> 20,
            )
        if not (self.wanted and scores.states) or scores.lost:
            return {}
        try:
            return {f"train_{n}": v for n, v in self._metrics.merge([scores.states], {}).items()}
        except Exception as error:
            log.warning("this segment has no train_ metrics: %s", summary(error))
            return {}
