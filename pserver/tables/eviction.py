"""Takes a table's oldest rows out of its index, for `steps_to_live` and `max_rows`.

Each bucket has a queue of its oldest rows, a quarter or so, in order of (stamp, key). A row that has
been trained since the queue was filled is passed over.
"""

import heapq

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.tables.metadata import IN_BUCKET, Metadata
from shoal.pserver.tables.entries import COUNT, SIZE, START, Arena
from shoal.pserver.tables.store import ID_WORDS, RowStore, forget, row_in
from shoal.tensors.prefetch import AHEAD, prefetch
from shoal.tensors.row_kernels import kernel, key
from shoal.tensors.rows import BUCKETS, Ids, Values

Queue = NDArray[np.uint32]
# A queue's cursor: its next place, its end, the clock at its filling, and a stamp that no row is below.
_NEXT, _END, _FILLED, _OLDEST = range(4)
_QUEUED_SHARE, _LEAST_QUEUED = 4, 16


class Eviction:
    def __init__(self, store: RowStore) -> None:
        self._store = store
        self._queues, self._cursors = (
            np.empty((BUCKETS, 0), np.uint32),
            np.zeros((BUCKETS, 4), "i8"),
        )

    def evict(self, metadata: Metadata, most_rows: Ids, expired: int) -> Ids:
        """Return the rows beyond each bucket's `most_rows`, and those stamped `expired` or before."""
        store, index = self._store, self._store.index
        length = _LEAST_QUEUED + int(index.heads[:, COUNT].max()) // _QUEUED_SHARE
        if length > 1.5 * self._queues.shape[1]:
            self._queues, self._cursors[:, :_FILLED] = np.empty((BUCKETS, length), np.uint32), 0
        return _evict(
            (index.heads, index.arena, store.words, store.stride),
            (self._queues, self._cursors),
            (metadata.clock, metadata.floors, metadata.evicted),
            most_rows,
            expired,
        )


@kernel
def _evict(
    store: tuple[Ids, Arena, Values, int],
    queued: tuple[Queue, Ids],
    metadata: tuple[int, Ids, Ids],
    most_rows: Ids,
    expired: int,
) -> Ids:
    (heads, arena, words, stride), (queues, cursors), (clock, floors, evicted) = (
        store,
        queued,
        metadata,
    )
    ids, stamps, victims = words.view(np.int64), words.view(np.uint32)[ID_WORDS:], []
    for bucket in range(BUCKETS):
        head, queue, cursor = heads[bucket], queues[bucket], cursors[bucket]
        while head[COUNT] > most_rows[bucket] or (head[COUNT] and cursor[_OLDEST] <= expired):
            if cursor[_NEXT] == cursor[_END]:
                own = arena[head[START] : head[START] + head[SIZE]]
                cursor[_NEXT], cursor[_FILLED] = 0, clock
                cursor[_END] = _fill(queue, own, words, stride)
            row = int(np.int64(queue[cursor[_NEXT]]))
            prefetch(words, queue[min(cursor[_NEXT] + 3, cursor[_END] - 1)] * stride)
            stamp = stamps[row * stride]
            if stamp <= cursor[_FILLED]:
                cursor[_OLDEST] = stamp
                if head[COUNT] <= most_rows[bucket] and stamp > expired:
                    break
                hashed = key(ids[row * stride // 2])
                forget(head, arena, hashed, row)
                floors[bucket, 0], floors[bucket, 1] = stamp, np.int64(hashed & IN_BUCKET) + 1
                evicted[bucket] += 1
                victims.append(row)
            cursor[_NEXT] += 1
    return np.array(victims, np.int64)


@kernel
def _fill(queue: Queue, entries: Arena, words: Values, stride: int) -> int:
    ids, stamps = words.view(np.int64), words.view(np.uint32)[ID_WORDS:]
    heap = []
    for at in range(entries.size):
        if at + 2 * AHEAD < entries.size:
            prefetch(words, row_in(entries[at + 2 * AHEAD]) * stride)
        if entries[at]:
            row = row_in(entries[at])
            hashed = key(ids[row * stride // 2])
            heap.append((stamps[row * stride], hashed, row))
    heapq.heapify(heap)
    count = min(len(heap), queue.size)
    for at in range(count):
        queue[at] = heapq.heappop(heap)[2]
    return count
