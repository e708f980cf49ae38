"""A checkpoint's weights, as a model's state_dict has them."""

from functools import cached_property, partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.average import average_fields, average_of
from shoal.checkpoint.formats.tensor_file import Chunked, write_tensors
from shoal.checkpoint.frozen import open_frozen
from shoal.checkpoint.parts import WEIGHT, Parts
from shoal.checkpoint.tables.fields import IDS, SEED, sibling
from shoal.checkpoint.tables.files import OpenFiles, open_tables
from shoal.errors import ShoalError
from shoal.files import Location
from shoal.proto import job_pb2
from shoal.tensors.blocks import is_frozen
from shoal.update_rules.registry import CLASS_STATE, is_class, state_names


class Weights:
    def __init__(
        self,
        folder: Location,
        manifest: job_pb2.Manifest,
        averaged: bool = False,
        files: OpenFiles | None = None,
    ) -> None:
        if averaged and not manifest.spec.HasField("averaging"):
            raise ShoalError(
                f"{str(folder)!r} holds no model average. Train with averaging=ModelAverage(), or "
                "take the plain weights."
            )
        self._folder, self.manifest, self._averaged = folder, manifest, averaged
        self.parts = Parts(folder, manifest)
        # A tied weight is there under each of its names, as load_state_dict expects.
        own = (tensor for tensor in manifest.spec.tensors if not tensor.state_of)
        self.tensors = {name: tensor for tensor in own for name in (tensor.name, *tensor.aliases)}
        self.tables = open_tables(self.parts, manifest, {} if files is None else files)

    def last(self, name: str) -> NDArray[Any]:
        """The weights after the last step, even where `read` gives their average."""
        tensor = self.tensors[name]
        return (self._frozen if is_frozen(tensor) else self.parts).tensor(tensor)

    def read(self, name: str) -> NDArray[Any]:
        tensor, parts, values = self.tensors[name], self.parts, self.last(name)
        if not self._averaged or not tensor.HasField("group"):
            return values
        dtypes = average_fields(self.manifest.spec.averaging)
        fields = {field: parts.tensor(tensor, field, dtype) for field, dtype in dtypes.items()}
        return average_of(values, fields, self.manifest.ledger.averaged)

    def optimizer_state(self, tensor: job_pb2.Tensor) -> tuple[int, dict[str, NDArray[Any]]]:
        """The tensor's steps, and its state under torch's names or else as its class's was packed."""
        if self.manifest.spec.local_steps:
            carried = (each for each in self.manifest.spec.tensors if each.state_of == tensor.name)
            return 0, {
                each.name.rpartition(":")[2]: self.parts.tensor(each).reshape(-1).view(np.uint8)
                for each in carried
            }
        if is_class(self.manifest.spec.groups[tensor.group]):
            return 0, self.parts.fields(tensor.name, CLASS_STATE)
        names = state_names(self.manifest.spec, tensor)
        return self.parts.steps(tensor.name), {n: self.parts.tensor(tensor, n) for n in names}

    def write_safetensors(self, file: BinaryIO) -> None:
        entries = {
            name: Chunked(tensor.dtype, tuple(tensor.shape), partial(self._whole, name))
            for name, tensor in self.tensors.items()
        }
        for name, table in self.tables.items():
            count, seed = table.count(), table.metadata.seed
            for field in (WEIGHT, IDS):
                chunks = partial(table.column, field)
                entries[sibling(name, field)] = table.fields[field].chunked(count, chunks)
            entries[sibling(name, SEED)] = Chunked.of(np.array(seed))._replace(shape=())
        write_tensors(file, entries, step=str(self.manifest.ledger.steps))

    @cached_property
    def _frozen(self) -> Parts:
        apart = self.manifest.HasField("frozen")
        return open_frozen(self._folder, self.manifest.frozen) if apart else self.parts

    def _whole(self, name: str) -> list[NDArray[Any]]:
        return [self.read(name)]
