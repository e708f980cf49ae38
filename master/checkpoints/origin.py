"""The checkpoint that `fit(ckpt_path=)` names, as a job can go on from it."""

from shoal.checkpoint.listing import find_checkpoint
from shoal.checkpoint.manifest import read_manifest
from shoal.checkpoint.weights import Weights
from shoal.data.index import check_unchanged
from shoal.errors import JobMismatchError, ShoalError, StorageError
from shoal.files import Location, location
from shoal.job.spec import check_same
from shoal.proto import job_pb2

_WEIGHTS_ONLY = "To start a new job from its weights, call shoal.load before fit."


def read_origin(origin: str, ours: job_pb2.Manifest) -> tuple[Location, job_pb2.Manifest]:
    if location(origin).is_file():
        raise ShoalError(f"ckpt_path {origin!r} is a file, not a checkpoint. {_WEIGHTS_ONLY}")
    if not (folder := find_checkpoint(location(origin))):
        raise ShoalError(f"ckpt_path {origin!r} holds no checkpoint. Name one, or leave it out.")
    theirs = read_manifest(folder)
    try:
        check_same(theirs.spec, ours.spec)
        check_unchanged(theirs.files, ours.files)
        if theirs.stream != ours.stream:
            raise JobMismatchError("Its stream has another log of what has been trained.")
        if theirs.plan != ours.plan:
            raise JobMismatchError("Its epochs are cut into other tasks.")
    except JobMismatchError as error:
        raise ShoalError(
            f"ckpt_path {origin!r} is another job's. {error} {_WEIGHTS_ONLY}"
        ) from None
    Weights(folder, theirs)  # which checks its files
    ledger = theirs.ledger
    ledger.stop = ledger.save = ledger.hooks.begun = False
    ledger.hooks.ClearField("stopped_short_of")
    return folder, theirs


def peek(origin: str) -> job_pb2.Manifest | None:
    """What is wrong with it is left for `read_origin` to say."""
    try:
        folder = find_checkpoint(location(origin))
        return read_manifest(folder) if folder and folder.is_dir() else None
    except StorageError:
        raise
    except ShoalError:
        return None
