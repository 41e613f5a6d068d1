"""Seeded properties of the radix tree and of eviction. `test_schedulers.py` covers them with batches in flight."""

import random

import numpy as np
import pytest

from decisiond_worker.engine.kv_allocator import KvAllocator, get_slot_table
from decisiond_worker.engine.prefix_cache import PrefixCache
from decisiond_worker.tokens import find_common_prefix_length, from_array, from_ids, to_array
from tests.mock_runner import create_limits, generate_related_prompts


def insert_tokens(cache, tokens):
    sequence = cache.fork_prefix(None, 0)
    cache.allocator.extend(sequence, len(tokens))
    cache.insert_prefix(sequence, "", tokens)
    cache.finish_step()
    return sequence


def is_cached(cache, tokens):
    return cache.match_prefix("", tokens).num_computed_tokens == len(tokens)


@pytest.mark.parametrize("supports_partial_prefix", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_the_longest_reusable_prefix_is_found(seed, supports_partial_prefix):
    rng = random.Random(seed)
    cache = PrefixCache(create_limits(supports_partial_prefix=supports_partial_prefix))
    prompts = generate_related_prompts(rng, 80, 1000)
    inserted = {insert_tokens(cache, tokens): tokens for tokens in prompts[::2]}
    assert cache.evict_prefixes(cache.allocator.num_free_seqs + 5, 0)
    cached = [inserted[prefix.sequence] for _, _, prefix in cache._heap if prefix.node]
    for tokens in prompts:
        common_lengths = [sum(tokens[:end] == other[:end] for end in range(1, len(other) + 1)) for other in cached]
        whole_lengths = [len(other) for other in cached if tokens.startswith(other)]
        match = cache.match_prefix("", tokens)
        assert match.matched_length == max(common_lengths)
        assert match.num_computed_tokens == max(common_lengths if supports_partial_prefix else whole_lengths, default=0)
        assert not match.prefix or inserted[match.prefix.sequence].startswith(tokens[: match.num_computed_tokens])


@pytest.mark.parametrize("seed", range(20))
def test_a_slot_is_free_exactly_when_no_sequence_holds_it(seed):
    rng, allocator, tables = random.Random(seed), KvAllocator(3000, 64), {}
    for _ in range(300):
        if tables and (rng.random() < 0.45 or not allocator.num_free_seqs):
            del tables[sequence := rng.choice(list(tables))]
            allocator.free(sequence)
        else:
            parent = rng.choice([None, *tables])
            length = rng.choice([parent.length, rng.randint(0, parent.length)]) if parent else 0
            used_slots = {slot for table in tables.values() for slot in table}
            sequence = allocator.fork(parent, length)
            allocator.extend(sequence, rng.randint(1, 20))
            tables[sequence] = get_slot_table(sequence).tolist()
            assert tables[sequence][:length] == tables.get(parent, [])[:length]
            assert used_slots.isdisjoint(tables[sequence][length:])
        assert allocator.num_free_slots == 3000 - len({slot for table in tables.values() for slot in table})
    assert all(get_slot_table(sequence).tolist() == table for sequence, table in tables.items())


@pytest.mark.parametrize(("num_evicted", "expected"), [(1, [True, False, True]), (2, [True, False, False])])
def test_the_prefix_that_saves_least_is_evicted_first(num_evicted, expected):
    cache, prompts = PrefixCache(create_limits()), ["a" * 500, "a" * 500 + "b" * 5, "c" * 150]
    for tokens in prompts:
        insert_tokens(cache, tokens)
    assert cache.evict_prefixes(cache.allocator.num_free_seqs + num_evicted, 0)
    assert [is_cached(cache, tokens) for tokens in prompts] == expected


def test_a_long_prefix_that_is_never_used_again_is_evicted_in_the_end():
    cache = PrefixCache(create_limits(num_kv_slots=10_000))
    insert_tokens(cache, "a" * 9000)
    for index in range(100):
        assert cache.evict_prefixes(1, 100)
        insert_tokens(cache, chr(200 + index) * 100)
    assert not is_cached(cache, "a" * 9000)


def test_any_token_id_survives_as_a_string():
    ids = np.array([0, 255, 0xD800, 0xDC00, 0xDBFF, 0xDFFF, 0xFEFF, 262_143], np.int32)
    assert from_array(ids) == from_ids(ids) and (to_array(from_array(ids)) == ids).all()
    assert [find_common_prefix_length("abc", other) for other in ("", "abd", "abcd", "x")] == [0, 2, 3, 0]
