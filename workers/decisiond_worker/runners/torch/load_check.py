"""Compares a runner with the reference forward pass before it serves. Kernels, graphs and precision are all covered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from decisiond_worker.errors import ModelError
from decisiond_worker.prompt import Scores
from decisiond_worker.protocol.messages import Precision
from decisiond_worker.runners.base import Batch, ChunkOutput, ModelRunner, RunnerLimits, SequenceChunk
from decisiond_worker.tokens import Tokens, to_ids

PROBE_TEXT = (
    "The parcel left our warehouse on 3 March, and the customer wrote twice to ask where it was. "
    'Support replied: {"status": "delayed", "refund": 12.50}. Is the problem resolved? Answer yes or no.\n'
)
_NUM_LABELS = 64
# The norm of the error in an output's logits, over the norm of their deviation from their mean. Each limit is several
# times the rounding error of its precision. A wrong mask, slot or position gives 0.3 to 1.4.
_MAX_RELATIVE_ERRORS: dict[Precision, float] = {"fp32": 0.002, "fp16": 0.02, "bf16": 0.1, "fp8": 0.25}

ReferenceFunction = Callable[[Sequence[Sequence[int]], Sequence[int]], NDArray[np.float32]]
"""Maps prompts and label ids to logits."""


class NonFiniteOutputError(ModelError):
    pass


@dataclass(frozen=True, slots=True)
class Probe:
    batches: Sequence[Batch]
    expected_logits: NDArray[np.float32]
    """One row for each output of the batches, in order."""


def create_probe(
    text_tokens: Tokens,
    limits: RunnerLimits,
    long_lengths: Sequence[int],
    vocabulary_size: int,
    compute_reference: ReferenceFunction,
) -> Probe:
    """The first batch forks a chunk of its own, and the second a cached one. Each of `long_lengths` adds a batch."""
    label_ids = tuple(np.linspace(0, vocabulary_size - 1, _NUM_LABELS, dtype=int).tolist())
    token_stream = cycle(text_tokens)
    sequences: list[tuple[Tokens, NDArray[np.int32]]] = []
    free_slots = np.random.default_rng(0).permutation(limits.num_kv_slots).astype(np.int32)

    def create_chunk(parent: int | None, start: int, num_tokens: int) -> SequenceChunk:
        nonlocal free_slots
        tokens = "".join(islice(token_stream, max(num_tokens, limits.output_window)))
        prefix, prefix_slots = ("", free_slots[:0]) if parent is None else sequences[parent]
        slots = np.concatenate([prefix_slots[:start], free_slots[: len(tokens)]])
        free_slots = free_slots[len(tokens) :]
        sequences.append((prefix[:start] + tokens, slots))
        return SequenceChunk(len(sequences), start, tokens, [ChunkOutput(len(tokens) - 1, label_ids)], slots=slots)

    batches = [
        Batch([create_chunk(None, 0, 19), create_chunk(0, 11, 7)]),
        Batch([create_chunk(1, 14, 6)]),
        *(
            Batch([create_chunk(0, 17, length // 2), create_chunk(len(sequences) - 1, 17 + length // 4, length // 2)])
            for length in long_lengths
        ),
    ]
    return Probe(batches, compute_reference([to_ids(tokens) for tokens, _ in sequences], label_ids))


def check_runner(runner: ModelRunner, probe: Probe, precision: Precision) -> float:
    """Return the largest relative error. Raise `ModelError` if it exceeds the limit for `precision`."""
    logits: list[Scores] = []
    step = runner.limits.max_batches_in_flight
    for start in range(0, len(probe.batches), step):
        for pending_output in [runner.submit_batch(batch) for batch in probe.batches[start : start + step]]:
            logits += pending_output.get_result().scores
    actual, expected = np.array(logits), probe.expected_logits
    if not np.isfinite(expected).all():
        raise ModelError("the model's scores are not finite numbers even in FP32, so its file is probably damaged")
    if not np.isfinite(actual).all():
        raise NonFiniteOutputError(f"the model's scores are not finite numbers in {precision}")
    deviations = np.linalg.norm(expected - expected.mean(1, keepdims=True), axis=1)
    error = float((np.linalg.norm(actual - expected, axis=1) / np.maximum(deviations, 1e-6)).max())
    if error > _MAX_RELATIVE_ERRORS[precision]:
        raise ModelError(
            f"the PyTorch runner failed its load check: its logits differ from the FP32 reference by {error:.3g} "
            f"relative, and the limit for {precision} is {_MAX_RELATIVE_ERRORS[precision]}"
        )
    return error
