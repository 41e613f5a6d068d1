"""The inputs of a forward pass, in one int32 buffer of fixed layout: it takes one copy, and CUDA graphs can read it.

A pass has two stages. The trunk runs on every token of the batch. The tail runs from the last attention layer's
queries onward, and only on each output's window of tokens.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from decisiond_worker.runners.base import RunnerLimits

# Slot 0 stays zero, as the convolution input before a prompt's first token. Padding rows write to slot 1.
PADDING_SLOT = 1
NUM_RESERVED_SLOTS = 2
ROWS_PER_TILE = 4
"""A stage with room for `num_rows` rows has room for `num_rows // ROWS_PER_TILE` attention tiles."""

_TILE_FIELDS = 4


class StageInputs(NamedTuple):
    sources: Tensor
    """For each row: its token id in the trunk, and its row of the trunk in the tail."""
    positions: Tensor
    table_indices: Tensor
    """For each row, the index of its slot in `slot_table`. The slots of the preceding tokens come before it."""
    tiles: Tensor
    """As in `kernels.reference.compute_attention`."""
    slot_table: Tensor

    def narrow(self, num_rows: int, num_tiles: int) -> "StageInputs":
        rows = slice(num_rows)
        return StageInputs(
            self.sources[rows], self.positions[rows], self.table_indices[rows], self.tiles[:num_tiles], self.slot_table
        )


class InputBuffer:
    def __init__(self, limits: RunnerLimits, table_size: int, device: torch.device, is_pinned: bool = False) -> None:
        max_rows = limits.max_num_batched_tokens
        # The table is last, so that a copy can stop at the end of its used part.
        sizes = [max_rows, max_rows, max_rows, _TILE_FIELDS * (max_rows // ROWS_PER_TILE)] * 2
        self.table_start = sum(sizes)
        self.data = torch.zeros(self.table_start + table_size, dtype=torch.int32, device=device, pin_memory=is_pinned)
        *parts, self.slot_table = self.data.split([*sizes, table_size])
        self.trunk, self.tail = (
            StageInputs(sources, positions, table_indices, tiles.view(-1, _TILE_FIELDS), self.slot_table)
            for sources, positions, table_indices, tiles in (parts[:4], parts[4:])
        )
