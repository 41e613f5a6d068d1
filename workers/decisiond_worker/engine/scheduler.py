"""What every scheduler does: queue sequences fairly, account for tokens, and distribute the outputs of a batch."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct, field

from decisiond_worker.engine.fair_queue import WeightedFairQueue
from decisiond_worker.engine.sequence import SequenceState
from decisiond_worker.protocol.messages import RequestPriority
from decisiond_worker.runners.base import Batch, BatchOutput, RunnerLimits

# The bounds on how many queued sequences one step considers. Considering all would make scheduling quadratic.
_MIN_LOOKAHEAD = 64
_MAX_LOOKAHEAD = 256
_IS_SCHEDULED = attrgetter("is_scheduled")


class ScheduledBatch(Struct):
    batch: Batch
    receivers: Sequence[SequenceState]
    """The sequence of each output of `batch`, in order."""
    chunk_owners: Sequence[SequenceState]
    """The sequence that each chunk is charged to. Tokens that several sequences need are charged to the oldest."""
    chunk_token_counts: Sequence[int]
    """The tokens charged for each chunk, without padding."""
    num_padding_tokens: int = 0
    charged_tokens: dict[int, int] = field(default_factory=dict)
    """By request id."""


class Scheduler(ABC):
    def __init__(self, limits: RunnerLimits) -> None:
        self.limits = limits
        self._lookahead = min(max(limits.max_num_seqs, _MIN_LOOKAHEAD), _MAX_LOOKAHEAD)
        self._queue = WeightedFairQueue[SequenceState](limits.num_kv_slots, self._max_num_started_seqs)

    @property
    def has_queued_sequences(self) -> bool:
        return bool(self._queue)

    @property
    def num_queued_tokens(self) -> int:
        """An upper bound on the tokens left to schedule, since it also counts shared and cached tokens."""
        return self._queue.num_tokens

    def add_sequences(self, sequences: Sequence[SequenceState], priority: RequestPriority) -> None:
        for sequence in sequences:
            self._queue.add(
                sequence.cache_namespace, priority, sequence, sequence.request_id, len(sequence.prompt.tokens)
            )

    def abort_request(self, cache_namespace: str, request_id: int) -> None:
        """Remove the request's queued sequences. Batches in flight are unaffected, so the prefix cache stays valid."""
        self._queue.remove(cache_namespace, lambda sequence: sequence.request_id == request_id)

    def count_cached_tokens(self, sequence: SequenceState) -> int:
        return 0

    def schedule_batch(self) -> ScheduledBatch:
        """Form the next batch, which the caller must submit. The prefix cache already counts it as computed."""
        scheduled = self._build_batch(self._queue.select_items(self._lookahead))
        charged_tokens, tokens_by_namespace = scheduled.charged_tokens, defaultdict[str, int](int)
        for owner, token_count in zip(scheduled.chunk_owners, scheduled.chunk_token_counts, strict=True):
            charged_tokens[owner.request_id] = charged_tokens.get(owner.request_id, 0) + token_count
            tokens_by_namespace[owner.cache_namespace] += token_count
        self._queue.charge(tokens_by_namespace)
        for cache_namespace in {sequence.cache_namespace for sequence in scheduled.receivers}:
            self._queue.remove(cache_namespace, _IS_SCHEDULED, max_index=self._lookahead)
        return scheduled

    def process_output(self, scheduled: ScheduledBatch, output: BatchOutput) -> list[int]:
        """Give each sequence its scores, and return the ids of the requests that received any."""
        for sequence, scores in zip(scheduled.receivers, output.scores, strict=True):
            sequence.scores.append(scores)
        return list({sequence.request_id: None for sequence in scheduled.receivers})

    @property
    def _max_num_started_seqs(self) -> int:
        """The bound on sequences that hold partial progress. Without a prefix cache, none does."""
        return _MAX_LOOKAHEAD

    @abstractmethod
    def _build_batch(self, waiting: Sequence[SequenceState]) -> ScheduledBatch:
        """The batch must advance `waiting[0]`."""
