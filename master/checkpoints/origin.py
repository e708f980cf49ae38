"""The checkpoint that `fit(ckpt_path=)` names, as a job can go on from it."""

from pathlib import Path

from shoal.checkpoint.listing import find_checkpoint
from shoal.checkpoint.manifest import read_manifest
from shoal.checkpoint.parts import Parts
from shoal.data.index import check_unchanged
from shoal.errors import JobMismatchError, ShoalError
from shoal.job.spec import check_same
from shoal.proto import job_pb2

_WEIGHTS_ONLY = "To start a new job from its weights, call shoal.load before fit."


def read_origin(origin: str, ours: job_pb2.Manifest) -> tuple[Path, job_pb2.Manifest]:
    if Path(origin).is_file():
        raise ShoalError(f"ckpt_path {origin!r} is a file, not a checkpoint. {_WEIGHTS_ONLY}")
    if not (folder := find_checkpoint(Path(origin))):
        raise ShoalError(f"ckpt_path {origin!r} holds no checkpoint. Name one, or leave it out.")
    theirs = read_manifest(folder)
    try:
        check_same(theirs.spec, ours.spec)
        check_unchanged(theirs.files, ours.files)
        if theirs.plan != ours.plan:
            raise JobMismatchError("Its epochs are cut into other tasks.")
    except JobMismatchError as error:
        raise ShoalError(
            f"ckpt_path {origin!r} is another job's. {error} {_WEIGHTS_ONLY}"
        ) from None
    Parts(folder, theirs)
    ledger = theirs.ledger
    ledger.stop = ledger.save = ledger.hooks.begun = False
    ledger.hooks.ClearField("stopped_short_of")
    return folder, theirs
