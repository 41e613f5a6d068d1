"""llama.cpp's extended batch, for chunks with media or segment ids. It is filled a token at a time."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, cast

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from decisiond_worker.errors import ModelError
from decisiond_worker.runners.base import SequenceChunk
from decisiond_worker.runners.llama.library import bind_function
from decisiond_worker.runners.llama.multimodal import POSITION_AXES, MtmdChunk
from decisiond_worker.tokens import is_media


class _Embedding(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("rows", ctypes.c_size_t), ("width", ctypes.c_size_t))


# Declared with plain addresses, since creating a typed pointer for each row takes longer than the call.
_ADD_SIGNATURE = (ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32)
_add_token = bind_function("llama_batch_ext_add_token", *_ADD_SIGNATURE, ctypes.c_int32)
_add_embedding = bind_function("llama_batch_ext_add_embd", *_ADD_SIGNATURE, _Embedding)
_SET_SIGNATURE = (ctypes.c_bool, ctypes.c_void_p, ctypes.c_int32)
_set_position = bind_function("llama_batch_ext_set_pos", *_SET_SIGNATURE, ctypes.c_void_p)
_set_span_kind = bind_function(
    "_Z34llama_batch_ext_set_decision_orderP15llama_batch_exti20llama_decision_order", *_SET_SIGNATURE, ctypes.c_int32
)
_set_question_number = bind_function(
    "_Z34llama_batch_ext_set_decision_groupP15llama_batch_extii", *_SET_SIGNATURE, ctypes.c_int32
)


def compute_position(chunk: SequenceChunk, index: int) -> int:
    """Return the model's position for the text token, or the start of the media, at `index` in the sequence."""
    earlier_media = (media for start, media in _get_media(chunk) if start + len(media.tokens) <= index)
    return index - sum(len(media.tokens) - media.num_positions for media in earlier_media)


class ExtendedBatch:
    def __init__(self, context: llama_cpp.llama_context_p, has_span_head: bool) -> None:
        handle = llama_cpp.llama_batch_ext_init(context)
        if handle is None:
            raise MemoryError
        self.handle = handle
        self._set_segment_id = _set_span_kind if has_span_head else _set_question_number

    def clear(self) -> None:
        llama_cpp.llama_batch_ext_clear(self.handle)

    def add_chunk(self, chunk: SequenceChunk, output_offsets: Iterable[int]) -> None:
        indices: list[int] = []
        while (offset := len(indices)) < len(chunk.tokens):
            add_part = self._add_media if is_media(chunk.tokens[offset]) else self._add_text
            indices += add_part(chunk, chunk.start + offset)
        accepted = [
            self._set_segment_id(self.handle, indices[offset], segment_id)
            for offset, segment_id in enumerate(chunk.segment_ids)
            if segment_id
        ]
        accepted += [
            llama_cpp.llama_batch_ext_set_output_logits(self.handle, indices[offset], True) for offset in output_offsets
        ]
        if min(indices) < 0 or not all(accepted):
            raise ModelError(f"llama.cpp rejected a chunk of {len(chunk.tokens)} tokens")

    def _add_text(self, chunk: SequenceChunk, start: int) -> list[int]:
        end = min((index for index, _ in chunk.media if index > start), default=chunk.start + len(chunk.tokens))
        tokens = chunk.tokens[start - chunk.start : end - chunk.start]
        positions = np.zeros((len(tokens), POSITION_AXES), np.int32)
        positions[:, 0] = np.arange(len(tokens)) + compute_position(chunk, start)
        indices = [_add_token(self.handle, chunk.sequence_id, ord(token)) for token in tokens]
        self._set_positions(indices, positions)
        return indices

    def _add_media(self, chunk: SequenceChunk, start: int) -> list[int]:
        media_start, media = max((item for item in _get_media(chunk) if item[0] <= start), key=lambda item: item[0])
        rows = slice(start - media_start, chunk.start + len(chunk.tokens) - media_start)
        embeddings = media.get_embeddings()[rows]
        embedding, indices = _Embedding(0, 1, embeddings.shape[1]), []
        for embedding.data in _get_row_addresses(embeddings):
            indices.append(_add_embedding(self.handle, chunk.sequence_id, embedding))
        self._set_positions(indices, media.positions[rows] + compute_position(chunk, media_start) * media.axis_mask)
        return indices

    def _set_positions(self, indices: list[int], positions: NDArray[np.int32]) -> None:
        for index, address in zip(indices, _get_row_addresses(positions), strict=True):
            _set_position(self.handle, index, address)


def _get_media(chunk: SequenceChunk) -> Sequence[tuple[int, MtmdChunk]]:
    return cast(Sequence[tuple[int, MtmdChunk]], chunk.media)


def _get_row_addresses(matrix: NDArray[Any]) -> range:
    return range(matrix.ctypes.data, matrix.ctypes.data + matrix.nbytes, matrix.strides[0])
