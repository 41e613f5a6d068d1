"""Writes a batch's chunks into a host `InputBuffer`, as one packed stream of tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from decisiond_worker.errors import ModelError
from decisiond_worker.runners.base import RunnerLimits, SequenceChunk
from decisiond_worker.runners.torch.input_buffer import (
    NUM_RESERVED_SLOTS,
    PADDING_SLOT,
    ROWS_PER_TILE,
    InputBuffer,
    StageInputs,
)
from decisiond_worker.tokens import to_array


class PackingParams(NamedTuple):
    history_length: int
    """The number of preceding tokens that a convolution reads."""
    output_window: int
    tile_tokens: int
    buckets: Sequence[int]
    """The row counts, in increasing order, that a stage is padded to. Empty for no padding."""


class StageSize(NamedTuple):
    num_rows: int
    num_tiles: int


class PackedBatch(NamedTuple):
    num_tokens: int
    trunk: StageSize
    tail: StageSize
    output_rows: slice
    """The part of the slot table that lists each output's row of the tail."""
    label_ids: slice
    """The part of the slot table that lists the distinct token ids of all outputs. The used part ends with it."""
    label_columns: list[list[int]]
    """For each output, the index of each of its token ids among `label_ids`."""


def compute_table_size(limits: RunnerLimits, params: PackingParams, vocabulary_size: int) -> int:
    # A batch has at most one chunk and one window for each output, and each has its history before it.
    size_per_output = 2 * params.history_length + params.output_window + 1
    padding_size = params.history_length + 1
    return padding_size + limits.max_num_context_tokens + size_per_output * limits.max_num_outputs + vocabulary_size


class _StageWriter:
    def __init__(self, inputs: StageInputs, params: PackingParams) -> None:
        self.sources, self._positions, self._table_indices, self._tiles, _ = (tensor.numpy() for tensor in inputs)
        self._params = params
        self._row_numbers = np.arange(len(self.sources), dtype=np.int32)
        self._tile_list: list[tuple[int, int, int, int]] = []
        self.num_rows = 0

    def add_rows(self, count: int, position: int, table_index: int, key_table_offset: int) -> slice:
        """Append the tokens at `position` onward. The first has its slot at `table_index`."""
        first_row, tile_tokens, offsets = self.num_rows, self._params.tile_tokens, self._row_numbers[:count]
        rows = slice(first_row, first_row + count)
        np.add(offsets, position, out=self._positions[rows])
        np.add(offsets, table_index, out=self._table_indices[rows])
        for start in range(0, count, tile_tokens):
            end = min(start + tile_tokens, count)
            self._tile_list.append((first_row + start, end - start, key_table_offset, position + end))
        self.num_rows += count
        return rows

    def finish(self) -> StageSize:
        """Pad the stage to a bucket, and reset the writer for the next batch."""
        num_rows, num_tiles, buckets = self.num_rows, len(self._tile_list), self._params.buckets
        size = StageSize(num_rows, num_tiles)
        if num_rows:
            self._tiles[:num_tiles] = self._tile_list
        if num_rows and buckets:
            bucket = buckets[bisect_left(buckets, max(num_rows, num_tiles * ROWS_PER_TILE))]
            size = StageSize(bucket, bucket // ROWS_PER_TILE)
            self.sources[num_rows:bucket] = self._positions[num_rows:bucket] = 0
            self._table_indices[num_rows:bucket] = self._params.history_length
            self._tiles[num_tiles : size.num_tiles] = 0
        self.num_rows, self._tile_list = 0, []
        return size


class BatchPacker:
    def __init__(self, buffer: InputBuffer, params: PackingParams) -> None:
        self.buffer, self._params = buffer, params
        self._trunk, self._tail = _StageWriter(buffer.trunk, params), _StageWriter(buffer.tail, params)
        self._table = buffer.slot_table.numpy()
        # The table begins with the history and the slot of the padding rows.
        self._table[params.history_length] = PADDING_SLOT
        self._table_length = 0

    def pack_chunks(self, chunks: Sequence[SequenceChunk]) -> PackedBatch:
        trunk, tail, table = self._trunk, self._tail, self._table
        self._table_length = self._params.history_length + 1
        output_rows: list[int] = []
        columns_by_label: dict[int, int] = {}
        label_columns: list[list[int]] = []
        for chunk in chunks:
            table_offset = self._append_sequence(len(chunk.slots))
            np.add(chunk.slots, NUM_RESERVED_SLOTS, out=table[table_offset : self._table_length])
            rows = trunk.add_rows(len(chunk.tokens), chunk.start, table_offset + chunk.start, table_offset)
            trunk.sources[rows] = to_array(chunk.tokens)
            for output in chunk.outputs:
                window = min(self._params.output_window, chunk.start + output.offset + 1)
                first_offset = output.offset + 1 - window
                if output.token_ids is None or output.log_probabilities or first_offset < 0:
                    raise ModelError("The PyTorch runner returns only label logits, and needs their whole window")
                # The tail's convolutions keep their inputs in scratch slots, one for each row of the tail.
                scratch_offset, first_slot = self._append_sequence(window), NUM_RESERVED_SLOTS + tail.num_rows
                table[scratch_offset : self._table_length] = range(first_slot, first_slot + window)
                tail_rows = tail.add_rows(window, chunk.start + first_offset, scratch_offset, table_offset)
                tail.sources[tail_rows] = range(rows.start + first_offset, rows.start + first_offset + window)
                output_rows.append(tail_rows.stop - 1)
                label_columns.append(
                    [columns_by_label.setdefault(label, len(columns_by_label)) for label in output.token_ids]
                )
        labels_start = self._table_length + len(output_rows)
        labels_end = labels_start + len(columns_by_label)
        table[self._table_length : labels_end] = [*output_rows, *columns_by_label]
        return PackedBatch(
            num_tokens=trunk.num_rows,
            trunk=trunk.finish(),
            tail=tail.finish(),
            output_rows=slice(self._table_length, labels_start),
            label_ids=slice(labels_start, labels_end),
            label_columns=label_columns,
        )

    def _append_sequence(self, length: int) -> int:
        """Reserve `length` entries of the table after a history of zero slots, and return the offset of the first."""
        offset = self._table_length + self._params.history_length
        self._table[self._table_length : offset] = 0
        self._table_length = offset + length
        return offset
