"""The prefix cache: finds the computed sequence that a prompt can resume from, and evicts the least valuable.

A sequence is inserted when its batch is scheduled. That is safe because a runner executes batches in order, and a
prefill's cache entries do not depend on any output.
"""

from collections.abc import Collection, Sequence
from heapq import heapify, heappop, heappush
from itertools import count

from msgspec import Struct

from decisiond_worker.engine import radix_tree
from decisiond_worker.engine.kv_allocator import KvAllocator, KvSequence, has_unshared_slots
from decisiond_worker.engine.radix_tree import RadixNode
from decisiond_worker.runners.base import CacheOperation, RunnerLimits
from decisiond_worker.runners.model_file import MediaChunk
from decisiond_worker.tokens import Tokens

# These two bound an entry's value, so that a long or formerly popular prefix is evicted in the end.
_MAX_COUNTED_USES = 8
_MAX_COUNTED_TOKENS = 256
# The first placeholder tokens of two media chunks can be equal by chance. This many (76 bits) cannot.
_MIN_MEDIA_MATCH_TOKENS = 4


class CachedPrefix(Struct, eq=False):
    sequence: KvSequence
    namespace: str
    node: "RadixNode[CachedPrefix] | None"
    """None once it is removed from the cache."""
    inserted_step: int
    last_used_step: int
    base_priority: int
    """The cache's eviction clock when it was last used."""
    num_uses: int = 1
    progress_step: int = -1
    """The last step in which it held the progress of a partly computed request."""


class PrefixMatch(Struct, frozen=True, gc=False):
    """A prompt can take `num_computed_tokens` from `prefix`. Its first `matched_length` tokens are in the tree."""

    prefix: CachedPrefix | None
    num_computed_tokens: int
    matched_length: int


_NO_MATCH = PrefixMatch(None, 0, 0)


class PrefixCache:
    """One radix tree for each cache namespace. A step is the scheduling of one batch.

    Eviction is greedy-dual with frequency: an entry's priority is the eviction clock at its last use, plus the tokens
    that it saves times its uses. The clock advances to the priority of each evicted entry.
    """

    def __init__(self, limits: RunnerLimits) -> None:
        self.allocator = KvAllocator(limits.num_kv_slots, limits.max_num_seqs)
        self._supports_partial_prefix = limits.supports_partial_prefix
        self._max_heap_size = 2 * limits.max_num_seqs
        self._roots: dict[str, RadixNode[CachedPrefix]] = {}
        # An entry's key can be lower than its priority, and is updated when it reaches the top.
        self._heap: list[tuple[int, int, CachedPrefix]] = []
        self._tiebreaker = count()
        self._eviction_clock = self._step = 0
        self._discarded: list[KvSequence] = []

    def finish_step(self) -> list[CacheOperation]:
        """Return the operations that the step's batch needs. Discarded sequences are freed for the next batch."""
        operations, self.allocator.operations = self.allocator.operations, []
        for sequence in self._discarded:
            self.allocator.free(sequence)
        self._discarded.clear()
        self._step += 1
        if len(self._heap) > self._max_heap_size:
            self._heap = [entry for entry in self._heap if entry[2].node]
            heapify(self._heap)
        return operations

    def match_prefix(self, namespace: str, tokens: Tokens, media: Sequence[tuple[int, MediaChunk]] = ()) -> PrefixMatch:
        """Find the longest reusable prefix of `tokens`, and mark it as in use during this step."""
        root = self._roots.get(namespace)
        if root is None:
            return _NO_MATCH
        node, matched_length = radix_tree.find_longest_match(root, tokens)
        for position, media_chunk in media:
            if 0 < matched_length - position < min(_MIN_MEDIA_MATCH_TOKENS, len(media_chunk.tokens)):
                matched_length = position
        if self._supports_partial_prefix and matched_length:
            prefix = radix_tree.find_descendant_value(node)
        elif ancestor := radix_tree.find_ancestor_value(node, matched_length):
            prefix = ancestor
        else:
            return PrefixMatch(None, 0, matched_length)
        prefix.last_used_step, prefix.base_priority = self._step, self._eviction_clock
        return PrefixMatch(prefix, min(matched_length, prefix.sequence.length), matched_length)

    def mark_progress(self, prefix: CachedPrefix) -> None:
        prefix.progress_step = self._step

    def fork_prefix(self, prefix: CachedPrefix | None, length: int) -> KvSequence:
        if prefix is None:
            return self.allocator.fork(None, 0)
        prefix.num_uses += 1
        return self.allocator.fork(prefix.sequence, length)

    def insert_prefix(self, sequence: KvSequence, namespace: str, tokens: Tokens) -> None:
        """Cache a sequence of the current batch, or discard it if the cache can already resume from its end."""
        root = self._roots.get(namespace) or self._roots.setdefault(namespace, radix_tree.create_root())
        node, matched_length = radix_tree.find_longest_match(root, tokens)
        exact_prefix = node.value if node.length == matched_length else None
        if matched_length == len(tokens) and (self._supports_partial_prefix or exact_prefix):
            self.discard_sequence(sequence)
            return
        node = radix_tree.insert_tokens(node, matched_length, tokens)
        prefix = node.value = CachedPrefix(sequence, namespace, node, self._step, self._step, self._eviction_clock)
        heappush(self._heap, (self._eviction_clock, next(self._tiebreaker), prefix))
        if self._supports_partial_prefix and exact_prefix:
            # The longer sequence can be forked at any length, so it replaces the one that it extends.
            prefix.num_uses = exact_prefix.num_uses
            self.discard_sequence(self.remove_prefix(exact_prefix))

    def discard_sequence(self, sequence: KvSequence) -> None:
        """Free it after the current batch, whose other chunks must not be given its slots."""
        self._discarded.append(sequence)

    def remove_prefix(self, prefix: CachedPrefix) -> KvSequence:
        """Remove it from the cache. The caller owns the returned sequence."""
        assert prefix.node
        radix_tree.remove_value(prefix.node)
        prefix.node = None
        if not self._roots[prefix.namespace].children:
            del self._roots[prefix.namespace]
        return prefix.sequence

    def evict_prefixes(
        self,
        num_seqs: int,
        num_slots: int,
        *,
        may_evict_in_use: bool = True,
        protected: Collection[CachedPrefix | None] = (),
    ) -> bool:
        """Evict until `num_seqs` sequence ids and `num_slots` slots are free, and return whether they are."""
        allocator = self.allocator
        if allocator.num_free_slots >= num_slots and allocator.num_free_seqs >= num_seqs:
            return True
        skipped: list[tuple[int, int, CachedPrefix]] = []
        while (lacks_seqs := allocator.num_free_seqs < num_seqs) or allocator.num_free_slots < num_slots:
            if victim := self._pop_eviction_victim(skipped, must_free_slots=not lacks_seqs):
                allocator.free(self.remove_prefix(victim))
                continue
            # A queued prompt that loses its prefix loses its progress, so entries that are in use go last.
            candidates = [
                prefix
                for _, _, prefix in skipped
                if prefix.node
                and prefix.inserted_step != self._step
                and prefix not in protected
                and (may_evict_in_use or prefix.last_used_step != self._step)
            ]
            if not candidates:
                break
            allocator.free(self.remove_prefix(min(candidates, key=self._rank_skipped_prefix)))
        for entry in skipped:
            heappush(self._heap, entry)
        return allocator.num_free_seqs >= num_seqs and allocator.num_free_slots >= num_slots

    def _pop_eviction_victim(
        self, skipped: list[tuple[int, int, CachedPrefix]], must_free_slots: bool
    ) -> CachedPrefix | None:
        heap = self._heap
        while heap:
            key, tiebreaker, prefix = entry = heappop(heap)
            if prefix.node is None:
                continue
            if (priority := self._compute_priority(prefix)) > key:
                heappush(heap, (priority, tiebreaker, prefix))
            elif prefix.last_used_step == self._step or (must_free_slots and not has_unshared_slots(prefix.sequence)):
                skipped.append(entry)
            else:
                self._eviction_clock = max(self._eviction_clock, priority)
                return prefix
        return None

    def _rank_skipped_prefix(self, prefix: CachedPrefix) -> tuple[bool, bool, bool, int]:
        is_in_use = prefix.last_used_step == self._step
        holds_progress = prefix.progress_step == self._step
        return holds_progress, is_in_use, not has_unshared_slots(prefix.sequence), self._compute_priority(prefix)

    def _compute_priority(self, prefix: CachedPrefix) -> int:
        node = prefix.node
        assert node
        if self._supports_partial_prefix:
            num_saved_tokens = len(node.tokens)
        else:
            ancestor = radix_tree.find_ancestor_value(node.parent, node.length)
            num_saved_tokens = node.length - (ancestor.sequence.length if ancestor else 0)
        value = min(num_saved_tokens, _MAX_COUNTED_TOKENS) * min(prefix.num_uses, _MAX_COUNTED_USES)
        return prefix.base_priority + value
