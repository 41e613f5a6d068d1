"""A `llama_batch` over numpy arrays, filled a chunk at a time and not a token at a time."""

import ctypes
from collections.abc import Iterable

import llama_cpp
import numpy as np

from decisiond_worker.tokens import Tokens, to_array


class TokenBatch:
    def __init__(self, max_num_tokens: int, max_num_seqs: int) -> None:
        self._tokens = np.zeros(max_num_tokens, np.int32)
        self._positions = np.zeros(max_num_tokens, np.int32)
        self._sequence_counts = np.zeros(max_num_tokens, np.int32)
        self._sequence_pointers = np.zeros(max_num_tokens + 1, np.uintp)
        self._is_output = np.zeros(max_num_tokens, np.int8)
        # Every token's list of sequence ids is a slice of this one array.
        self._range = np.arange(max(max_num_tokens, max_num_seqs), dtype=np.int32)
        self._range_address = self._range.ctypes.data
        int32_pointer = ctypes.POINTER(ctypes.c_int32)
        self.struct = llama_cpp.llama_batch(
            token=self._tokens.ctypes.data_as(int32_pointer),
            pos=self._positions.ctypes.data_as(int32_pointer),
            n_seq_id=self._sequence_counts.ctypes.data_as(int32_pointer),
            seq_id=self._sequence_pointers.ctypes.data_as(ctypes.POINTER(int32_pointer)),
            logits=self._is_output.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def clear(self) -> None:
        self.struct.n_tokens = 0
        self._is_output[:] = 0

    def add_tokens(self, tokens: Tokens, position: int, sequence_ids: range, output_offsets: Iterable[int]) -> None:
        start = self.struct.n_tokens
        end = start + len(tokens)
        self._tokens[start:end] = to_array(tokens)
        self._positions[start:end] = self._range[: len(tokens)] + position
        self._sequence_counts[start:end] = len(sequence_ids)
        self._sequence_pointers[start:end] = self._range_address + sequence_ids.start * self._range.itemsize
        for offset in output_offsets:
            self._is_output[start + offset] = 1
        self.struct.n_tokens = end
