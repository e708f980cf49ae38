"""`shoal.load`: saved weights into a model, whole or not at all."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shoal.checkpoint.formats.paddle_tar import Parameter
from shoal.checkpoint.parts import WEIGHT
from shoal.checkpoint.tables.fields import IDS, SEED, sibling
from shoal.checkpoint.weights import Weights
from shoal.errors import ShoalError, whole_number
from shoal.files import Location, given_location
from shoal.process.logs import log
from shoal.proto import job_pb2
from shoal.trainer.embedding.contents import Contents
from shoal.trainer.load.saved import Saved, find_saved, read_saved
from shoal.trainer.model.tensors import embedding_names, named_tables, unwrapped
from shoal.trainer.optim.optimizers import Optimizers
from shoal.update_rules.registry import group_state, state_names

Rename = Mapping[str, str] | Callable[[str], str] | None
_MOST_LISTED = 20


def load(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    step: int | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    averaged: bool = False,
    strict: bool = True,
    rename: Rename = None,
) -> int:
    """Load weights into a model, and return the step that they were saved at.

    Args:
        path: A job's folder, one checkpoint, a safetensors file or a folder with
            `model.safetensors`, a torch state dict, or a Paddle parameter tar. It may be a URL.
        step: Which of a job's checkpoints. By default the latest.
        optimizer: Gets the checkpoint's optimizer state. Its options stay as they are.
        averaged: Take the model average instead of the last weights.
        strict: Whether missing, extra and misshapen tensors are an error, or only left out.
        rename: From names in the file to those in the model.
    """
    model, place = unwrapped(model), given_location(path)
    ours = model.state_dict(keep_vars=True)
    sizes = (t.numel() for t in ours.values() if torch.is_tensor(t) and not _is_lazy(t))
    try:
        found = find_saved(place, None if step is None else whole_number("step", step, 0, 2**62))
        if not found:
            log.warning("%r holds no checkpoint yet, so the model is as it was", str(place))
            return 0
        saved = read_saved(found, averaged, max(sizes, default=0))
    except OSError as error:
        raise ShoalError(f"Cannot read {str(place)!r}: {error.strerror or error}.") from None
    load_saved(model, found, saved, optimizer, strict, rename)
    return saved.step


def load_saved(
    model: nn.Module,
    found: Location,
    saved: Saved,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    strict: bool = True,
    rename: Rename = None,
) -> None:
    ours = model.state_dict(keep_vars=True)
    sources = _renamed(saved.paddle or saved.tensors, rename)
    if saved.paddle:
        sources = _from_paddle(saved, sources, ours, embedding_names(model))
    theirs = {name: saved.tensors[source] for name, source in sources.items()}
    tables = named_tables(model)
    beside = {name: _take_fields(name, sources, theirs) for name in tables if name in theirs}
    for name in _check_fit(found, ours, theirs, strict):
        del theirs[name], sources[name]
        beside.pop(name, None)
    set_state = _optimizer_state(found, saved.checkpoint, optimizer, ours, sources)
    contents = {}
    for name, given in beside.items():
        table = tables[name]
        table._check_outside_job()
        if saved.checkpoint and (stored := saved.checkpoint.tables.get(sources[name])):
            owner = Optimizers(optimizer).owner_of(table.weight) if optimizer else None
            contents[table] = Contents.mapped(stored, owner).in_dtype(
                table._stored_dtype, repr(name)
            )
        else:
            contents[table] = table._contents_of(given, repr(name), copy=False)
    dense = {name: theirs[name] for name in ours if name in theirs and name not in tables}
    model.load_state_dict(dense, strict=False)
    for table, rows in contents.items():
        table._take(rows)
    set_state()


def _take_fields(name: str, sources: Mapping[str, str], theirs: dict[str, Any]) -> dict[str, Any]:
    """Take out a table's rows, ids and seed, and leave what compares with its placeholder."""
    fields = {sibling(sources[name], field): field for field in (IDS, SEED)}
    given = {fields[source]: theirs.pop(key) for key, source in sources.items() if source in fields}
    given[WEIGHT] = weight = theirs[name]
    if torch.is_tensor(weight) and weight.dim() == 2:
        theirs[name] = weight[:0]
    return given


def _is_lazy(tensor: Any) -> bool:
    return bool(nn.parameter.is_lazy(tensor))


def _renamed(names: Iterable[str], rename: Rename) -> dict[str, str]:
    """From names in the model to those in the file."""
    sources: dict[str, str] = {}
    for name in names:
        new = rename(name) if callable(rename) else (rename or {}).get(name, name)
        if sources.setdefault(new, name) != name:
            raise ShoalError(f"rename makes {new!r} of both {sources[new]!r} and {name!r}.")
    return sources


def _from_paddle(
    saved: Saved, sources: dict[str, str], ours: Mapping[str, Any], embeddings: Collection[str]
) -> dict[str, str]:
    """Fill `saved.tensors`. If no name is the model's, shapes decide, unless two are alike."""
    shapes = {n: t.shape for n, t in ours.items() if torch.is_tensor(t) and not _is_lazy(t)}

    def tensor(source: str, name: str) -> torch.Tensor:
        return _as_torch(saved.paddle[source], shapes.get(name), name in embeddings)

    if not sources.keys() & ours.keys() and len(sources) == len(shapes):
        fitting = {n: [s for s in saved.paddle if tensor(s, n).shape == shapes[n]] for n in shapes}
        matched = {name: found[0] for name, found in fitting.items() if len(found) == 1}
        if len(set(matched.values())) == len(shapes):
            sources = matched
    saved.tensors = {source: tensor(source, name) for name, source in sources.items()}
    return sources


def _as_torch(parameter: Parameter, wanted: torch.Size | None, embedding: bool) -> torch.Tensor:
    dims, values = parameter
    flat = (
        torch.empty(math.prod(dims), device="meta") if values is None else torch.from_numpy(values)
    )
    if wanted is not None and len(wanted) != 2 and flat.numel() == max(dims) == wanted.numel():
        return flat.view(wanted)
    # Paddle's matrices are (inputs, outputs), and torch's the other way round.
    return flat.view(dims).T if len(dims) == 2 and not embedding else flat.view(dims)


def _check_fit(
    path: Location, ours: Mapping[str, Any], theirs: Mapping[str, Any], strict: bool
) -> Collection[str]:
    """Return the names to leave out for their shapes."""
    given = {id(ours[name]) for name in theirs if name in ours}  # a tied weight needs one name
    missing = [repr(name) for name, tensor in ours.items() if id(tensor) not in given]
    extra = [repr(name) for name in theirs if name not in ours]
    misshapen = {
        name: f"{name!r} ({_shape(theirs[name])} there, {_shape(tensor)} in the model)"
        for name, tensor in ours.items()
        if name in theirs and torch.is_tensor(tensor) and not _is_lazy(tensor)
        if _shape(tensor) != _shape(theirs[name])
    }
    kinds = {"Missing": missing, "Extra": extra, "Misshapen": list(misshapen.values())}
    listing = " ".join(f"{kind}: {_listed(names)}." for kind, names in kinds.items() if names)
    if listing and (strict or not (ours.keys() & theirs.keys()) - misshapen.keys()):
        raise ShoalError(
            f"{str(path)!r} does not fit the model, which is unchanged. {listing} Build the model "
            "that it was saved from, map the names with rename=, or take a part with strict=False."
        )
    if listing:
        say = log.warning if misshapen else log.info
        say("%r fits in part. %s", str(path), listing)
    return misshapen.keys()


def _shape(value: Any) -> str:
    return str(list(value.shape)) if torch.is_tensor(value) else f"a {type(value).__name__}"


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _optimizer_state(
    path: Location,
    checkpoint: Weights | None,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    ours: Mapping[str, Any],
    sources: Mapping[str, str],
) -> Callable[[], None]:
    """Read and check the state, and return what sets it."""
    if optimizer is None:
        return lambda: None
    if not checkpoint:
        raise ShoalError(
            f"{str(path)!r} has only weights. For an optimizer's state name a checkpoint or a job's "
            "folder, or leave out optimizer=."
        )
    optimizers, spec, states = Optimizers(optimizer), checkpoint.manifest.spec, []
    if not {id(p) for p in optimizers.parameters()} & {id(tensor) for tensor in ours.values()}:
        raise ShoalError("The optimizer has none of the model's parameters. Create it from those.")
    described: dict[str, job_pb2.Tensor | job_pb2.Table] = dict(checkpoint.tensors)
    described |= {name: table for table in spec.tables for name in (table.name, *table.aliases)}
    for name in ours.keys() & sources.keys():
        stored, group = described[sources[name]], optimizers.group_of(ours[name])
        if group is None or not stored.HasField("group"):
            continue
        then = spec.groups[stored.group].optimizer, state_names(spec, stored)
        now = optimizers.groups[group].optimizer, group_state(optimizers.groups[group])
        if then != now:
            raise ShoalError(
                f"{name!r} was trained by {then[0]} with the state {then[1]}, but this optimizer is "
                f"{now[0]} with {now[1]}. Nothing is changed. Pass one like the first, or none."
            )
        if isinstance(stored, job_pb2.Tensor):
            states.append((ours[name], *checkpoint.optimizer_state(stored)))

    def set_state() -> None:
        for parameter, steps, state in states:
            optimizers.set_state(parameter, steps, state)

    return set_state
