"""What the schedulers for causal models share: the prefix cache, and the size of a batch."""

from collections.abc import Sequence

from decisiond_worker.engine.cost_model import CostModel
from decisiond_worker.engine.prefix_cache import PrefixCache, PrefixMatch
from decisiond_worker.engine.scheduler import Scheduler
from decisiond_worker.engine.sequence import SequenceState
from decisiond_worker.runners.base import RunnerLimits


class CausalScheduler(Scheduler):
    def __init__(self, limits: RunnerLimits, cost_model: CostModel) -> None:
        super().__init__(limits)
        self._cost_model = cost_model
        self._cache = PrefixCache(limits)

    def count_cached_tokens(self, sequence: SequenceState) -> int:
        num_cached_tokens = self._match_prefix(sequence).num_computed_tokens
        return num_cached_tokens if num_cached_tokens > sequence.prompt.template_prefix_length else 0

    @property
    def _max_num_started_seqs(self) -> int:
        return self.limits.max_num_seqs

    def _get_token_budget(self, waiting: Sequence[SequenceState]) -> int:
        cost_model = self._cost_model
        return cost_model.short_batch_tokens if waiting[0].prefers_short_batches else cost_model.batch_tokens

    def _protect_started_sequences(self) -> None:
        """Make their prefixes the last to be evicted, even if this batch does not reach them."""
        for sequence in self._queue.get_started_items():
            if prefix := self._match_prefix(sequence).prefix:
                self._cache.mark_progress(prefix)

    def _match_prefix(self, sequence: SequenceState) -> PrefixMatch:
        # Outputs are not cached, so the tokens that the next output needs are always computed.
        prompt = sequence.prompt
        window_start = max(sequence.next_output_position + 1 - self.limits.output_window, 0)
        reusable_tokens = prompt.tokens[: min(window_start, prompt.single_pass_start)]
        return self._cache.match_prefix(sequence.cache_namespace, reusable_tokens, prompt.media)
