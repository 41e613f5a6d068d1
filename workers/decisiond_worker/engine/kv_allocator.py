"""Allocates sequence ids and KV cache slots, and counts references to the slots that forked sequences share."""

import numpy as np
from msgspec import Struct

from decisiond_worker.runners.base import CacheOperation, ForkSequence, FreeSequence, Slots


class _Extent(Struct, eq=False, gc=False):
    """The slots of one chunk, for the positions from `start` on. `parent` holds the position before `start`."""

    parent: "_Extent | None"
    start: int
    slots: Slots
    reference_counts: dict[int, int]
    """By end position: the number of sequences and child extents that use the slots before it."""


class KvSequence(Struct, eq=False, gc=False):
    id: int
    length: int
    last_extent: _Extent | None


class KvAllocator:
    """Mirrors the runner's cache. `operations` records the changes that the runner must apply before the next pass."""

    def __init__(self, num_slots: int, max_num_seqs: int) -> None:
        # A stack, so that recently used slots are reused first and the memory of unused slots is never touched.
        self._free_slots = np.arange(num_slots - 1, -1, -1, dtype=np.int32)
        self.num_free_slots = num_slots
        self._free_ids = list(reversed(range(max_num_seqs)))
        self.operations: list[CacheOperation] = []

    @property
    def num_free_seqs(self) -> int:
        return len(self._free_ids)

    def fork(self, parent: KvSequence | None, length: int) -> KvSequence:
        """Return a new sequence that shares the first `length` slots of `parent`."""
        sequence_id = self._free_ids.pop()
        if parent is None or not length:
            return KvSequence(sequence_id, 0, None)
        extent = parent.last_extent
        while extent and extent.start >= length:
            extent = extent.parent
        assert extent and length <= parent.length
        extent.reference_counts[length] = extent.reference_counts.get(length, 0) + 1
        self.operations.append(ForkSequence(parent.id, sequence_id, length))
        return KvSequence(sequence_id, length, extent)

    def extend(self, sequence: KvSequence, num_tokens: int) -> None:
        end = self.num_free_slots
        assert num_tokens <= end
        self.num_free_slots -= num_tokens
        slots = self._free_slots[self.num_free_slots : end].copy()
        # The sequence's reference to its last extent passes to the new extent.
        sequence.last_extent = _Extent(sequence.last_extent, sequence.length, slots, {sequence.length + num_tokens: 1})
        sequence.length += num_tokens

    def free(self, sequence: KvSequence) -> None:
        self._free_ids.append(sequence.id)
        self.operations.append(FreeSequence(sequence.id))
        extent, end = sequence.last_extent, sequence.length
        while extent:
            start, counts = extent.start, extent.reference_counts
            if count := counts.pop(end) - 1:
                counts[end] = count
                return
            used_end = max(counts, default=start)
            if end > used_end:
                unused_slots = extent.slots[used_end - start : end - start]
                self._free_slots[self.num_free_slots : self.num_free_slots + end - used_end] = unused_slots
                self.num_free_slots += end - used_end
            if counts:
                return
            extent, end = extent.parent, start


def get_slot_table(sequence: KvSequence) -> Slots:
    """Return the slot of each position of a sequence that is not empty."""
    parts, extent, end = [], sequence.last_extent, sequence.length
    while extent:
        parts.append(extent.slots[: end - extent.start])
        end, extent = extent.start, extent.parent
    return parts[0] if len(parts) == 1 else np.concatenate(parts[::-1])


def has_unshared_slots(sequence: KvSequence) -> bool:
    """Return True if freeing `sequence` would free at least one slot."""
    counts = sequence.last_extent.reference_counts if sequence.last_extent else {}
    return counts.get(sequence.length) == 1 and max(counts) == sequence.length
