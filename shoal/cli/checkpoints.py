"""The commands that read a job's checkpoints. They need no store and no running job."""

import gzip
import json
from collections.abc import Iterator
from typing import Annotated, Any, BinaryIO, cast

import typer
from numpy.typing import NDArray

from shoal.checkpoint.formats.paddle_tar import write_tar
from shoal.checkpoint.listing import Listed, find_checkpoint, list_checkpoints, warn_of_later_stages
from shoal.checkpoint.manifest import DamagedError, read_manifest
from shoal.checkpoint.weights import Weights
from shoal.cli.options import refusing
from shoal.errors import ShoalError, StorageError, as_storage_error
from shoal.files import given_location, replacing
from shoal.proto.job_pb2 import Manifest
from shoal.tensors.blocks import CARRIERS

_GZIPPED = (".tar.gz", ".tgz")


def checkpoints(
    dir: Annotated[str, typer.Argument(help="A job's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List a job's checkpoints."""
    with refusing("checkpoints"), as_storage_error("the checkpoints"):
        if not (folder := given_location(dir)).is_dir():
            raise ShoalError(f"There is no folder {str(dir)!r}. Name the job's --dir.")
        warn_of_later_stages(folder)
        rows = sorted(_describe(list_checkpoints(folder)), key=lambda row: row["step"])
    if as_json:
        print(json.dumps(rows, indent=2))
    elif not rows:
        print(f"{str(dir)!r} holds no checkpoint yet.")
    else:
        print(f"{'step':>10} {'epoch':>6} {'bytes':>15}  {'':<12} path")
        for row in rows:
            notes = ", ".join(note for note in ("latest", "kept", "best", "damaged") if row[note])
            print("{step:>10} {epoch:>6} {bytes:>15,}  {0:<12} {path}".format(notes, **row))


def export(
    path: Annotated[str, typer.Argument(help="A job's folder, or one checkpoint.")],
    out: Annotated[str, typer.Argument(help="A .safetensors, .tar or .tar.gz file to write.")],
    step: Annotated[int | None, typer.Option(help="Which checkpoint. Default: the latest.")] = None,
    averaged: Annotated[bool, typer.Option("--averaged", help="The model average.")] = False,
) -> None:
    """Write a checkpoint's weights as one safetensors file or Paddle parameter tar."""
    with refusing("export"), as_storage_error("the checkpoint"):
        source, name = given_location(path), out.lower()
        if not name.endswith((".safetensors", ".tar", *_GZIPPED)):
            raise ShoalError(f"End the name {str(out)!r} with .safetensors, .tar or .tar.gz.")
        warn_of_later_stages(source)
        folder = find_checkpoint(source, step)
        if not folder or folder.is_file():
            raise ShoalError(f"{str(path)!r} holds no checkpoint. Name a job's folder.")
        weights = Weights(folder, read_manifest(folder), averaged)
        if weights.tables and not name.endswith(".safetensors"):
            raise ShoalError("A Paddle tar cannot hold a table's ids. Export to .safetensors.")
        try:
            with replacing(given_location(out)) as file:
                if name.endswith(_GZIPPED):
                    with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as zipped:
                        write_tar(cast(BinaryIO, zipped), _as_paddle(weights))
                elif name.endswith(".tar"):
                    write_tar(file, _as_paddle(weights))
                else:
                    weights.write_safetensors(file)
        except OSError as error:
            raise ShoalError(f"Cannot write {str(out)!r}: {error.strerror}.") from None
    print(f"Wrote step {weights.manifest.ledger.steps} to {str(out)!r}.")


def _describe(listed: list[Listed]) -> Iterator[dict[str, Any]]:
    best = ""
    for checkpoint in listed:
        try:
            manifest = read_manifest(checkpoint.path)
        except (DamagedError, StorageError):  # it may have just been pruned
            manifest = Manifest()
        if latest := checkpoint is listed[0]:
            best = manifest.ledger.hooks.best
        parts = *manifest.parts, *(file.part for file in manifest.rows)
        files = {part.file: part for part in parts}
        yield {
            "step": checkpoint.step,
            "epoch": manifest.ledger.epoch,
            "bytes": sum(part.size for part in files.values()),
            "path": str(checkpoint.path),
            "latest": latest,
            "kept": checkpoint.kept,
            "best": checkpoint.path.name == best,
            "damaged": not manifest.parts,
        }


def _as_paddle(weights: Weights) -> Iterator[tuple[str, NDArray[Any]]]:
    for name in weights.tensors:
        if (dtype := weights.tensors[name].dtype) in (*CARRIERS, "complex64"):
            raise ShoalError(
                f"A Paddle tar cannot hold {name!r} in {dtype}. Export to .safetensors."
            )
        values = weights.read(name)
        transposed = values.ndim == 2 and name not in weights.manifest.embeddings
        yield name, values.T if transposed else values
