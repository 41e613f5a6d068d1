"""Selects the tokens of the next batch for `LevelScheduler`. A pure function of the queued prompts.

Prompts with a common prefix form a trie, and a chunk is the next part of one of its edges. A chunk that ends at a fork
is cached, and the branches resume from it in a later batch. The oldest prompt is in every batch, so none starves.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from decisiond_worker.engine.prefix_cache import CachedPrefix, PrefixMatch
from decisiond_worker.prompt import Prompt
from decisiond_worker.runners.base import RunnerLimits
from decisiond_worker.tokens import align_to_media_boundary, find_common_prefix_length, is_media

# A cache breakpoint costs a forward pass, whether or not any prompt resumes from it.
_MIN_BREAKPOINT_TOKENS = 48
_MIN_DIVERGENCE_TOKENS = 32
# Requests with the same questions have the same short edges, which then share one pass.
_SHARED_PASS_FRACTION = 0.25


class PrefillCandidate(Struct, frozen=True):
    cache_namespace: str
    prompt: Prompt
    output_positions: Sequence[int]
    """Those that are not scheduled yet."""
    match: PrefixMatch


class ScheduledChunk(Struct, frozen=True):
    """Positions `start` to `end` of the candidates whose indices are `members`, oldest first."""

    members: tuple[int, ...]
    parent: CachedPrefix | None
    start: int
    end: int
    output_positions: tuple[int, ...]
    is_leaf: bool
    """Nothing continues from its end, so its sequence is discarded and may be padded."""
    num_padding_tokens: int = 0

    @property
    def length(self) -> int:
        return self.end - self.start


def plan_batch(
    candidates: Sequence[PrefillCandidate], limits: RunnerLimits, pass_overhead_tokens: float
) -> list[ScheduledChunk]:
    """`pass_overhead_tokens` is the fixed cost of one forward pass, as the number of tokens that cost the same."""
    groups: defaultdict[tuple[str, CachedPrefix | None, int], list[int]] = defaultdict(list)
    for index, candidate in enumerate(candidates):
        groups[candidate.cache_namespace, candidate.match.prefix, candidate.match.num_computed_tokens].append(index)
    chunks = [
        _chunk_prefill(chunk, candidates[chunk.members[0]].prompt, limits)
        for members in groups.values()
        for chunk in _iterate_next_chunks(
            candidates, sorted(members, key=lambda index: candidates[index].prompt.tokens), pass_overhead_tokens
        )
    ]
    if len(chunks) == 1:
        return chunks
    chunks.sort(key=lambda chunk: chunk.members[0])
    text_chunks = [chunk for chunk in chunks if not is_media(candidates[chunk.members[0]].prompt.tokens[chunk.start])]
    if not limits.supports_batching or chunks[:1] != text_chunks[:1]:
        return chunks[:1]
    if limits.supports_varlen:
        return _select_within_limits(text_chunks, limits)
    return _pad_to_uniform_length(text_chunks, limits, pass_overhead_tokens)


def _iterate_next_chunks(
    candidates: Sequence[PrefillCandidate], members: list[int], pass_overhead_tokens: float
) -> Iterator[ScheduledChunk]:
    """`members` resume from the same cached prefix, and are sorted by their tokens."""
    first, last = candidates[members[0]].prompt, candidates[members[-1]].prompt
    match = candidates[members[0]].match
    start = match.num_computed_tokens
    common_length = len(first.tokens) if first is last else find_common_prefix_length(first.tokens, last.tokens, start)
    are_identical = common_length == len(last.tokens)
    shared_length = common_length
    if not are_identical:
        single_pass_starts = (candidates[index].prompt.single_pass_start for index in members)
        shared_length = min(align_to_media_boundary(last.tokens, common_length), *single_pass_starts)
    next_breakpoint = _find_next_breakpoint(candidates[members[0]], shared_length, pass_overhead_tokens)
    num_saved_tokens = (shared_length - start) * (len(members) - 1)
    if next_breakpoint is not None or are_identical or num_saved_tokens > _SHARED_PASS_FRACTION * pass_overhead_tokens:
        end = next_breakpoint or shared_length
        positions = {position for index in members for position in candidates[index].output_positions if position < end}
        is_leaf = (
            next_breakpoint is None
            and are_identical
            and not any(end in candidates[index].prompt.required_cache_breakpoints for index in members)
        )
        yield ScheduledChunk(tuple(sorted(members)), match.prefix, start, end, tuple(sorted(positions)), is_leaf)
        return
    # Repeating the shared tokens is cheaper than a pass for them alone.
    next_token = slice(common_length, common_length + 1)
    for _, branch in groupby(members, key=lambda index: candidates[index].prompt.tokens[next_token]):
        yield from _iterate_next_chunks(candidates, list(branch), pass_overhead_tokens)


def _find_next_breakpoint(candidate: PrefillCandidate, shared_length: int, pass_overhead_tokens: float) -> int | None:
    prompt, start = candidate.prompt, candidate.match.num_computed_tokens
    breakpoints = [
        length
        for length in prompt.cache_breakpoints
        if length - start > pass_overhead_tokens and length >= _MIN_BREAKPOINT_TOKENS + 3 * pass_overhead_tokens
    ]
    breakpoints += [length for length in prompt.required_cache_breakpoints if length > start]
    if start == 0 and prompt.template_prefix_length:
        breakpoints.append(prompt.template_prefix_length)
    # Traffic that has diverged from a cached sequence here is likely to diverge here again.
    if candidate.match.matched_length - start >= max(_MIN_DIVERGENCE_TOKENS, 4 * pass_overhead_tokens):
        breakpoints.append(candidate.match.matched_length)
    # llama.cpp runs the text and the media of a causal model in separate passes.
    for position, media_chunk in prompt.media:
        breakpoints += [boundary for boundary in (position, position + len(media_chunk.tokens)) if boundary > start]
    max_length = min(shared_length, len(prompt.tokens) - 1, prompt.single_pass_start)
    return min((length for length in breakpoints if length <= max_length), default=None)


def _chunk_prefill(chunk: ScheduledChunk, prompt: Prompt, limits: RunnerLimits) -> ScheduledChunk:
    """Shorten `chunk` to what one batch can hold."""
    if chunk.start >= prompt.single_pass_start:
        return chunk
    if chunk.length <= limits.max_num_batched_tokens and len(chunk.output_positions) <= limits.max_num_outputs:
        return chunk
    # Equal parts, so that the last is not a pass for a few tokens.
    part_count = -(-chunk.length // limits.max_num_batched_tokens)
    end = min([chunk.start + -(-chunk.length // part_count), *chunk.output_positions[limits.max_num_outputs :]])
    end = min(end, prompt.single_pass_start)
    output_positions = chunk.output_positions[: bisect_left(chunk.output_positions, end)]
    return replace(chunk, end=end, output_positions=output_positions, is_leaf=False)


def _pad_to_uniform_length(
    chunks: list[ScheduledChunk], limits: RunnerLimits, pass_overhead_tokens: float
) -> list[ScheduledChunk]:
    """Return the oldest chunk and those that are cheapest to pad to one length with it."""
    oldest = chunks[0]
    token_budget = min(limits.max_num_batched_tokens, limits.num_kv_slots - oldest.start)
    chunks_by_length: defaultdict[int, list[ScheduledChunk]] = defaultdict(list)
    for chunk in chunks:
        chunks_by_length[chunk.length].append(chunk)

    def evaluate_length(length: int) -> tuple[float, list[ScheduledChunk]]:
        """Return the tokens saved by running every chunk that can be padded to `length`, and those chunks."""
        num_saved_tokens, selected = 0.0, list(chunks_by_length[length])
        for shorter_length, shorter_chunks in chunks_by_length.items():
            if 0 < length - shorter_length <= pass_overhead_tokens:
                leaves = [chunk for chunk in shorter_chunks if chunk.is_leaf]
                num_padding_tokens = (length - shorter_length) * len(leaves)
                if leaves and num_padding_tokens <= pass_overhead_tokens:
                    num_saved_tokens += pass_overhead_tokens - num_padding_tokens
                    selected += leaves
        has_oldest = any(chunk is oldest for chunk in selected)
        is_usable = has_oldest and (length == oldest.length or 2 * length <= token_budget)
        return (num_saved_tokens if is_usable else -1.0), selected

    max_length = oldest.length + (pass_overhead_tokens if oldest.is_leaf else 0)
    lengths = sorted(length for length in chunks_by_length if oldest.length <= length <= max_length)
    _, selected = max(map(evaluate_length, lengths), key=lambda option: option[0])
    selected.sort(key=lambda chunk: chunk.members[0])
    selected = _select_within_limits(_pad_to_longest(selected), limits)
    # The longest chunk may not have fitted.
    return _pad_to_longest(selected)


def _pad_to_longest(chunks: list[ScheduledChunk]) -> list[ScheduledChunk]:
    length = max(chunk.length for chunk in chunks)
    return [
        chunk
        if chunk.num_padding_tokens == (padding := length - chunk.length)
        else replace(chunk, num_padding_tokens=padding)
        for chunk in chunks
    ]


def _select_within_limits(chunks: list[ScheduledChunk], limits: RunnerLimits) -> list[ScheduledChunk]:
    selected: list[ScheduledChunk] = []
    parents: set[tuple[CachedPrefix | None, int]] = set()
    num_tokens = num_outputs = num_parent_slots = 0
    for chunk in chunks:
        padded_length = chunk.length + chunk.num_padding_tokens
        new_parent_slots = 0 if (chunk.parent, chunk.start) in parents else chunk.start
        if (
            num_tokens + padded_length <= limits.max_num_batched_tokens
            and num_outputs + len(chunk.output_positions) <= limits.max_num_outputs
            and num_parent_slots + new_parent_slots + num_tokens + padded_length <= limits.num_kv_slots
            and len(selected) + len(parents) + 2 <= limits.max_num_seqs
        ):
            selected.append(chunk)
            parents.add((chunk.parent, chunk.start))
            num_tokens += padded_length
            num_outputs += len(chunk.output_positions)
            num_parent_slots += new_parent_slots
    return selected
