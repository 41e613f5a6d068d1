"""The scheduler for runners that can fork only a sequence of an earlier batch: a batch is one level of the trie."""

from collections.abc import Sequence
from dataclasses import replace

from decisiond_worker.engine.causal_scheduler import CausalScheduler
from decisiond_worker.engine.cost_model import CostModel
from decisiond_worker.engine.kv_allocator import KvSequence
from decisiond_worker.engine.planner import PrefillCandidate, ScheduledChunk, plan_batch
from decisiond_worker.engine.scheduler import ScheduledBatch
from decisiond_worker.engine.sequence import SequenceState, schedule_outputs
from decisiond_worker.runners.base import Batch, RunnerLimits, SequenceChunk


class LevelScheduler(CausalScheduler):
    def __init__(self, limits: RunnerLimits, cost_model: CostModel) -> None:
        super().__init__(limits, cost_model)
        self._limits_by_budget = {
            budget: replace(limits, max_num_batched_tokens=budget)
            for budget in (cost_model.batch_tokens, cost_model.short_batch_tokens)
        }

    def _build_batch(self, waiting: Sequence[SequenceState]) -> ScheduledBatch:
        limits = self._limits_by_budget[self._get_token_budget(waiting)]
        self._protect_started_sequences()
        candidates = list(map(self._create_candidate, waiting))
        plan = plan_batch(candidates, limits, self._cost_model.pass_overhead_tokens)
        owners = [waiting[planned.members[0]] for planned in plan]

        chunks: list[SequenceChunk] = []
        receivers: list[SequenceState] = []
        for planned, owner, kv_sequence in zip(plan, owners, self._allocate_sequences(plan, owners), strict=True):
            prompt, start, end = owner.prompt, planned.start, planned.end
            tokens = prompt.tokens[start:end] + prompt.tokens[end - 1] * planned.num_padding_tokens
            outputs = schedule_outputs([waiting[index] for index in planned.members], start, end, receivers)
            segment_ids = prompt.segment_ids[start:end] if end > prompt.single_pass_start else b""
            chunks.append(SequenceChunk(kv_sequence.id, start, tokens, outputs, segment_ids, prompt.media))
            self._cache.allocator.extend(kv_sequence, len(tokens))
            if planned.is_leaf:
                self._cache.discard_sequence(kv_sequence)
            else:
                self._cache.insert_prefix(kv_sequence, owner.cache_namespace, prompt.tokens[:end])
        return ScheduledBatch(
            Batch(chunks, self._cache.finish_step()),
            receivers,
            owners,
            [planned.length for planned in plan],
            sum(planned.num_padding_tokens for planned in plan),
        )

    def _create_candidate(self, sequence: SequenceState) -> PrefillCandidate:
        positions = [output.position for output in sequence.prompt.outputs[sequence.num_scheduled_outputs :]]
        return PrefillCandidate(sequence.cache_namespace, sequence.prompt, positions, self._match_prefix(sequence))

    def _allocate_sequences(self, plan: list[ScheduledChunk], owners: list[SequenceState]) -> list[KvSequence]:
        """Return a sequence for each chunk, and evict until the slots of all the chunks are free."""
        cache = self._cache
        in_place_continuations = {
            planned.parent: index
            for index, (planned, owner) in enumerate(zip(plan, owners, strict=True))
            if planned.parent
            and owner.prompt.is_decode_step
            and planned.parent.sequence.length == planned.start == planned.end - 1
            # A leaf is discarded, and here its parent has replaced the shorter prefixes that must stay cached.
            and not (planned.is_leaf and self.limits.supports_partial_prefix)
        }
        parents = {planned.parent for planned in plan}
        cache.evict_prefixes(len(plan) - len(in_place_continuations), 0, protected=parents)
        sequences = {
            index: cache.fork_prefix(planned.parent, planned.start)
            for index, planned in enumerate(plan)
            if index not in in_place_continuations.values()
        }
        sequences |= {index: cache.remove_prefix(parent) for parent, index in in_place_continuations.items()}
        # The forks now hold the slots that they need, so even their parents may be evicted.
        cache.evict_prefixes(0, sum(planned.length + planned.num_padding_tokens for planned in plan))
        return [sequences[index] for index in range(len(plan))]
