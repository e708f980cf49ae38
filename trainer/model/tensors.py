"""Lists a model's tensors for the spec, and refuses those that the shards cannot hold."""

from dataclasses import dataclass

import torch
from torch import nn

from shoal.checkpoint.formats.tensor_file import DTYPES
from shoal.errors import ShoalError
from shoal.lane.headers import Merge
from shoal.proto import job_pb2
from shoal.trainer.arrays import dtype_of
from shoal.trainer.embedding.table import Table
from shoal.trainer.optim.optimizers import Optimizers
from shoal.trainer.private_apis import uncompiled


@dataclass(frozen=True)
class Place:
    """Where a model keeps a tensor. A module may replace a buffer, so it is looked up each time."""

    module: nn.Module
    attribute: str
    described: job_pb2.Tensor
    merge: Merge | None = None  # of a buffer that is Shoal's own

    def get(self) -> torch.Tensor:
        tensor: torch.Tensor = getattr(self.module, self.attribute)
        return tensor


def comes_from(module: object, *packages: str) -> bool:
    return any(kind.__module__.startswith(packages) for kind in type(module).__mro__)


def unwrapped(model: nn.Module) -> nn.Module:
    """torch.compile wraps a model, which would put a prefix before each name."""
    if not isinstance(model, nn.Module):
        raise ShoalError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    return uncompiled(model)


def embedding_names(model: nn.Module) -> list[str]:
    """The weights that are looked up by row, which Paddle's format does not transpose."""
    return [
        f"{name}.weight".lstrip(".")
        for name, module in unwrapped(model).named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
    ]


def named_tables(model: nn.Module) -> dict[str, Table]:
    """By the names of their weights. One that is in several places is there under each."""
    modules = unwrapped(model).named_modules(remove_duplicate=False)
    tables = {f"{name}.weight".lstrip("."): m for name, m in modules if isinstance(m, Table)}
    owners = {id(table.weight): table for table in tables.values()}
    for name, parameter in (
        unwrapped(model).named_parameters(remove_duplicate=False) if tables else ()
    ):
        if owners.get(id(parameter)) is not tables.get(name):
            raise ShoalError(
                f"{name!r} is tied to a table's weight, which is only a placeholder. To share a "
                "table, use the same module in both places."
            )
    return tables


def list_tensors(model: nn.Module, optimizers: Optimizers) -> list[Place]:
    model, tables = unwrapped(model), named_tables(model)
    _refuse_max_norm(model)
    known = {
        id(tensor): (module, attribute)
        for module in model.modules()
        for attribute, tensor in (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        )
    }
    places: dict[int, Place] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in tables:
            continue
        if id(tensor) in places:
            places[id(tensor)].described.aliases.append(name)
        elif tensor is None or id(tensor) not in known:
            raise ShoalError(
                f"{name!r} in the model's state_dict is neither a parameter nor a buffer, so the "
                "shards cannot keep it. Register it as a buffer."
            )
        else:
            places[id(tensor)] = Place(*known[id(tensor)], _describe(name, tensor, optimizers))
    placeholders = {id(table.weight) for table in tables.values()}
    for parameter in optimizers.parameters():
        if id(parameter) not in places and id(parameter) not in placeholders:
            raise ShoalError(
                f"The optimizer has a tensor of shape {list(parameter.shape)} that is not one of the "
                "model's parameters. Make it one, and create the optimizer after the model."
            )
    _check_disjoint(list(places.values()))
    return list(places.values())


def _describe(name: str, tensor: torch.Tensor, optimizers: Optimizers) -> job_pb2.Tensor:
    if nn.parameter.is_lazy(tensor):
        raise ShoalError(
            f"{name!r} is lazy, and the first batch gave it no shape. Run the model first on a "
            "batch that uses it."
        )
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
        raise ShoalError(
            f"{name!r} is a {tensor.layout} tensor on {tensor.device}, but Shoal takes dense tensors "
            "on the CPU or a CUDA device. Keep the model there."
        )
    dtype, group = dtype_of(tensor), optimizers.group_of(tensor)
    buffer = not isinstance(tensor, nn.Parameter)
    if buffer and group is not None:
        raise ShoalError(f"The optimizer has the buffer {name!r}. Make it a torch.nn.Parameter.")
    if dtype not in DTYPES:
        raise ShoalError(
            f"{name!r} has dtype {dtype}, which cannot be stored. Use a real number's."
        )
    if group is not None and dtype != "float32":
        if tensor.requires_grad:
            raise not_float32(name, dtype)
        group = None  # the optimizer would never move it
    unit = 0 if group is None else optimizers.unit_of(tensor)
    return job_pb2.Tensor(
        name=name, shape=tensor.shape, dtype=dtype, buffer=buffer, group=group, unit=unit
    )


def not_float32(name: str, dtype: str) -> ShoalError:
    return ShoalError(
        f"{name!r} has dtype {dtype}, but the shards train in float32. Call .float() on the modules "
        "that are trained, and use torch.autocast to compute in less."
    )


def _refuse_max_norm(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ShoalError(
                f"{name or 'The model'!r} has max_norm, which changes its weights in place, outside "
                "the optimizer. Leave it out, and limit what it returns: rows.renorm(2, 0, max_norm)."
            )


def _check_disjoint(places: list[Place]) -> None:
    names: dict[int, str] = {}
    for place in places:
        tensor, name = place.get(), place.described.name
        if tensor.numel() and names.setdefault(tensor.data_ptr(), name) != name:
            raise ShoalError(
                f"{name!r} and {names[tensor.data_ptr()]!r} share memory but are two tensors. To tie "
                "them, assign the parameter itself: `b.weight = a.weight`."
            )
