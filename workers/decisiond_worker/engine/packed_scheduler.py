"""The scheduler for runners on which a chunk can continue another chunk of the same batch.

Each sequence is matched against the prefix cache and inserted at once, so the batch is the tokens that are new to the
radix tree. A state and all its questions take one forward pass.
"""

from collections.abc import Sequence

from decisiond_worker.engine.causal_scheduler import CausalScheduler
from decisiond_worker.engine.kv_allocator import get_slot_table
from decisiond_worker.engine.scheduler import ScheduledBatch
from decisiond_worker.engine.sequence import SequenceState, schedule_outputs
from decisiond_worker.runners.base import Batch, SequenceChunk
from decisiond_worker.runners.model_file import MediaChunk


class PackedScheduler(CausalScheduler):
    def _build_batch(self, waiting: Sequence[SequenceState]) -> ScheduledBatch:
        limits, cache = self.limits, self._cache
        self._protect_started_sequences()
        chunks: list[SequenceChunk] = []
        receivers: list[SequenceState] = []
        media_to_encode: MediaChunk | None = None
        token_budget, context_budget = self._get_token_budget(waiting), limits.max_num_context_tokens
        for sequence in waiting[: limits.max_num_outputs]:
            prompt, match = sequence.prompt, self._match_prefix(sequence)
            start = match.num_computed_tokens
            end = min(len(prompt.tokens), start + token_budget)
            first_excluded_output = sequence.num_scheduled_outputs + limits.max_num_outputs - len(receivers)
            if first_excluded_output < len(prompt.outputs):
                end = min(end, prompt.outputs[first_excluded_output].position)
            # The encoder's time is not in the token budget, and can be a second for each chunk of media.
            for position, media_chunk in prompt.media:
                if position < end and start < position + len(media_chunk.tokens) and not media_chunk.is_encoded:
                    media_to_encode = media_to_encode or media_chunk
                    if media_chunk is not media_to_encode:
                        end = position
            # The first chunk always fits, since everything else in the cache can be evicted for it.
            is_first = not chunks
            if not start < end <= context_budget or not cache.evict_prefixes(
                1, 0, may_evict_in_use=is_first, protected=(match.prefix,)
            ):
                break
            kv_sequence = cache.fork_prefix(match.prefix, start)
            has_free_slots = cache.evict_prefixes(0, end - start + limits.num_reserve_slots, may_evict_in_use=False)
            if not (has_free_slots or cache.evict_prefixes(0, end - start, may_evict_in_use=is_first)):
                cache.discard_sequence(kv_sequence)
                break
            cache.allocator.extend(kv_sequence, end - start)
            outputs = schedule_outputs((sequence,), start, end, receivers)
            slots = get_slot_table(kv_sequence)
            chunks.append(
                SequenceChunk(kv_sequence.id, start, prompt.tokens[start:end], outputs, media=prompt.media, slots=slots)
            )
            cache.insert_prefix(kv_sequence, sequence.cache_namespace, prompt.tokens[:end])
            token_budget -= end - start
            context_budget -= end
            if token_budget < limits.output_window or len(receivers) == limits.max_num_outputs:
                break

        owners = waiting[: len(chunks)]
        return ScheduledBatch(
            Batch(chunks, cache.finish_step()), receivers, owners, [len(chunk.tokens) for chunk in chunks]
        )
