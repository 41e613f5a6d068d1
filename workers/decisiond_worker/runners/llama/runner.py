"""The `ModelRunner` on a llama.cpp context."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from decisiond_worker.errors import ModelError
from decisiond_worker.prompt import Scores
from decisiond_worker.runners.base import (
    Batch,
    BatchOutput,
    ForkSequence,
    PendingOutput,
    RunnerLimits,
    SequenceChunk,
    count_unencoded_media,
)
from decisiond_worker.runners.llama import library
from decisiond_worker.runners.llama.batch import TokenBatch
from decisiond_worker.runners.llama.extended_batch import ExtendedBatch, compute_position
from decisiond_worker.runners.llama.model import LlamaModel
from decisiond_worker.runners.model_file import OutputKind
from decisiond_worker.tokens import Tokens, is_media


@dataclass(frozen=True, slots=True)
class _LlamaOutput:
    get_result: Callable[[], BatchOutput]
    on_gpu: bool

    def wait_until_ready(self, should_stop: Callable[[], bool]) -> bool:
        # llama.cpp cannot be polled. On a GPU the pass is still running after the call, and on a CPU it has finished.
        return not (self.on_gpu and should_stop())


class LlamaRunner:
    def __init__(self, model: LlamaModel, limits: RunnerLimits, output_kind: OutputKind, threads: int) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = limits.num_kv_slots
        params.n_batch = params.n_ubatch = limits.max_num_batched_tokens
        params.n_seq_max = limits.max_num_seqs
        params.n_outputs_max = max(limits.max_num_outputs, limits.max_num_seqs)
        params.n_threads = params.n_threads_batch = threads
        params.kv_unified = True
        params.swa_full = True
        params.no_perf = True
        params.offload_kqv = params.op_offload = model.on_gpu
        params.embeddings = output_kind is not OutputKind.LOGITS
        if output_kind is not OutputKind.POOLED:
            params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_NONE
        if model.has_encoder:
            # T5's relative position bias makes flash attention abort.
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        handle = llama_cpp.llama_init_from_model(model.handle, params)
        if handle is None:
            raise ModelError(
                f"Failed to create a llama.cpp context with n_ctx={limits.num_kv_slots}: "
                f"{library.get_recent_errors()}. If memory is short, reduce `context` and `cache_tokens`"
            )
        self.limits = limits
        self._handle = handle
        self._on_gpu = model.on_gpu
        self._output_kind = output_kind
        self._memory: llama_cpp.llama_memory_t | None = llama_cpp.llama_get_memory(handle)
        self.is_causal = self._memory is not None and llama_cpp.llama_get_causal_attn(handle)
        self._sequence_lengths: dict[int, int] = {}
        is_logits = output_kind is OutputKind.LOGITS
        self._row_width = model.tokenizer.size if is_logits else llama_cpp.llama_model_n_embd_out(model.handle)
        self._token_batch = TokenBatch(limits.max_num_batched_tokens, limits.max_num_seqs)
        self._extended_batch = ExtendedBatch(handle, has_span_head=output_kind is OutputKind.HEAD)

    def submit_batch(self, batch: Batch) -> PendingOutput:
        self._update_cache(batch)
        num_encoded_media = count_unencoded_media(batch)
        offsets = [list({output.offset: None for output in chunk.outputs}) for chunk in batch.chunks]
        num_tokens = self._encode(batch.encoder_inputs) + self._decode(batch.chunks, offsets)

        def get_result() -> BatchOutput:
            scores = _gather_scores(batch.chunks, self._get_output_rows(batch.chunks, offsets))
            return BatchOutput(scores, num_tokens, num_encoded_media=num_encoded_media)

        return _LlamaOutput(get_result, self._on_gpu)

    def get_recurrent_state_bytes(self, sequence_id: int) -> int:
        flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        return int(llama_cpp.llama_state_seq_get_size_ext(self._handle, sequence_id, flags))

    def close(self) -> None:
        llama_cpp.llama_batch_ext_free(self._extended_batch.handle)
        llama_cpp.llama_free(self._handle)

    def _update_cache(self, batch: Batch) -> None:
        if self._memory is None:
            return
        if batch.clears_cache:
            self._sequence_lengths.clear()
            llama_cpp.llama_memory_clear(self._memory, False)
        for operation in batch.cache_operations:
            if isinstance(operation, ForkSequence):
                length, parent_length = operation.length, self._sequence_lengths[operation.parent_id]
                # llama.cpp would copy the recurrent state at the parent's end, and the answer would be wrong.
                if length > parent_length or (length < parent_length and not self.limits.supports_partial_prefix):
                    raise ModelError(f"Cannot fork a sequence of {parent_length} tokens at length {length}")
                end = length if length < parent_length else -1
                llama_cpp.llama_memory_seq_cp(self._memory, operation.parent_id, operation.sequence_id, 0, end)
                self._sequence_lengths[operation.sequence_id] = length
            elif self._sequence_lengths.pop(operation.sequence_id, 0):
                llama_cpp.llama_memory_seq_rm(self._memory, operation.sequence_id, -1, -1)

    def _encode(self, encoder_inputs: Sequence[tuple[Tokens, range]]) -> int:
        """Run the encoder, and return the number of tokens."""
        if not encoder_inputs:
            return 0
        num_tokens = sum(len(tokens) for tokens, _ in encoder_inputs)
        self._check_batch_size(num_tokens, num_tokens)
        self._token_batch.clear()
        for tokens, sequence_ids in encoder_inputs:
            self._token_batch.add_tokens(tokens, 0, sequence_ids, range(len(tokens)))
        _check_status(llama_cpp.llama_encode(self._handle, self._token_batch.struct))
        return num_tokens

    def _decode(self, chunks: Sequence[SequenceChunk], offsets: Sequence[Sequence[int]]) -> int:
        """Run the decoder, and return the number of tokens."""
        if not chunks:
            return 0
        if self._output_kind is not OutputKind.LOGITS:
            # With embeddings on, llama.cpp requires every token to be an output.
            offsets = [range(len(chunk.tokens)) for chunk in chunks]
        num_tokens = sum(len(chunk.tokens) for chunk in chunks)
        self._check_batch_size(num_tokens, sum(map(len, offsets)))
        if any(chunk.segment_ids or (chunk.media and is_media(max(chunk.tokens))) for chunk in chunks):
            self._extended_batch.clear()
            for chunk, chunk_offsets in zip(chunks, offsets, strict=True):
                self._extended_batch.add_chunk(chunk, chunk_offsets)
            process_type = llama_cpp.LLAMA_PROCESS_TYPE_DECODE
            _check_status(llama_cpp.llama_process(self._handle, process_type, self._extended_batch.handle))
        else:
            self._token_batch.clear()
            for chunk, chunk_offsets in zip(chunks, offsets, strict=True):
                position, sequence_id = compute_position(chunk, chunk.start), chunk.sequence_id
                self._token_batch.add_tokens(chunk.tokens, position, range(sequence_id, sequence_id + 1), chunk_offsets)
            _check_status(llama_cpp.llama_decode(self._handle, self._token_batch.struct))
        self._sequence_lengths.update((chunk.sequence_id, chunk.start + len(chunk.tokens)) for chunk in chunks)
        return num_tokens

    def _get_output_rows(self, chunks: Sequence[SequenceChunk], offsets: list[list[int]]) -> NDArray[np.float32]:
        """Return one row for each of `offsets`. It may be a view of a buffer that the next pass overwrites."""
        row_count = sum(map(len, offsets))
        if not row_count:
            llama_cpp.llama_synchronize(self._handle)
            return np.empty((0, self._row_width), np.float32)
        if self._output_kind is OutputKind.LOGITS:
            return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._handle), (row_count, self._row_width))
        if self._output_kind is OutputKind.POOLED:
            pooled = llama_cpp.llama_get_embeddings_seq(self._handle, chunks[0].sequence_id)
            return np.ctypeslib.as_array(pooled, (1, self._row_width))
        *starts, num_tokens = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        embeddings = np.ctypeslib.as_array(llama_cpp.llama_get_embeddings(self._handle), (num_tokens, self._row_width))
        if self._output_kind is OutputKind.HEAD:
            return embeddings[np.newaxis, :, 0]
        return embeddings[[start + offset for start, group in zip(starts, offsets, strict=True) for offset in group]]

    def _check_batch_size(self, num_tokens: int, num_outputs: int) -> None:
        """llama.cpp would abort the process."""
        if num_tokens > self.limits.max_num_batched_tokens or num_outputs > self.limits.max_num_outputs:
            raise ModelError(f"A batch of {num_tokens} tokens and {num_outputs} outputs exceeds {self.limits}")


def _check_status(status: int) -> None:
    if status != 0:
        raise ModelError(f"llama.cpp failed with status {status}: {library.get_recent_errors()}")


def _gather_scores(chunks: Sequence[SequenceChunk], rows: NDArray[np.float32]) -> list[Scores]:
    """`rows` has one row for each distinct offset of each chunk."""
    all_scores, row_iterator = [], iter(rows)
    for chunk in chunks:
        offset = None
        for output in chunk.outputs:
            if output.offset != offset:
                offset, row, log_normalizer = output.offset, next(row_iterator), None
            scores = (row if output.token_ids is None else row[list(output.token_ids)]).astype(np.float64)
            if output.log_probabilities:
                if log_normalizer is None:
                    max_logit = row.max()
                    log_normalizer = float(max_logit + np.log(np.exp(row - max_logit).sum(dtype=np.float64)))
                scores -= log_normalizer
            all_scores.append(scores)
    return all_scores
