"""Sizes the llama.cpp context for each kind of model."""

from dataclasses import dataclass

from decisiond_worker.errors import ModelError
from decisiond_worker.runners.base import Batch, RunnerLimits, SequenceChunk
from decisiond_worker.runners.llama.model import LlamaModel
from decisiond_worker.runners.llama.runner import LlamaRunner
from decisiond_worker.runners.model_file import MAX_HEAD_TOKENS, ModelRequirements, OutputKind

_MAX_SEQUENCES = 256
# Each sequence also reserves a row of logits, half a megabyte with a large vocabulary.
_CAUSAL_SEQUENCES = 96
_MIN_SEQUENCES = 8
_SINGLE_PASS_SEQUENCES = 64
_SINGLE_PASS_LOGIT_ROWS = 16
_MAX_RECURRENT_STATE_BYTES = 1024**3


@dataclass(frozen=True)
class ContextParams:
    requirements: ModelRequirements
    context: int
    cache_tokens: int
    batch_tokens: int
    threads: int
    has_2d_positions: bool


def create_runner(model: LlamaModel, params: ContextParams) -> LlamaRunner:
    requirements = params.requirements
    if model.has_encoder:
        size = max(params.context, _MAX_SEQUENCES)
        limits = RunnerLimits(size, _MAX_SEQUENCES, size, size, supports_partial_prefix=False, supports_varlen=True)
    elif requirements.requires_single_pass:
        is_logits = requirements.output_kind is OutputKind.LOGITS
        limits = RunnerLimits(
            num_kv_slots=params.context,
            max_num_seqs=_SINGLE_PASS_SEQUENCES if requirements.supports_batching else 1,
            max_num_batched_tokens=params.context,
            max_num_outputs=_SINGLE_PASS_LOGIT_ROWS if is_logits else params.context,
            supports_partial_prefix=False,
            supports_varlen=True,
            supports_batching=requirements.supports_batching,
        )
    else:
        limits = _compute_causal_limits(model, params)
    runner = LlamaRunner(model, limits, requirements.output_kind, params.threads)
    if not (requirements.requires_single_pass or runner.is_causal):
        raise ModelError("The file's family requires a causal model, and this architecture is not causal")
    return runner


def _compute_causal_limits(model: LlamaModel, params: ContextParams) -> RunnerLimits:
    output_kind = params.requirements.output_kind
    is_logits = output_kind is OutputKind.LOGITS
    batch_tokens = min(params.cache_tokens, MAX_HEAD_TOKENS if output_kind is OutputKind.HEAD else params.batch_tokens)
    return RunnerLimits(
        num_kv_slots=params.cache_tokens,
        max_num_seqs=_compute_max_recurrent_seqs(model, params) if model.has_recurrent_state else _CAUSAL_SEQUENCES,
        max_num_batched_tokens=batch_tokens,
        max_num_outputs=min(batch_tokens, _CAUSAL_SEQUENCES) if is_logits else batch_tokens,
        supports_partial_prefix=not (model.has_recurrent_state or model.has_sliding_window or params.has_2d_positions),
        supports_varlen=not model.has_recurrent_state,
        # With embeddings on, llama.cpp gives each sequence of a hybrid model its own pass anyway.
        supports_batching=params.requirements.supports_batching and (is_logits or not model.has_recurrent_state),
    )


def _compute_max_recurrent_seqs(model: LlamaModel, params: ContextParams) -> int:
    """Recurrent state is allocated for every sequence up front, and one state takes from kilobytes to 50 MB."""
    limits = RunnerLimits(256, 1, 32, 32, supports_partial_prefix=False, supports_varlen=False)
    runner = LlamaRunner(model, limits, params.requirements.output_kind, params.threads)
    try:
        runner.submit_batch(Batch([SequenceChunk(0, 0, chr(0), ())])).get_result()
        state_bytes = max(runner.get_recurrent_state_bytes(0), 1)
    finally:
        runner.close()
    return max(_MIN_SEQUENCES, min(_CAUSAL_SEQUENCES, _MAX_RECURRENT_STATE_BYTES // state_bytes))
