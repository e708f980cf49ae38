"""What `fit` returns."""

from dataclasses import dataclass
from pathlib import Path

from shoal.checkpoint.outputs import Skipped, list_skipped
from shoal.cluster.job_dir import MODEL_FILE
from shoal.proto import job_pb2


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished job. It is the same in every trainer.

    Attributes:
        epochs: The epochs that the job has completed, over all its runs.
        steps: Its steps, likewise. A skipped batch counts.
        metrics: Means over the last epoch, weighted by records, such as "train_loss".
        stop_reason: "max_epochs", "max_steps" or "stopped".
        skipped: Each batch or bad record that was not trained on.
        model_path: The final weights, for safetensors and `load_state_dict`.
        best_path: The best checkpoint, if one was kept.
    """

    epochs: int
    steps: int
    metrics: dict[str, float]
    stop_reason: str
    skipped: list[Skipped]
    model_path: Path
    best_path: Path | None = None


def result_of(job: job_pb2.Job, manifest: job_pb2.Manifest) -> Result:
    ledger = manifest.ledger
    return Result(
        epochs=ledger.epoch,
        steps=ledger.steps,
        metrics={name: m.sum / m.weight for name, m in sorted(ledger.metrics.items()) if m.weight},
        stop_reason=job.reason,
        skipped=list(list_skipped(manifest)),
        model_path=Path(job.dir, MODEL_FILE),
    )
