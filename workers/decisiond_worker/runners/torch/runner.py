"""The `ModelRunner` on PyTorch. On a GPU a batch is one copy and two graph replays, submitted without waiting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from decisiond_worker.runners.base import (
    Batch,
    BatchOutput,
    PendingOutput,
    RunnerLimits,
    SequenceChunk,
    count_unencoded_media,
)
from decisiond_worker.runners.torch.compilation import CudaGraphPool
from decisiond_worker.runners.torch.input_buffer import PADDING_SLOT, ROWS_PER_TILE, InputBuffer
from decisiond_worker.runners.torch.models.lfm2 import Lfm2Model
from decisiond_worker.runners.torch.packing import (
    BatchPacker,
    PackedBatch,
    PackingParams,
    StageSize,
    compute_table_size,
)

_CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class _TorchOutput:
    packed: PackedBatch
    logits: Tensor | None
    """On the host. It is valid once `event` has completed."""
    event: torch.cuda.Event | None
    num_encoded_media: int

    def wait_until_ready(self, should_stop: Callable[[], bool]) -> bool:
        # This spins, as CUDA's own wait does. A sleep would add its granularity to every request's latency.
        while self.event and not self.event.query():
            if should_stop():
                return False
        return True

    def get_result(self) -> BatchOutput:
        if self.event:
            self.event.synchronize()
        packed = self.packed
        rows = () if self.logits is None else self.logits.numpy().astype(np.float64)
        scores = [row[columns] for row, columns in zip(rows, packed.label_columns, strict=True)]
        num_rows = packed.trunk.num_rows
        return BatchOutput(scores, num_rows, num_rows - packed.num_tokens, self.num_encoded_media)


class TorchRunner:
    """It addresses its cache by each chunk's `slots`, so forking and freeing a sequence need no work here."""

    def __init__(self, model: Lfm2Model, limits: RunnerLimits, tile_tokens: int, buckets: Sequence[int]) -> None:
        config, device, max_rows = model.config, model.device, limits.max_num_batched_tokens
        self.limits, self._model, self._buckets = limits, model, buckets
        self._is_cuda = device.type == "cuda"
        # The load check uses up to one batch's worth of slots, however small the cache is.
        model.allocate_caches(max(limits.num_kv_slots, max_rows), max_rows)
        params = PackingParams(config.conv_kernel_size - 1, config.output_window, tile_tokens, buckets)
        table_size = compute_table_size(limits, params, model.vocabulary_size)
        self._inputs = InputBuffer(limits, table_size, device)
        # A host buffer is rewritten only after the batch that was copied from it has finished.
        self._packers = cycle(
            BatchPacker(InputBuffer(limits, table_size, _CPU, is_pinned=self._is_cuda), params)
            for _ in range(limits.max_batches_in_flight)
        )
        # A graph reads and writes fixed addresses, so the stages communicate through these.
        dtype = model.weight_format.activation_dtype
        self._embeddings = torch.zeros(max_rows, config.hidden_size, dtype=dtype, device=device)
        self._queries = torch.zeros(max_rows, config.num_heads, config.head_dim, dtype=dtype, device=device)
        self._residual, self._final_hidden = torch.zeros(2, max_rows, config.hidden_size, device=device)
        self._graphs: dict[tuple[Callable[[StageSize], None], StageSize], torch.cuda.CUDAGraph] = {}

    def submit_batch(self, batch: Batch) -> PendingOutput:
        num_encoded_media = count_unencoded_media(batch)
        packer = next(self._packers)
        packed = packer.pack_chunks(batch.chunks)
        used = slice(self._inputs.table_start + packed.label_ids.stop)
        self._inputs.data[used].copy_(packer.buffer.data[used], non_blocking=True)
        logits = event = None
        if packed.num_tokens:
            self._embed_chunks(batch.chunks, packed.num_tokens)
            self._run_stage(self._run_trunk, packed.trunk)
        if packed.label_columns:
            self._run_stage(self._run_tail, packed.tail)
            table = self._inputs.slot_table
            hidden = self._final_hidden.index_select(0, table[packed.output_rows])
            logits = self._model.compute_label_logits(hidden, table[packed.label_ids]).to(_CPU, non_blocking=True)
        if self._is_cuda:
            event = torch.cuda.Event()
            event.record()
        return _TorchOutput(packed, logits, event, num_encoded_media)

    def capture_graphs(self) -> None:
        """Capture both stages for every bucket."""
        # Every row is made a padding row, so that the warm-up runs leave the cache unchanged.
        self._inputs.data.zero_()
        self._inputs.slot_table[self._model.config.conv_kernel_size - 1] = PADDING_SLOT
        for stage in (self._inputs.trunk, self._inputs.tail):
            stage.table_indices.fill_(self._model.config.conv_kernel_size - 1)
        pool = CudaGraphPool()
        # Largest first, so that the smaller graphs reuse its memory.
        for bucket in reversed(self._buckets):
            size = StageSize(bucket, bucket // ROWS_PER_TILE)
            for run_stage in (self._run_trunk, self._run_tail):
                self._graphs[run_stage, size] = pool.capture_graph(partial(run_stage, size))
        torch.cuda.synchronize()

    def _embed_chunks(self, chunks: Sequence[SequenceChunk], num_tokens: int) -> None:
        token_ids = self._inputs.trunk.sources[:num_tokens]
        if not any(chunk.media for chunk in chunks):
            self._embeddings[:num_tokens] = self._model.embed_tokens(token_ids)
            return
        # Placeholder tokens are outside the vocabulary. Their rows are overwritten below.
        self._embeddings[:num_tokens] = self._model.embed_tokens(token_ids.clamp(max=self._model.vocabulary_size - 1))
        first_row = 0
        for chunk in chunks:
            for position, media_chunk in chunk.media:
                start = max(position, chunk.start)
                end = min(position + len(media_chunk.tokens), chunk.start + len(chunk.tokens))
                if start < end:
                    embeddings = media_chunk.get_embeddings()[start - position : end - position]
                    row = first_row + start - chunk.start
                    self._embeddings[row : row + end - start] = torch.from_numpy(embeddings)
            first_row += len(chunk.tokens)

    def _run_stage(self, run_stage: Callable[[StageSize], None], size: StageSize) -> None:
        if self._graphs:
            self._graphs[run_stage, size].replay()
        else:
            run_stage(size)

    def _run_trunk(self, size: StageSize) -> None:
        rows, inputs = slice(size.num_rows), self._inputs.trunk.narrow(*size)
        self._residual[rows], self._queries[rows] = self._model.run_trunk(self._embeddings[rows], inputs)

    def _run_tail(self, size: StageSize) -> None:
        inputs = self._inputs.tail.narrow(*size)
        self._final_hidden[: size.num_rows] = self._model.run_tail(self._residual, self._queries, inputs)
