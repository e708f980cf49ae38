"""A checkpoint's weights, as a model's state_dict has them."""

from pathlib import Path
from typing import Any, BinaryIO

from numpy.typing import NDArray

from shoal.checkpoint.average import average_fields, average_of
from shoal.checkpoint.parts import Parts
from shoal.checkpoint.tensor_file import Slot, widest_first, write_tensors
from shoal.cluster.spec import state_names
from shoal.errors import ShoalError
from shoal.proto import job_pb2


class Weights:
    def __init__(self, folder: Path, manifest: job_pb2.Manifest, averaged: bool = False) -> None:
        if averaged and not manifest.spec.HasField("averaging"):
            raise ShoalError(
                f"{str(folder)!r} holds no model average. Train with averaging=ModelAverage(), or "
                "take the plain weights."
            )
        self.manifest, self._averaged = manifest, averaged
        self.parts = Parts(folder, manifest)
        # A tied weight is there under each of its names, as load_state_dict expects.
        self.tensors = {name: t for t in manifest.spec.tensors for name in (t.name, *t.aliases)}

    def read(self, name: str) -> NDArray[Any]:
        tensor, parts = self.tensors[name], self.parts
        values = parts.tensor(tensor)
        if not self._averaged or not tensor.HasField("group"):
            return values
        dtypes = average_fields(self.manifest.spec.averaging)
        fields = {field: parts.tensor(tensor, field, dtype) for field, dtype in dtypes.items()}
        return average_of(values, fields, self.manifest.ledger.averaged)

    def optimizer_state(self, tensor: job_pb2.Tensor) -> tuple[int, dict[str, NDArray[Any]]]:
        """The tensor's steps, and its state under torch's names."""
        names = state_names(self.manifest.spec, tensor)
        return self.parts.steps(tensor.name), {n: self.parts.tensor(tensor, n) for n in names}

    def write_safetensors(self, file: BinaryIO) -> None:
        slots = [Slot(name, t.dtype, t.shape) for name, t in self.tensors.items()]
        slots.sort(key=widest_first)
        arrays = (self.read(slot.key) for slot in slots)
        write_tensors(file, slots, arrays, step=str(self.manifest.ledger.steps))
