"""Computing on a GPU. The lanes' memory stays on the CPU, so weights and gradients are copied."""

import copy
import dataclasses
import os
from collections.abc import MutableMapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn

from shoal.errors import ShoalError
from shoal.launch.children import LOCAL_RANK
from shoal.process.logs import log


def choose_device(asked: str | torch.device | None, model: nn.Module) -> torch.device:
    """With no request, where the model is."""
    if asked is None:
        return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    gpus = torch.cuda.device_count() if str(asked) != "cpu" else 0
    try:
        device = torch.device(("cuda" if gpus else "cpu") if asked == "auto" else asked)
    except (RuntimeError, TypeError):
        device = None
    if not device or device.type not in ("cpu", "cuda"):
        raise ShoalError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'auto', not {asked!r}.")
    if device.type == "cpu":
        return device
    if (device.index or 0) >= gpus:
        why = f"torch sees {gpus} GPUs here" if torch.version.cuda else "this torch has no CUDA"
        raise ShoalError(
            f"device={asked!r} was asked for, but {why}. Check the driver and CUDA_VISIBLE_DEVICES, "
            "or pass device='auto' to use a GPU only where there is one."
        )
    own = int(os.environ.get(LOCAL_RANK) or 0) % gpus
    return torch.device("cuda", own if device.index is None else device.index)


def computes_in_place(device: torch.device) -> bool:
    """Whether a tensor there can be a view of the lanes' memory."""
    return device.type == "cpu"


def pin(memory: torch.Tensor, gpu: torch.device, cleanup: ExitStack) -> None:
    """Let a GPU copy to and from this memory directly, until the clean-up."""
    runtime = torch.cuda.cudart()
    with torch.cuda.device(gpu):
        error = runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)
    if int(error):
        reason = runtime.cudaGetErrorString(error)
        log.warning("cannot pin memory, so copies to the GPU are slower: %s", reason)
        with suppress(RuntimeError):  # torch raises CUDA's last error after the next kernel
            torch.ones(1, device=gpu)
    else:
        cleanup.callback(lambda: runtime.cudaHostUnregister(memory.data_ptr()))


def moved(batch: Any, device: torch.device) -> Any:
    """The batch, with all in it that has a `to` method on the device."""
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, list | tuple):
        items = [moved(item, device) for item in batch]
        return getattr(batch, "_make", type(batch))(items)
    if isinstance(batch, MutableMapping):
        batch = copy.copy(batch)
        batch.update({key: moved(value, device) for key, value in batch.items()})
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        batch = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(batch, field.name, moved(getattr(batch, field.name), device))
    return batch
