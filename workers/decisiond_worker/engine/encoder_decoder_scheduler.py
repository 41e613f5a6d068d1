"""The scheduler for encoder-decoder models: an input is encoded once, and all its continuations are decoded on it."""

from collections.abc import Sequence

from decisiond_worker.engine.scheduler import ScheduledBatch, Scheduler
from decisiond_worker.engine.sequence import SequenceState, schedule_outputs
from decisiond_worker.runners.base import Batch, SequenceChunk
from decisiond_worker.tokens import Tokens

# Packed inputs share one dense attention mask, so past this size packing costs more than the passes that it saves.
MAX_PACKED_ENCODER_TOKENS = 256


class EncoderDecoderScheduler(Scheduler):
    def _build_batch(self, waiting: Sequence[SequenceState]) -> ScheduledBatch:
        chunks: list[SequenceChunk] = []
        receivers: list[SequenceState] = []
        encoder_inputs: list[tuple[Tokens, range]] = []
        token_counts: list[int] = []
        num_encoder_tokens = num_decoder_tokens = 0
        for index, sequence in enumerate(waiting[: self.limits.max_num_seqs]):
            prompt = sequence.prompt
            is_new_input = not index or _get_encoder_key(sequence) != _get_encoder_key(waiting[index - 1])
            new_encoder_tokens = len(prompt.encoder_tokens) if is_new_input else 0
            num_encoder_tokens += new_encoder_tokens
            num_decoder_tokens += len(prompt.tokens)
            if index and (
                num_decoder_tokens > self.limits.max_num_batched_tokens
                or (is_new_input and num_encoder_tokens > MAX_PACKED_ENCODER_TOKENS)
            ):
                break
            first_index = index if is_new_input else encoder_inputs.pop()[1].start
            encoder_inputs.append((prompt.encoder_tokens, range(first_index, index + 1)))
            outputs = schedule_outputs((sequence,), 0, len(prompt.tokens), receivers)
            chunks.append(SequenceChunk(index, 0, prompt.tokens, outputs))
            token_counts.append(new_encoder_tokens + len(prompt.tokens))
        batch = Batch(chunks, clears_cache=True, encoder_inputs=encoder_inputs)
        return ScheduledBatch(batch, receivers, waiting[: len(chunks)], token_counts)


def _get_encoder_key(sequence: SequenceState) -> tuple[int, Tokens]:
    return sequence.request_id, sequence.prompt.encoder_tokens
