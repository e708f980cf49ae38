"""A shard's dense blocks and their optimizer state."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.parts import STEP, WEIGHT, Parts, Run
from shoal.job.spec import RULES, state_names
from shoal.proto import job_pb2
from shoal.pserver.dense import kernels
from shoal.pserver.dense.kernels import Floats, Ints, Mask, Options
from shoal.tensors.blocks import Layout, aligned, lazy_memory

# The new values that one batch gave some buffers, by row.
BufferValues = dict[int, NDArray[Any]]


def floats(memory: memoryview) -> Floats:
    return np.frombuffer(memory, np.float32, len(memory) // 4)


class Outlet:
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
    """Holds one piece of each tensor at most. A piece's position in `pieces` is its row."""

    def __init__(self, spec: job_pb2.Spec, slot: int, slots: int) -> None:
        self._tensors = spec.tensors
        self.layout = Layout(spec.tensors)
        self.pieces = self.layout.pieces(slots)[slot]
        self._table = np.full((len(self.pieces), kernels.COLUMNS), -1, np.int64)
        # Updates of each piece. They also tell which pieces a lane has not seen yet.
        self.steps_bytes = bytearray(8 * len(self.pieces))
        self.steps = np.frombuffer(self.steps_bytes, np.int64)

        names = [state_names(spec, spec.tensors[piece.tensor]) for piece in self.pieces]
        words = [aligned(piece.size) // 4 for piece in self.pieces]
        self._weights = floats(lazy_memory(4 * sum(words), huge_pages=True))
        state_words = int(np.dot(words, [len(fields) for fields in names]))
        self._state = floats(lazy_memory(4 * state_words, huge_pages=True))
        self.fields: list[dict[str, NDArray[Any]]] = []
        home = place = 0
        for row, piece in enumerate(self.pieces):
            tensor, length = spec.tensors[piece.tensor], -(-piece.size // 4)
            group = tensor.group if tensor.HasField("group") else -1
            self._table[row, : kernels.STATE] = piece.tensor, group, piece.offset // 4, home, length
            fields = {WEIGHT: self._view(row, self._weights, home)}
            home += words[row]
            for name in names[row]:
                column = [state for state, _ in RULES[spec.groups[group].optimizer].state].index(
                    name
                )
                self._table[row, kernels.STATE + column] = place
                fields[name] = self._state[place : place + length]
                place += words[row]
            self.fields.append(fields)
        # Not a cached method: its reference cycle would keep a past generation's memory alive.
        buffers = [
            (row, p.tensor) for row, p in enumerate(self.pieces) if spec.tensors[p.tensor].buffer
        ]
        self.has_buffers = bool(buffers)
        self._select = lru_cache(maxsize=16)(partial(_selection, buffers))

    def load(self, parts: Parts) -> None:
        for row, piece in enumerate(self.pieces):
            name = self._tensors[piece.tensor].name
            self.steps[row] = parts.steps(name)
            for field, values in self.fields[row].items():
                parts.read(name, field, piece.start, values)

    def runs(self) -> Iterator[Run]:
        """What a checkpoint holds. A frozen tensor's state is zero, and is left out."""
        for row, piece in enumerate(self.pieces):
            name = self._tensors[piece.tensor].name
            if self._table[row, kernels.GROUP] >= 0:
                yield Run(name, STEP, piece.start, self.steps[row : row + 1])
            for field, values in self.fields[row].items():
                if field == WEIGHT or self.steps[row] or values.any():
                    yield Run(name, field, piece.start, values)

    def trained(self) -> dict[int, Floats]:
        """The weights of the pieces that have an optimizer, by row."""
        rows = np.flatnonzero(self._table[:, kernels.GROUP] >= 0).tolist()
        return {row: self.fields[row][WEIGHT] for row in rows}

    def mask(self, present: bytes) -> Mask:
        return self._select(present)[0]

    def update(
        self, present: Mask, gradients: Floats, divisor: float, options: Options, outlet: Outlet
    ) -> None:
        kernels.update(
            self._table,
            present,
            options,
            self.steps,
            self._weights,
            self._state,
            gradients,
            divisor,
            outlet.seen,
            outlet.weights,
            outlet.sent,
        )

    def accumulate(
        self, present: Mask, gradients: Floats, weight: float, begun: Mask, total: Floats
    ) -> None:
        kernels.accumulate(self._table, present, gradients, weight, begun, total)

    def buffer_values(self, present: bytes, pushed: Floats) -> BufferValues:
        return {
            row: self._view(row, pushed, self.pieces[row].offset // 4).copy()
            for row in self._select(present)[1]
        }

    def merge_buffers(self, batches: Sequence[tuple[int, BufferValues]]) -> None:
        """Merge one step's (records, values), in task order.

        A trainer sends a counter's increase, and other buffers' new values.
        """
        total = sum(records for records, _ in batches)
        for row in {row for _, values in batches for row in values}:
            current = self.fields[row][WEIGHT]
            sent = [values[row] for _, values in batches if row in values]
            if current.dtype.kind in "iu":
                current += sum(sent)
            elif current.dtype.kind == "f" and len(batches) > 1:
                terms = (n * v.get(row, current).astype(np.float64) for n, v in batches if n)
                current[:] = sum(terms) / total
            else:
                current[:] = sent[-1]
            self.steps[row] += 1

    def outlet(self, memory: memoryview) -> Outlet:
        return Outlet(memory, len(self.pieces), len(self._tensors))

    def refresh(self, outlet: Outlet) -> None:
        kernels.refresh(
            self._table, self.steps, outlet.seen, self._weights, outlet.weights, outlet.sent
        )

    def substitute(self, outlet: Outlet, values: Iterable[tuple[int, Floats]]) -> None:
        """As `refresh`, but with other values for some rows. The next refresh puts those right."""
        self.refresh(outlet)
        for row, substitute in values:
            piece = self.pieces[row]
            self._view(row, outlet.weights, piece.offset // 4)[:] = substitute
            outlet.sent[piece.tensor], outlet.seen[row] = 1, -1

    def _view(self, row: int, memory: Floats, word: int) -> NDArray[Any]:
        piece = self.pieces[row]
        raw = memory.view(np.uint8)[4 * word : 4 * word + piece.size]
        return raw.view(self.layout.dtypes[piece.tensor])


def _selection(buffers: list[tuple[int, int]], present: bytes) -> tuple[Mask, list[int]]:
    """The mask as an array, and the rows of the buffers in it."""
    return np.frombuffer(present, np.uint8).copy(), [
        row for row, tensor in buffers if present[tensor]
    ]
