"""Encodes images and audio into input embeddings, with llama.cpp's mtmd."""

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import llama_cpp
import numpy as np
from cachetools import LRUCache
from llama_cpp import mtmd_cpp as mtmd
from numpy.typing import NDArray

from decisiond_worker.errors import ModelError, UnsupportedInputError
from decisiond_worker.multimodal import InvalidMediaError, decode_audio, decode_image
from decisiond_worker.protocol.types import Media, MediaKind
from decisiond_worker.runners.llama import library
from decisiond_worker.runners.llama.model import LlamaModel
from decisiond_worker.runners.model_file import MultimodalInputs
from decisiond_worker.tokens import Tokens, from_ids, make_placeholder_tokens

_CACHE_BYTES = 256 * 2**20
POSITION_AXES = 4
_PLACEHOLDER_IMAGE_SIZE = 64
# mtmd aborts on audio that has no whole frame.
_MIN_AUDIO_S = 0.05


class MtmdChunk:
    """Holds mtmd's preprocessed pixels or samples until it is encoded, and from then on only the embeddings."""

    def __init__(
        self, processor: "LlamaMultimodalProcessor", handle: mtmd.mtmd_input_chunk_p, identity: bytes, is_first: bool
    ) -> None:
        count = mtmd.mtmd_input_chunk_get_n_tokens(handle)
        self.tokens = make_placeholder_tokens(identity, count)
        self.is_first_of_item = is_first
        self.num_positions: int = mtmd.mtmd_input_chunk_get_n_pos(handle)
        """How far it advances the text's position. With two-dimensional positions that is less than its length."""
        self.positions = np.repeat(np.arange(count, dtype=np.int32), POSITION_AXES).reshape(count, POSITION_AXES)
        """Relative to the chunk's first."""
        image = mtmd.mtmd_input_chunk_get_tokens_image(handle)
        if image and processor.has_2d_positions:
            positions = (mtmd.mtmd_image_tokens_get_decoder_pos(image, 0, index) for index in range(count))
            self.positions = np.array([(axes.t, axes.y, axes.x, axes.z) for axes in positions], np.int32)
        self.axis_mask = np.array([1, 1, 1, not (image and processor.has_2d_positions)], np.int32)
        """1 for each axis on which `positions` is offset by the position of the chunk."""
        self._processor = processor
        self._handle = mtmd.mtmd_input_chunk_copy(handle)
        self._free_input = weakref.finalize(self, mtmd.mtmd_input_chunk_free, self._handle)
        self._embeddings: NDArray[np.float32] | None = None

    @property
    def is_encoded(self) -> bool:
        return self._embeddings is not None

    def get_embeddings(self) -> NDArray[np.float32]:
        if self._embeddings is None:
            self._embeddings = self._processor.encode_chunk(self._handle, len(self.tokens))
            self._free_input()
        return self._embeddings


@dataclass(frozen=True, slots=True)
class _PreprocessedItem:
    tokens: Tokens
    chunks: tuple[MtmdChunk, ...]
    seconds: float


class LlamaMultimodalProcessor:
    def __init__(self, path: str, model: LlamaModel, threads: int, gpu: bool = False) -> None:
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = gpu
        params.n_threads = threads
        params.print_timings = params.warmup = False
        handle = mtmd.mtmd_init_from_file(os.fsencode(path), model.handle, params)
        if handle is None:
            raise ModelError(f"llama.cpp cannot load the projector {path}: {library.get_recent_errors()}")
        is_supported = not mtmd.mtmd_decode_use_non_causal(handle, None)
        self.unsupported_reason = "" if is_supported else "its projector needs bidirectional attention inside an image"
        self._handle = handle
        self._tokenizer = model.tokenizer
        self._row_width = llama_cpp.llama_model_n_embd_inp(model.handle)
        self.has_2d_positions = bool(mtmd.mtmd_decode_use_mrope(handle))
        supported: dict[MediaKind, bool] = {
            "image": mtmd.mtmd_support_vision(handle),
            "audio": mtmd.mtmd_support_audio(handle),
        }
        self.kinds = tuple(kind for kind in supported if supported[kind] and is_supported)
        self._cached_items: LRUCache[tuple[str, int, bytes], _PreprocessedItem] = LRUCache(
            _CACHE_BYTES, getsizeof=self._estimate_item_bytes
        )
        # An image has the same embeddings at any position in a prompt. Only the text around them may differ.
        self._chunks: weakref.WeakValueDictionary[tuple[str, bytes], MtmdChunk] = weakref.WeakValueDictionary()
        self._cache_lock = threading.Lock()

    def preprocess(self, cache_namespace: str, items: Sequence[Media]) -> MultimodalInputs:
        preprocessed, image_count = [], 0
        for item in items:
            preprocessed.append(self._get_item(cache_namespace, item, image_count if item.kind == "image" else 0))
            image_count += item.kind == "image"
        chunks = tuple(chunk for item in preprocessed for chunk in item.chunks)
        return MultimodalInputs(
            tuple(item.tokens for item in preprocessed), chunks, sum(item.seconds for item in preprocessed)
        )

    def encode_chunk(self, chunk: mtmd.mtmd_input_chunk_p | None, count: int) -> NDArray[np.float32]:
        if chunk is None or mtmd.mtmd_encode_chunk(self._handle, chunk) != 0:
            raise ModelError(f"the media encoder failed: {library.get_recent_errors()}")
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._handle), (count, self._row_width)).copy()

    def _get_item(self, cache_namespace: str, media: Media, num_earlier_images: int) -> _PreprocessedItem:
        key = cache_namespace, num_earlier_images, media.digest
        with self._cache_lock:
            item = self._cached_items.get(key)
        if item is None:
            item = self._preprocess_item(cache_namespace, media, num_earlier_images)
            if self._estimate_item_bytes(item) <= _CACHE_BYTES:
                with self._cache_lock:
                    item = self._cached_items.setdefault(key, item)
        return item

    def _preprocess_item(self, cache_namespace: str, media: Media, num_earlier_images: int) -> _PreprocessedItem:
        with ExitStack() as cleanup:
            bitmap = self._create_bitmap(media)
            cleanup.callback(mtmd.mtmd_bitmap_free, bitmap)
            output = mtmd.mtmd_input_chunks_init()
            if output is None:
                raise MemoryError
            cleanup.callback(mtmd.mtmd_input_chunks_free, output)
            # Some projectors number a prompt's images, so placeholders take the earlier indices and are dropped.
            placeholder = mtmd.mtmd_bitmap_init(_PLACEHOLDER_IMAGE_SIZE, _PLACEHOLDER_IMAGE_SIZE, None)
            cleanup.callback(mtmd.mtmd_bitmap_free, placeholder)
            marker, separator = mtmd.mtmd_get_marker(self._handle), self._tokenizer.eos
            text = marker * num_earlier_images + self._tokenizer.decode_token(separator) + marker
            bitmaps = (mtmd.mtmd_bitmap_p_ctypes * (num_earlier_images + 1))(
                *[placeholder] * num_earlier_images, bitmap
            )
            request = mtmd.mtmd_input_text(text, len(text), False, True)
            if mtmd.mtmd_tokenize(self._handle, output, ctypes.pointer(request), bitmaps, len(bitmaps)) != 0:
                raise UnsupportedInputError(
                    "media_invalid", f"the model cannot read this {media.kind}; check its size", media.location
                )
            samples = mtmd.mtmd_bitmap_get_nx(bitmap) if media.kind == "audio" else 0
            seconds = samples and samples / mtmd.mtmd_get_audio_sample_rate(self._handle)
            return _PreprocessedItem(
                *self._read_chunks_after(separator, output, cache_namespace, media.digest), seconds
            )

    def _read_chunks_after(
        self, separator: Tokens, output: mtmd.mtmd_input_chunks_p, cache_namespace: str, digest: bytes
    ) -> tuple[Tokens, tuple[MtmdChunk, ...]]:
        tokens, chunks, is_past_separator = "", list[MtmdChunk](), False
        for index in range(mtmd.mtmd_input_chunks_size(output)):
            handle = mtmd.mtmd_input_chunks_get(output, index)
            if mtmd.mtmd_input_chunk_get_type(handle) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                count = ctypes.c_size_t()
                text = from_ids(mtmd.mtmd_input_chunk_get_tokens_text(handle, ctypes.pointer(count))[: count.value])
                tokens += text if is_past_separator else text.partition(separator)[2]
                is_past_separator = is_past_separator or separator in text
            elif is_past_separator:
                identity = digest + str(len(chunks)).encode()
                chunk = self._chunks.get((cache_namespace, identity)) or MtmdChunk(
                    self, handle, identity, is_first=not chunks
                )
                self._chunks[cache_namespace, identity] = chunk
                chunks.append(chunk)
                tokens += chunks[-1].tokens
        return tokens, tuple(chunks)

    def _create_bitmap(self, media: Media) -> mtmd.mtmd_bitmap_p:
        bitmap: mtmd.mtmd_bitmap_p | None
        try:
            if media.kind == "image":
                pixels = decode_image(media.data)
                height, width, _ = pixels.shape
                bitmap = mtmd.mtmd_bitmap_init(width, height, pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))
            else:
                rate = mtmd.mtmd_get_audio_sample_rate(self._handle)
                samples = decode_audio(media.data, rate)
                if len(samples) < _MIN_AUDIO_S * rate:
                    raise InvalidMediaError(f"The audio is shorter than {_MIN_AUDIO_S} s; send a longer recording")
                bitmap = mtmd.mtmd_bitmap_init_from_audio(
                    len(samples), samples.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
                )
        except InvalidMediaError as error:
            raise UnsupportedInputError("media_invalid", str(error), media.location) from None
        if bitmap is None:
            raise MemoryError
        return bitmap

    def _estimate_item_bytes(self, item: _PreprocessedItem) -> int:
        # An item that is rejected or aborted keeps its pixels: 32 by 32 for a row, as three floats each.
        row_bytes = 4 * max(self._row_width, 3 * 32 * 32)
        return row_bytes * len(item.tokens)
