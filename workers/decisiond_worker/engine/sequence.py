"""The engine's unit of work: one prompt of a request."""

from collections.abc import Sequence

from msgspec import Struct, field

from decisiond_worker.prompt import Prompt, Scores
from decisiond_worker.runners.base import ChunkOutput


class SequenceState(Struct, eq=False):
    """A prompt and its outputs so far. Its computed tokens are in the prefix cache, where other prompts share them."""

    request_id: int
    cache_namespace: str
    prompt: Prompt
    prefers_short_batches: bool = False
    num_scheduled_outputs: int = 0
    scores: list[Scores] = field(default_factory=list)
    """One array for each of the prompt's outputs whose batch has finished."""

    @property
    def next_output_position(self) -> int:
        return self.prompt.outputs[self.num_scheduled_outputs].position

    @property
    def is_scheduled(self) -> bool:
        return self.num_scheduled_outputs == len(self.prompt.outputs)

    @property
    def is_finished(self) -> bool:
        return len(self.scores) == len(self.prompt.outputs)


def schedule_outputs(
    sequences: Sequence[SequenceState], start: int, end: int, receivers: list[SequenceState]
) -> list[ChunkOutput]:
    """Return the outputs of a chunk that computes positions `start` to `end` of `sequences`, and mark them scheduled.

    The sequence of each output is appended to `receivers`.
    """
    scheduled: list[tuple[ChunkOutput, SequenceState]] = []
    for sequence in sequences:
        prompt = sequence.prompt
        for position, token_ids in prompt.outputs[sequence.num_scheduled_outputs :]:
            if position >= end:
                break
            scheduled.append((ChunkOutput(position - start, token_ids, prompt.log_probabilities), sequence))
            sequence.num_scheduled_outputs += 1
    if len(sequences) > 1:
        scheduled.sort(key=lambda entry: entry[0].offset)
    receivers += [sequence for _, sequence in scheduled]
    return [output for output, _ in scheduled]
