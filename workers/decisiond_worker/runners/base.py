"""The interface between the engine and a runner, which executes batches on a device."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from decisiond_worker.prompt import Scores
from decisiond_worker.runners.model_file import MediaChunk
from decisiond_worker.tokens import Tokens

Slots = NDArray[np.int32]
NO_SLOTS: Slots = np.empty(0, np.int32)


@dataclass(frozen=True, slots=True)
class RunnerLimits:
    """The sizes and the batch shapes that a runner supports."""

    num_kv_slots: int
    max_num_seqs: int
    """Counts cached sequences as well as those in the batch."""
    max_num_batched_tokens: int
    max_num_outputs: int
    supports_partial_prefix: bool
    """Whether a sequence can be forked before its end. llama.cpp's recurrent state and sliding windows cannot."""
    supports_varlen: bool
    """Whether chunks of unequal length run in one forward pass."""
    supports_batching: bool = True
    supports_same_batch_parents: bool = False
    """Whether a chunk can continue another chunk of its batch. Such a runner addresses its cache by `slots`."""
    max_num_context_tokens: int = sys.maxsize
    """The limit on the sum of a batch's sequence lengths, cached tokens included."""
    output_window: int = 1
    """The number of tokens, ending at an output, that must be computed in the output's chunk."""
    max_batches_in_flight: int = 1
    num_reserve_slots: int = 0
    """The part of `num_kv_slots` to use only for queued prompts, because a slot takes memory once it is used."""


class ChunkOutput(Struct, frozen=True, gc=False):
    """The scores to return for the token at `offset` in a chunk. The other fields are as in `OutputSpec`, `Prompt`."""

    offset: int
    token_ids: tuple[int, ...] | None = None
    log_probabilities: bool = False


class SequenceChunk(Struct, frozen=True):
    """Tokens that continue a sequence of `start` tokens."""

    sequence_id: int
    start: int
    tokens: Tokens
    outputs: Sequence[ChunkOutput]
    """In order of `offset`, which may repeat."""
    segment_ids: bytes = b""
    media: Sequence[tuple[int, MediaChunk]] = ()
    """Every media chunk of the whole sequence, with its position."""
    slots: Slots = NO_SLOTS
    """The KV cache slot of every token of the sequence, ending with those of `tokens`."""


class ForkSequence(Struct, frozen=True, gc=False):
    """Start the empty sequence `sequence_id` with the first `length` tokens of `parent_id`, sharing their slots."""

    parent_id: int
    sequence_id: int
    length: int


class FreeSequence(Struct, frozen=True, gc=False):
    sequence_id: int


CacheOperation = ForkSequence | FreeSequence


class Batch(Struct, frozen=True):
    """One forward pass."""

    chunks: Sequence[SequenceChunk]
    cache_operations: Sequence[CacheOperation] = ()
    """To apply in order, before the pass."""
    clears_cache: bool = False
    """Whether all sequences are freed before the pass."""
    encoder_inputs: Sequence[tuple[Tokens, range]] = ()
    """For an encoder-decoder model: each encoder input, with the ids of the sequences that attend to it."""


class BatchOutput(Struct, frozen=True):
    scores: Sequence[Scores]
    """One array for each `ChunkOutput` of the batch, in order. The caller owns them."""
    num_tokens: int
    """The number of tokens that the model ran on, counted by the runner."""
    num_padding_tokens: int = 0
    """The part of `num_tokens` that the runner added to the batch."""
    num_encoded_media: int = 0


class PendingOutput(Protocol):
    def wait_until_ready(self, should_stop: Callable[[], bool]) -> bool:
        """Return False if `should_stop()` became true while the device was busy. Otherwise call `get_result`."""

    def get_result(self) -> BatchOutput:
        """Block until the batch has finished. Results must be read in order of submission."""


class ModelRunner(Protocol):
    limits: RunnerLimits

    def submit_batch(self, batch: Batch) -> PendingOutput:
        """Start `batch`, which runs after all earlier batches. At most `max_batches_in_flight` may be unread."""


def count_unencoded_media(batch: Batch) -> int:
    """Return the number of images and audio files whose encoding this batch starts."""
    return len(
        {
            media_chunk
            for chunk in batch.chunks
            for position, media_chunk in chunk.media
            if chunk.start <= position < chunk.start + len(chunk.tokens)
            and media_chunk.is_first_of_item
            and not media_chunk.is_encoded
        }
    )
