import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.lane import frames
from shoal.lane.payload import Codec, Spans
from shoal.proto import job_pb2
from shoal.tensors.blocks import BLOCK, Layout

CHUNK = frames.CHUNK_BYTES


@given(st.lists(st.integers(0, 20 * BLOCK), max_size=12), st.integers(1, 7))
def test_pieces_cover_each_tensor_once_and_spread_evenly(counts, slots):
    tensors = [job_pb2.Tensor(shape=[count], dtype="float32", group=0) for count in counts]
    held = Layout(tensors).pieces(slots)
    for number, count in enumerate(counts):
        bounds = sorted((p.start, p.stop) for pieces in held for p in pieces if p.tensor == number)
        assert [0] + [stop for _, stop in bounds] == [start for start, _ in bounds] + [count]
        assert all(start % BLOCK == 0 for start, _ in bounds)
    loads = [sum(piece.stop - piece.start for piece in pieces) for pieces in held]
    assert max(loads) - min(loads) <= 2 * BLOCK


@pytest.mark.parametrize("sizes", [[], [3, 5], [CHUNK - 10], [CHUNK, 1, 2 * CHUNK + 7], [64 << 20]])
def test_a_frame_arrives_whole_in_chunks_of_bounded_size(sizes):
    tensors = [np.random.default_rng(size).bytes(size) for size in sizes]
    chunks = list(frames.chunks(b"header", [memoryview(tensor) for tensor in tensors]))
    assert len(chunks) == math.ceil((sum(sizes) + 10) / CHUNK)
    assert max(map(len, chunks)) <= CHUNK
    reader, targets = frames.ChunkReader(iter(chunks)), [bytearray(size) for size in sizes]
    assert reader.header() == b"header"
    reader.fill([memoryview(target) for target in targets])
    assert targets == tensors


def test_half_a_frame_is_never_taken_for_a_whole_one():
    *chunks, _ = frames.chunks(b"", [memoryview(bytes(2 * CHUNK))])
    reader = frames.ChunkReader(iter(chunks))
    reader.header()
    with pytest.raises(EOFError):
        reader.fill([memoryview(bytearray(2 * CHUNK))])


@pytest.mark.parametrize("compression", ["", "bf16"])
@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 16, BLOCK, 3 * BLOCK + 5]), *[st.booleans()] * 3)),
    st.integers(1, 3),
)
def test_what_is_masked_arrives_whether_or_not_it_is_lent(compression, tensors, slots):
    layout = Layout(
        [
            job_pb2.Tensor(
                shape=[count], dtype="float32", **({"group": 0} if trained else {"buffer": True})
            )
            for count, trained, _, _ in tensors
        ]
    )
    sent, arrived, expected = np.zeros((3, layout.size // 4), "f")
    mask, lent, codec = bytes(masked for _, _, masked, _ in tensors), {}, Codec(compression)
    for number, (count, trained, masked, lends) in enumerate(tensors):
        place = slice(start := layout.offsets[number] // 4, start + count)
        values = np.random.default_rng(number).integers(1, 256, count).astype("f")
        expected[place] = values * masked
        if trained and lends:
            lent[number], sent[place] = values, -1
        else:
            sent[place] = values
    for pieces in layout.pieces(slots):
        source, target = (Spans(m.view("B").data, layout, pieces) for m in (sent, arrived))
        packed = source.pack(mask, codec, lent)
        reader = frames.ChunkReader(iter([b"".join(packed) + frames.frame(b"next")]))
        target.unpack(mask, codec, reader.fill)
        assert reader.header() == b"next"
    assert np.array_equal(arrived, expected)
