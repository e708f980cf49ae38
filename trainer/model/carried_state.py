"""The optimizers' state as buffers, so that local steps leave none of it private to a trainer."""

import copy
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from shoal.errors import ShoalError
from shoal.lane.headers import Merge
from shoal.proto import job_pb2
from shoal.trainer.model.sparse import takes_only_rows
from shoal.trainer.model.tensors import Place
from shoal.trainer.optim.optimizers import Optimizers
from shoal.update_rules.plain_values import from_plain, to_plain
from shoal.update_rules.registry import CLASS_STATE
from shoal.update_rules.torch_class import Fields, pack_state

_TEXT_BYTES = 1024  # of one parameter's JSON
_NO_STATE = json.dumps(to_plain({}, id)).encode()


class CarriedState:
    """Each field of a parameter's packed state has a buffer, named PARAMETER:FIELD."""

    def __init__(self, optimizers: Optimizers, trained: Sequence[Place]) -> None:
        self._optimizers, self._trained = optimizers, trained
        self._held: list[dict[str, Place]] = []
        for place, fields in zip(trained, self._after_a_step(), strict=True):
            forms = [(CLASS_STATE, "uint8", [_TEXT_BYTES])]
            from_plain(json.loads(_text(fields)), forms.append)
            self._held.append({form[0]: _new_place(place, *form) for form in forms})
        self.places = [each for held in self._held for each in held.values()]
        self.store()

    def store(self) -> None:
        """From the optimizers to the buffers."""
        for place, held in zip(self._trained, self._held, strict=True):
            fields = self._packed(place)
            text = np.frombuffer(_text(fields).ljust(_TEXT_BYTES), np.uint8)
            for field, values in {**fields, CLASS_STATE: text}.items():
                if field not in held or values.size != held[field].get().nbytes:
                    raise ShoalError(
                        f"The optimizer's state of {place.described.name!r} has another form than after "
                        f"one step, or over {_TEXT_BYTES} bytes of plain values. Leave out local_steps."
                    )
                _bytes(held[field])[:] = values

    def restore(self) -> None:
        for place, held in zip(self._trained, self._held, strict=True):
            self._optimizers.set_state(place.get(), 0, {f: _bytes(p) for f, p in held.items()})

    def _packed(self, place: Place) -> Fields:
        optimizer = self._optimizers.owner_of(parameter := place.get())
        state = sorted(optimizer.state.get(parameter, {}).items()) if optimizer else []
        return pack_state({key: v.to_dense() if torch.is_tensor(v) else v for key, v in state})

    def _after_a_step(self) -> list[Fields]:
        """Only then does an optimizer show its state's form. All is put back."""
        optimizers, parameters = self._optimizers, [place.get() for place in self._trained]
        before = [(p, p.detach().clone(), p.grad) for p in parameters]
        states = [optimizer.state for optimizer in optimizers.all]
        try:
            for optimizer, state in zip(optimizers.all, states, strict=True):
                optimizer.state = defaultdict(dict, {p: copy.deepcopy(s) for p, s in state.items()})
            for place, parameter in zip(self._trained, parameters, strict=True):
                ones, group = torch.ones_like(parameter), optimizers.groups[place.described.group]
                parameter.grad = (
                    ones.to_sparse(1) if takes_only_rows(group) and ones.dim() else ones
                )
            with torch.random.fork_rng([]):
                optimizers.step_here()
            return [self._packed(place) for place in self._trained]
        finally:
            for optimizer, state in zip(optimizers.all, states, strict=True):
                optimizer.state = state
            for parameter, values, gradient in before:
                parameter.data.copy_(values)
                parameter.grad = gradient


def _text(fields: Fields) -> bytes:
    return fields[CLASS_STATE].tobytes() if fields else _NO_STATE


def _bytes(place: Place) -> Any:
    return place.get().view(-1).view(torch.uint8).numpy()


def _new_place(of: Place, field: str, dtype: str, shape: list[int]) -> Place:
    holder, name = nn.Module(), of.described.name
    holder.register_buffer(field, torch.zeros(shape, dtype=vars(torch)[dtype]))
    described = job_pb2.Tensor(
        name=f"{name}:{field}", shape=shape, dtype=dtype, buffer=True, state_of=name
    )
    counts = not shape and bool(of.described.shape)
    averaged = dtype in ("float32", "float64") and not counts
    return Place(holder, field, described, Merge.MEAN_OF_CHANGED if averaged else Merge.FIRST)
