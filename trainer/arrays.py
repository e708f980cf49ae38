"""torch's tensors as numpy's arrays, and back."""

from typing import Any

import google_crc32c
import numpy as np
import torch
from numpy.typing import NDArray

from shoal.tensors.blocks import CARRIERS


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """It is contiguous, and shares the tensor's memory where it can."""
    if carrier := CARRIERS.get(dtype_of(tensor)):
        tensor = tensor.detach().view(vars(torch)[carrier])
    return tensor.contiguous().numpy(force=True)


def from_array(array: NDArray[Any], dtype: str) -> torch.Tensor:
    return torch.from_numpy(array).view(vars(torch)[dtype])


def checksum(tensor: torch.Tensor) -> int:
    return int(google_crc32c.value(as_array(tensor).ravel().view(np.uint8)))


def assign(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Only a change is written, since a buffer may be a view that cannot be written to."""
    if not torch.equal(tensor.cpu(), values):
        tensor.detach().copy_(values)
