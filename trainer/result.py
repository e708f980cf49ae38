"""What `fit` returns."""

from dataclasses import dataclass
from pathlib import Path

from shoal.checkpoint import folders
from shoal.checkpoint.outputs import Skipped, list_skipped
from shoal.files import for_users, location
from shoal.job.folder import MODEL_FILE, stage_folder
from shoal.job.means import metrics_of
from shoal.proto import job_pb2


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished fit. It is the same in every trainer.

    Attributes:
        epochs: The epochs that the job has completed, over all its runs.
        steps: Its steps, likewise. A skipped batch counts.
        metrics: The last `callback_metrics`, such as "train_loss" and "val_loss".
        stop_reason: "max_epochs", "max_steps", "should_stop", "idle" or "stopped".
        skipped: Each batch, bad record or file of a stream that was not trained on.
        model_path: The final weights, for safetensors and `load_state_dict`.
        best_path: The best checkpoint, if a ModelCheckpoint has a monitor. In a bucket, both are URLs.
    """

    epochs: int
    steps: int
    metrics: dict[str, float]
    stop_reason: str
    skipped: list[Skipped]
    model_path: Path | str
    best_path: Path | str | None = None


def result_of(job: job_pb2.Job, manifest: job_pb2.Manifest) -> Result:
    ledger, folder = manifest.ledger, stage_folder(job.dir, job.stage)
    return Result(
        epochs=ledger.epoch,
        steps=ledger.steps,
        metrics=metrics_of(ledger),
        stop_reason=job.reason,
        skipped=list(list_skipped(location(job.dir), manifest)),
        model_path=for_users(folder / MODEL_FILE),
        best_path=for_users(folders.folder(folder, best)) if (best := ledger.hooks.best) else None,
    )
