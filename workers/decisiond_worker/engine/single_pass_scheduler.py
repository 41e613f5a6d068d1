"""The scheduler for models that take a whole prompt in one pass and cache nothing. Short prompts are packed."""

from collections.abc import Sequence

from decisiond_worker.engine.cost_model import CostModel
from decisiond_worker.engine.scheduler import ScheduledBatch, Scheduler
from decisiond_worker.engine.sequence import SequenceState, schedule_outputs
from decisiond_worker.runners.base import Batch, RunnerLimits, SequenceChunk

# Packed prompts share one dense attention mask. At this size neither the mask nor the pass overhead is large.
_TOKENS_PER_OVERHEAD_TOKEN = 16
_MIN_PACKED_TOKENS = 384


class SinglePassScheduler(Scheduler):
    def __init__(self, limits: RunnerLimits, cost_model: CostModel) -> None:
        super().__init__(limits)
        efficient_tokens = max(_TOKENS_PER_OVERHEAD_TOKEN * cost_model.pass_overhead_tokens, _MIN_PACKED_TOKENS)
        self._token_budget = min(efficient_tokens, cost_model.batch_tokens)
        self._short_token_budget = min(efficient_tokens, cost_model.short_batch_tokens, cost_model.batch_tokens)

    def _build_batch(self, waiting: Sequence[SequenceState]) -> ScheduledBatch:
        selected = self._select_sequences(waiting)
        chunks: list[SequenceChunk] = []
        receivers: list[SequenceState] = []
        for sequence_id, sequence in enumerate(selected):
            prompt = sequence.prompt
            outputs = schedule_outputs((sequence,), 0, len(prompt.tokens), receivers)
            chunks.append(SequenceChunk(sequence_id, 0, prompt.tokens, outputs, prompt.segment_ids, prompt.media))
        token_counts = [len(chunk.tokens) for chunk in chunks]
        return ScheduledBatch(Batch(chunks, clears_cache=True), receivers, selected, token_counts)

    def _select_sequences(self, waiting: Sequence[SequenceState]) -> list[SequenceState]:
        """Return the oldest and the later ones that fit. A prompt with media runs alone, since it changes the mask."""
        oldest = waiting[0]
        selected = [oldest]
        token_budget = self._short_token_budget if oldest.prefers_short_batches else self._token_budget
        if self.limits.supports_batching and not oldest.prompt.media:
            num_tokens = len(oldest.prompt.tokens)
            for sequence in waiting[1 : self.limits.max_num_seqs]:
                if not sequence.prompt.media and num_tokens + len(sequence.prompt.tokens) <= token_budget:
                    selected.append(sequence)
                    num_tokens += len(sequence.prompt.tokens)
        return selected
