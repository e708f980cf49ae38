"""A shard's dense blocks and their optimizer state."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.parts import STEP, WEIGHT, Parts, Run
from shoal.proto import job_pb2
from shoal.pserver.dense import kernels
from shoal.pserver.dense.buffers import Change, merge
from shoal.pserver.optim.kernels import COLUMNS, GROUP, SPAN, STATE, Ints, Mask, piece_kernel
from shoal.tensors.blocks import Layout, aligned, lazy_memory
from shoal.update_rules.registry import rule_of, state_names
from shoal.update_rules.rule import Floats, Options, Rule

# What one batch has done to some of the model's buffers, by piece.
BufferChanges = dict[int, Change]


def floats(memory: memoryview) -> Floats:
    return np.frombuffer(memory, np.float32, len(memory) // 4)


class WeightBuffer:
    """Where a lane's weights go, and what it has been sent.

    Kernels get arrays, and Python the bytes under them, which it compares without entering numpy.
    """

    def __init__(self, memory: memoryview, pieces: int, tensors: int) -> None:
        self.weights = floats(memory)
        self.seen_bytes, self._sent_bytes = bytearray(b"\xff" * 8 * pieces), bytearray(tensors)
        # Each piece's step count when it was last sent, or -1.
        self.seen: Ints = np.frombuffer(self.seen_bytes, np.int64)
        # The tensors sent since the last reply.
        self.sent: Mask = np.frombuffer(self._sent_bytes, np.uint8)
        self._nothing = bytearray(tensors)

    def take_sent(self) -> bytes:
        sent, self._sent_bytes[:] = bytes(self._sent_bytes), self._nothing
        return sent


class Blocks:
    """Holds one piece of each tensor at most. A piece's number is its position in `pieces`."""

    def __init__(self, spec: job_pb2.Spec, slot: int, slots: int) -> None:
        self._tensors = spec.tensors
        self.layout = Layout(spec.tensors)
        self.pieces = self.layout.pieces(slots)[slot]
        self._places = np.full((len(self.pieces), COLUMNS), -1, np.int64)
        # Updates of each piece. They also tell which pieces a lane has not seen yet.
        self._steps_bytes = bytearray(8 * len(self.pieces))
        self.steps = np.frombuffer(self._steps_bytes, np.int64)

        names = [state_names(spec, spec.tensors[piece.tensor]) for piece in self.pieces]
        words = [aligned(piece.size) // 4 for piece in self.pieces]
        self._weights = floats(lazy_memory(4 * sum(words), huge_pages=True))
        state_words = int(np.dot(words, [len(fields) for fields in names]))
        self._state = floats(lazy_memory(4 * state_words, huge_pages=True))
        self.fields: list[dict[str, NDArray[Any]]] = []
        by_rule: dict[Rule, list[int]] = defaultdict(list)
        home = place = 0
        for number, piece in enumerate(self.pieces):
            tensor, length = spec.tensors[piece.tensor], -(-piece.size // 4)
            group = tensor.group if tensor.HasField("group") else -1
            self._places[number, :SPAN] = piece.tensor, group, piece.offset // 4, home, length
            fields = {WEIGHT: self._view(number, self._weights, home)}
            home += words[number]
            if group >= 0:
                by_rule[rule := rule_of(spec.groups[group])].append(number)
                self._places[number, SPAN] = (
                    math.prod(tensor.shape[1:]) if rule.row_wise else length
                )
            for name in names[number]:
                self._places[number, STATE + list(rule.state).index(name)] = place
                fields[name] = self._state[place : place + length]
                place += words[number]
            self.fields.append(fields)
        self._kernels = [(piece_kernel(r), np.array(own)) for r, own in by_rule.items() if r.update]
        buffers = {n: p.tensor for n, p in enumerate(self.pieces) if spec.tensors[p.tensor].buffer}
        self.has_buffers = bool(buffers)
        # Not a cached method: its reference cycle would keep a past generation's memory alive.
        self._select = lru_cache(maxsize=16)(partial(_selection, buffers))

    def load(self, parts: Parts) -> None:
        for number, piece in enumerate(self.pieces):
            name = self._tensors[piece.tensor].name
            self.steps[number] = parts.steps(name)
            for field, values in self.fields[number].items():
                parts.read(name, field, piece.start, values)

    def runs(self) -> Iterator[Run]:
        """What a checkpoint holds. A frozen tensor's state is zero, and is left out."""
        for number, piece in enumerate(self.pieces):
            name = self._tensors[piece.tensor].name
            if self._places[number, GROUP] >= 0:
                yield Run(name, STEP, piece.start, self.steps[number : number + 1])
            for field, values in self.fields[number].items():
                if field == WEIGHT or self.steps[number] or values.any():
                    yield Run(name, field, piece.start, values)

    def trained(self) -> dict[int, Floats]:
        """The weights of the pieces that have an optimizer, by number."""
        numbers = np.flatnonzero(self._places[:, GROUP] >= 0).tolist()
        return {number: self.fields[number][WEIGHT] for number in numbers}

    def mask(self, present: bytes) -> Mask:
        return self._select(present)[0]

    def update(
        self, present: Mask, gradients: Floats, divisor: float, options: Options, out: WeightBuffer
    ) -> None:
        held = self.steps, self._weights, self._state
        lane = out.seen, out.weights, out.sent
        for update, numbers in self._kernels:
            update(numbers, self._places, present, options, *held, gradients, divisor, *lane)

    def accumulate(
        self, present: Mask, gradients: Floats, weight: float, begun: Mask, total: Floats
    ) -> None:
        kernels.accumulate(self._places, present, gradients, weight, begun, total)

    def buffer_changes(self, present: bytes, pushed: Floats) -> BufferChanges:
        return {
            number: Change(present[self.pieces[number].tensor], self.in_lane(number, pushed).copy())
            for number in self._select(present)[1]
        }

    def merge_buffers(self, batches: Sequence[tuple[int, BufferChanges]]) -> None:
        """Merge one step's (records, changes), in task order."""
        for number in {number for _, changes in batches for number in changes}:
            own = [(records, changes.get(number)) for records, changes in batches]
            merge(self.fields[number][WEIGHT], own)
            self.steps[number] += 1

    def in_lane(self, number: int, memory: Floats) -> NDArray[Any]:
        """A piece of a lane's weights or gradients."""
        return self._view(number, memory, self.pieces[number].offset // 4)

    def new_buffer(self, memory: memoryview) -> WeightBuffer:
        return WeightBuffer(memory, len(self.pieces), len(self._tensors))

    def is_current(self, buffer: WeightBuffer) -> bool:
        return buffer.seen_bytes == self._steps_bytes

    def refresh(self, buffer: WeightBuffer) -> None:
        kernels.refresh(
            self._places, self.steps, buffer.seen, self._weights, buffer.weights, buffer.sent
        )

    def substitute(self, buffer: WeightBuffer, values: Iterable[tuple[int, Floats]]) -> None:
        """As `refresh`, but with other values for some pieces. The next refresh puts those right."""
        self.refresh(buffer)
        for number, substitute in values:
            self.in_lane(number, buffer.weights)[:] = substitute
            buffer.sent[self.pieces[number].tensor], buffer.seen[number] = 1, -1

    def _view(self, number: int, memory: Floats, word: int) -> NDArray[Any]:
        piece = self.pieces[number]
        raw = memory.view(np.uint8)[4 * word : 4 * word + piece.size]
        return raw.view(self.layout.dtypes[piece.tensor])


def _selection(buffers: dict[int, int], present: bytes) -> tuple[Mask, list[int]]:
    """The mask as an array, and the pieces of the model's buffers in it."""
    numbers = [number for number, tensor in buffers.items() if present[tensor]]
    return np.frombuffer(present, np.uint8).copy(), numbers
