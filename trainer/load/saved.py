"""The kinds of file that `load` reads, behind one interface."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import safetensors
import torch

from shoal.checkpoint.formats.paddle_tar import GZIP_MAGIC, Parameter, read_tar
from shoal.checkpoint.listing import find_checkpoint, warn_of_later_stages
from shoal.checkpoint.manifest import read_manifest
from shoal.checkpoint.parts import WEIGHT
from shoal.checkpoint.weights import Weights
from shoal.errors import ShoalError
from shoal.files import Location, fetch, names
from shoal.job.folder import MODEL_FILE
from shoal.process.logs import log
from shoal.trainer.arrays import from_array
from shoal.trainer.failures import summary
from shoal.urls import path_of

_WRAPPERS = ("state_dict", "model_state_dict", "model")  # where scripts put one in a larger dict
_SAFE_TORCH = "2.10"  # CVE-2025-32434 and CVE-2026-24747 get past weights_only=True
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_STEPS = ("global_step", "step")


@dataclass
class Saved:
    step: int = 0
    tensors: dict[str, Any] = field(default_factory=dict)
    paddle: dict[str, Parameter] = field(default_factory=dict)  # their shapes depend on the model
    checkpoint: Weights | None = None


def find_saved(path: Location, step: int | None) -> Location | None:
    """None for a job's folder that has no weights yet."""
    warn_of_later_stages(path)
    if found := find_checkpoint(path, step):
        return found
    if (path / MODEL_FILE).is_file():
        return path / MODEL_FILE
    if others := sorted(name for name in names(path) if name.endswith(_WEIGHT_SUFFIXES)):
        raise ShoalError(
            f"{str(path)!r} has neither a checkpoint nor {MODEL_FILE}, but it has {others[0]!r}. "
            "Name that file. If it is one of several parts, load each with strict=False."
        )
    return None


def read_saved(path: Location, averaged: bool, most_values: int) -> Saved:
    """A file's kind is told by its bytes, not by its name."""
    if path.is_dir():
        return saved_in(Weights(path, read_manifest(path), averaged))
    if averaged:
        raise ShoalError(
            f"{str(path)!r} is one set of weights, with no average beside it. Name a checkpoint or a "
            "job's folder, or leave out averaged=True."
        )
    with fetch(path) as file:
        return _read_file(file, path, most_values)


def saved_in(weights: Weights) -> Saved:
    tensors = {n: from_array(weights.read(n), t.dtype) for n, t in weights.tensors.items()}
    tensors |= {
        n: torch.empty(0, *table.fields[WEIGHT].shape) for n, table in weights.tables.items()
    }
    return Saved(weights.manifest.ledger.steps, tensors, checkpoint=weights)


def _read_file(file: BinaryIO, path: Location, most_values: int) -> Saved:
    head = os.pread(file.fileno(), 512, 0)
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") < 1 << 32:
        return _read_safetensors(file, path)
    if head[257:262] == b"ustar" or head.startswith(GZIP_MAGIC):
        return Saved(paddle=read_tar(file, path, most_values))
    if head.startswith((b"PK\x03\x04", b"\x80")):
        return _read_torch(file, path)
    what = "is empty" if not head else "is not safetensors, a torch state dict or a Paddle tar"
    raise ShoalError(f"{str(path)!r} {what}. Check the path, and that the file was copied whole.")


def _read_safetensors(opened: BinaryIO, path: Location) -> Saved:
    try:
        with safetensors.safe_open(path_of(opened), "pt") as file:
            step = (file.metadata() or {}).get("step", "")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ShoalError(
            f"{str(path)!r} is not a whole safetensors file: {error}. Copy it again."
        ) from None
    return Saved(int(step) if step.isdecimal() and len(step) < 20 else 0, tensors)


def _read_torch(file: BinaryIO, path: Location) -> Saved:
    if torch.__version__ < _SAFE_TORCH:
        log.warning(
            "a crafted file can run code in torch before %s; load %r only if you trust it",
            *(_SAFE_TORCH, str(path)),
        )
    try:
        whole = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ShoalError(
            f"{str(path)!r} is damaged, or holds Python objects that are not safe to load. Save "
            "model.state_dict() instead."
        ) from None
    except Exception as error:  # a damaged file can make torch raise anything
        raise ShoalError(
            f"{str(path)!r} is not a whole torch file ({summary(error)}). Copy it again."
        ) from None
    if not isinstance(whole, Mapping):
        raise ShoalError(
            f"{str(path)!r} holds a {type(whole).__name__}. Save model.state_dict() instead."
        )
    inner = next((whole[key] for key in _WRAPPERS if isinstance(whole.get(key), Mapping)), whole)
    step = next((whole[key] for key in _STEPS if isinstance(whole.get(key), int)), 0)
    return Saved(step, {str(name).removeprefix("_orig_mod."): t for name, t in inner.items()})
