"""Seeded properties of both causal schedulers, on a runner that checks their side of the contract."""

import random
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest

from decisiond_worker.engine.cost_model import CostModel
from decisiond_worker.engine.level_scheduler import LevelScheduler
from decisiond_worker.engine.packed_scheduler import PackedScheduler
from decisiond_worker.engine.planner import PrefillCandidate, plan_batch
from decisiond_worker.engine.prefix_cache import PrefixMatch
from decisiond_worker.engine.sequence import SequenceState
from decisiond_worker.prompt import OutputSpec, Prompt, locate_media
from decisiond_worker.protocol.messages import RequestPriority
from decisiond_worker.tokens import is_media, make_placeholder_tokens
from tests.mock_runner import (
    VOCABULARY_SIZE,
    MockRunner,
    compute_logits,
    create_limits,
    generate_related_prompts,
    generate_tokens,
)

RUNNER_KINDS = {
    "hybrid": {},
    "attention": {"supports_partial_prefix": True, "supports_varlen": True},
    "packed": {
        "supports_partial_prefix": True,
        "supports_varlen": True,
        "supports_same_batch_parents": True,
        "max_batches_in_flight": 2,
    },
}
on_every_runner = pytest.mark.parametrize("kind", RUNNER_KINDS)
DEFAULT_PRIORITY = RequestPriority()


class Engine:
    def __init__(self, kind="hybrid", pass_overhead_tokens=0, batch_tokens=None, **limits):
        limits = create_limits(**RUNNER_KINDS[kind] | limits)
        batch_tokens = batch_tokens or limits.max_num_batched_tokens
        cost_model = CostModel(pass_overhead_tokens, batch_tokens, min(batch_tokens, 32))
        self.scheduler = (PackedScheduler if kind == "packed" else LevelScheduler)(limits, cost_model)
        self.runner = MockRunner(limits)
        self.in_flight = deque()

    def add_prompt(self, prompt, request_id=0, namespace="a", priority=DEFAULT_PRIORITY):
        if isinstance(prompt, str):
            prompt = Prompt(prompt, (OutputSpec(len(prompt) - 1),))
        sequence = SequenceState(request_id, namespace, prompt, priority.prefers_short_batches)
        self.scheduler.add_sequences([sequence], priority)
        return sequence

    def submit_batch(self):
        scheduled = self.scheduler.schedule_batch()
        self.in_flight.append((scheduled, self.runner.submit_batch(scheduled.batch)))
        assert len(self.runner.batches) < 5000

    def finish_batch(self):
        scheduled, pending_output = self.in_flight.popleft()
        self.scheduler.process_output(scheduled, pending_output.get_result())
        return scheduled

    def run_batch(self):
        """Return the tokens charged to each request."""
        self.submit_batch()
        return Counter(self.finish_batch().charged_tokens)

    def run_prompts(self, prompts=(), namespace="a"):
        for prompt in prompts:
            self.add_prompt(prompt, namespace=namespace)
        charged_tokens = Counter()
        while self.scheduler.has_queued_sequences:
            charged_tokens += self.run_batch()
        return charged_tokens


@pytest.mark.parametrize("seed", range(300))
def test_every_prompt_gets_its_own_scores_despite_eviction_and_aborts_with_batches_in_flight(seed):
    rng = random.Random(seed)
    num_slots = rng.choice([64, 300, 2000])
    limits = {
        "num_kv_slots": num_slots,
        "max_num_seqs": rng.choice([2, 3, 8, 64]),
        "max_num_batched_tokens": min(num_slots, rng.choice([16, 64, 512])),
        "max_num_outputs": rng.choice([1, 4, 64]),
        "max_batches_in_flight": rng.choice([1, 2, 3]),
    }
    if is_packed := seed % 2:
        limits["output_window"] = rng.choice([1, 3, 5])
        limits["max_num_context_tokens"] = rng.choice([1, 1000]) * num_slots
        limits["num_reserve_slots"] = rng.choice([0, num_slots // 2])
    else:
        limits |= {"supports_partial_prefix": rng.random() < 0.5, "supports_varlen": rng.random() < 0.5}
    engine = Engine("packed" if is_packed else "hybrid", rng.choice([0, 2, 24, 512]), **limits)
    arriving = deque()
    for tokens in generate_related_prompts(rng, 40, num_slots):
        positions = sorted({len(tokens) - 1, *rng.choices(range(len(tokens))[-9:], k=rng.choice([0, 0, 5]))})
        outputs = tuple(OutputSpec(position, (rng.randrange(VOCABULARY_SIZE),)) for position in positions)
        breakpoints = tuple(sorted(rng.choices(range(len(tokens) + 1), k=2)))
        arriving.append(Prompt(tokens, outputs, template_prefix_length=rng.randrange(3), cache_breakpoints=breakpoints))

    sequences, aborted_ids, num_accounted_tokens = [], set(), 0
    while arriving or engine.scheduler.has_queued_sequences or engine.in_flight:
        for _ in range(min(rng.choice([0, 1, 8]), len(arriving))):
            sequences.append(engine.add_prompt(arriving.popleft(), len(sequences), rng.choice("aab")))
        if sequences and rng.random() < 0.1:
            aborted = rng.choice(sequences[-8:])
            aborted_ids.add(aborted.request_id)
            engine.scheduler.abort_request(aborted.cache_namespace, aborted.request_id)
        if engine.scheduler.has_queued_sequences and len(engine.in_flight) < limits["max_batches_in_flight"]:
            engine.submit_batch()
        if engine.in_flight and rng.random() < 0.5:
            scheduled = engine.finish_batch()
            num_accounted_tokens += sum(scheduled.charged_tokens.values()) + scheduled.num_padding_tokens

    assert num_accounted_tokens == engine.runner.num_tokens
    assert engine.scheduler.num_queued_tokens == 0
    for sequence in sequences:
        tokens, outputs = sequence.prompt.tokens, sequence.prompt.outputs
        expected = [compute_logits(tokens[: position + 1])[token_ids[0]] for position, token_ids in outputs]
        actual = [scores[0] for scores in sequence.scores]
        assert actual == (expected[: len(actual)] if sequence.request_id in aborted_ids else expected)
    # Nothing has leaked, so evicting everything frees every slot and every sequence id.
    assert engine.scheduler._cache.evict_prefixes(limits["max_num_seqs"], num_slots)


def count_trie_nodes(prompts):
    return len({tokens[: end + 1] for tokens in prompts for end in range(len(tokens))})


@pytest.mark.parametrize("seed", range(30))
def test_with_no_pass_overhead_exactly_the_trie_is_computed(seed):
    prompts = generate_related_prompts(random.Random(seed), 30, 1000)
    engine = Engine(supports_partial_prefix=seed % 2, supports_varlen=seed % 3)
    assert engine.run_prompts(prompts).total() == count_trie_nodes(prompts)


@pytest.mark.parametrize("seed", range(30))
def test_a_packed_batch_is_the_trie_and_takes_one_pass(seed):
    # No prompt is a prefix of another, whose last token would be computed again for its output.
    prompts = {tokens + "\7" for tokens in generate_related_prompts(random.Random(seed), 30, 1000)}
    engine = Engine("packed", max_num_batched_tokens=10_000)
    assert engine.run_prompts(sorted(prompts)).total() == count_trie_nodes(prompts)
    assert len(engine.runner.batches) == 1


@on_every_runner
def test_namespaces_share_nothing(kind):
    engine, prompts = Engine(kind), ["\0" * 100 + "\1", "\0" * 100 + "\2"]
    assert [engine.run_prompts(prompts, namespace).total() for namespace in "ab"] == [102, 102]


@on_every_runner
def test_a_prefix_is_cached_where_traffic_diverges(kind):
    engine = Engine(kind, pass_overhead_tokens=2)
    for item in "\1\2\3":
        charged_tokens = engine.run_prompts(["\0" * 200 + item * 10 + question for question in "\1\2"])
    assert charged_tokens.total() == 12


def test_reserve_slots_are_used_only_by_a_prompt_that_needs_them():
    rng, engine = random.Random(0), Engine("packed", num_kv_slots=1000, num_reserve_slots=600)

    def find_highest_slot():
        return max(chunk.slots.max() for batch in engine.runner.batches for chunk in batch.chunks)

    for _ in range(50):
        engine.run_prompts([generate_tokens(rng, 90)])
    assert find_highest_slot() < 400
    assert engine.run_prompts(["\7" * 1000]).total() == 1000 == find_highest_slot() + 1


@pytest.mark.parametrize(("pass_overhead_tokens", "expected"), [(2, [0]), (5, [3, 0]), (500, [30, 27, 0])])
def test_leaves_are_padded_when_that_is_cheaper_than_a_pass(pass_overhead_tokens, expected):
    candidates = [
        PrefillCandidate("", Prompt(token * length, ()), [length - 1], PrefixMatch(None, 0, 0))
        for token, length in {"a": 10, "b": 13, "c": 40}.items()
    ]
    for supports_varlen in (False, True):
        plan = plan_batch(candidates, create_limits(supports_varlen=supports_varlen), pass_overhead_tokens)
        assert [chunk.num_padding_tokens for chunk in plan] == ([0, 0, 0] if supports_varlen else expected)


def create_image_prompt(image, suffix):
    tokens = "\0" * 5 + image.tokens + suffix
    return Prompt(tokens, (OutputSpec(len(tokens) - 1),), media=locate_media(tokens, [image]))


@on_every_runner
def test_two_images_share_no_token_by_chance(kind):
    first = SimpleNamespace(tokens=make_placeholder_tokens(b"one", 40), is_encoded=True)
    second = SimpleNamespace(tokens=first.tokens[:3] + make_placeholder_tokens(b"two", 37), is_encoded=True)
    engine = Engine(kind)
    engine.run_prompts(map(create_image_prompt, [first, second, first], ["\1" * 3, "\2" * 3, "\3" * 3], strict=True))
    engine.run_prompts([create_image_prompt(second, "\1")])
    batches = [[chunk.tokens for chunk in batch.chunks] for batch in engine.runner.batches]
    assert ["".join(filter(is_media, tokens)) for chunks in batches for tokens in chunks if is_media(max(tokens))] == [
        first.tokens,
        second.tokens,
    ]
    if kind != "packed":
        # llama.cpp takes media in a pass of its own.
        assert [chunks for chunks in batches if is_media(max("".join(chunks)))] == [[first.tokens], [second.tokens]]


@on_every_runner
def test_an_image_that_is_larger_than_a_batch_is_computed_once(kind):
    image = SimpleNamespace(tokens=make_placeholder_tokens(b"one", 100), is_encoded=False)
    assert Engine(kind, batch_tokens=16).run_prompts([create_image_prompt(image, "\1")]).total() == 106


@on_every_runner
def test_a_batch_runs_the_media_encoder_once_at_most(kind):
    images = [
        SimpleNamespace(tokens=make_placeholder_tokens(bytes([index]), 9), is_encoded=False) for index in range(6)
    ]
    tokens = "".join(image.tokens for image in images[:3]) + "\1"
    engine = Engine(kind)
    engine.add_prompt(Prompt(tokens, (OutputSpec(len(tokens) - 1),), media=locate_media(tokens, images[:3])))
    engine.run_prompts([create_image_prompt(image, "\1") for image in images[3:]])
    counts = [
        sum(is_media(token) for chunk in batch.chunks for token in chunk.tokens) for batch in engine.runner.batches
    ]
    assert list(filter(None, counts)) == [9] * 6


@pytest.mark.parametrize("seed", range(30))
def test_the_spans_that_a_head_reads_are_in_one_pass_with_their_segment_ids(seed):
    rng, starts = random.Random(seed), {}
    engine = Engine("hybrid", rng.choice([0, 24]), 32, supports_batching=False, supports_partial_prefix=seed % 2)
    for tokens in generate_related_prompts(rng, 20, 400):
        start = starts.setdefault(tokens, rng.randrange(len(tokens)))
        segment_ids = bytes(start) + b"\4" * (len(tokens) - start)
        outputs = (OutputSpec(len(tokens) - 1),)
        engine.add_prompt(Prompt(tokens, outputs, segment_ids=segment_ids, single_pass_start=start))
    engine.run_prompts()
    chunks = [chunk for batch in engine.runner.batches for chunk in batch.chunks if chunk.segment_ids]
    actual = {(chunk.start + len(chunk.tokens), chunk.segment_ids.count(4)) for chunk in chunks}
    assert actual == {(len(tokens), len(tokens) - start) for tokens, start in starts.items()}


def add_tenant_prompts(engine, request_id, weight, length, count=1):
    for index in range(count):
        tokens = generate_tokens(random.Random(f"{request_id}/{index}"), length)
        engine.add_prompt(tokens, request_id, str(request_id), RequestPriority(weight, prefers_short_batches=True))


@on_every_runner
def test_namespaces_share_tokens_by_weight_whatever_the_size_of_their_requests(kind):
    engine = Engine(kind, pass_overhead_tokens=4)
    add_tenant_prompts(engine, 1, weight=3, length=50, count=400)
    add_tenant_prompts(engine, 2, weight=1, length=9000)
    add_tenant_prompts(engine, 3, weight=0, length=50)
    charged = sum((engine.run_batch() for _ in range(500)), Counter())
    assert charged[1] / charged.total() == pytest.approx(0.75, abs=0.02) and not charged[3]


@pytest.mark.parametrize("kind", ["hybrid", "packed"])
def test_weights_hold_when_only_one_prompt_fits_the_cache(kind):
    engine = Engine(kind, pass_overhead_tokens=4, num_kv_slots=1000)
    for request_id in range(80):
        tokens = generate_tokens(random.Random(request_id), 600)
        engine.add_prompt(tokens, request_id, str(request_id % 2), RequestPriority(3 if request_id % 2 else 1))
    charged = sum((engine.run_batch() for _ in range(80)), Counter())
    heavy_tokens = sum(token_count for request_id, token_count in charged.items() if request_id % 2)
    assert heavy_tokens / charged.total() == pytest.approx(0.75, abs=0.05)
    assert max(charged.values()) < 1.05 * 600


@on_every_runner
def test_a_short_request_goes_ahead_of_a_long_one_that_has_begun(kind):
    engine = Engine(kind, pass_overhead_tokens=4)
    add_tenant_prompts(engine, 1, weight=1, length=9000)
    for _ in range(50):
        engine.run_batch()
    add_tenant_prompts(engine, 2, weight=1, length=96)
    assert [engine.run_batch() for _ in range(3)] == [{2: 32}] * 3


@on_every_runner
@pytest.mark.parametrize("lengths", [(900, 900), (450, 450), (300, 300, 300), (880, 60)])
def test_namespaces_that_take_turns_do_not_evict_each_others_progress(kind, lengths):
    engine = Engine(kind, pass_overhead_tokens=4, num_kv_slots=1000, max_num_seqs=16)
    for request_id, length in enumerate(lengths):
        add_tenant_prompts(engine, request_id, weight=1, length=length, count=3600 // length)
    assert engine.run_prompts().total() <= 1.05 * 3600 * len(lengths)


@on_every_runner
def test_started_requests_whose_later_prompts_do_not_fit_together_compute_nothing_twice(kind):
    engine = Engine(kind, pass_overhead_tokens=4, num_kv_slots=1000)
    for request_id in range(2):
        for length in (100, 950):
            add_tenant_prompts(engine, request_id, weight=1, length=length)
    assert engine.run_prompts().total() <= 2 * (100 + 950)


@on_every_runner
def test_more_namespaces_than_sequences_all_finish_and_compute_nothing_twice(kind):
    engine = Engine(kind, pass_overhead_tokens=4, max_num_seqs=16)
    for request_id in range(100):
        tokens = "\0" * 5 + generate_tokens(random.Random(request_id), 20 + request_id)
        prompt = Prompt(tokens, (OutputSpec(len(tokens) - 1),), template_prefix_length=5)
        engine.add_prompt(prompt, request_id, str(request_id))
    assert engine.run_prompts() == {request_id: 25 + request_id for request_id in range(100)}


@pytest.mark.parametrize("kind", ["hybrid", "attention"])
def test_generation_computes_each_token_once_and_extends_one_sequence(kind):
    engine, tokens = Engine(kind), "\1" * 50
    for step in range(20):
        outputs = (OutputSpec(len(tokens) - 1),)
        sequence = engine.add_prompt(
            Prompt(tokens, outputs, required_cache_breakpoints=(len(tokens),), is_decode_step=step > 0)
        )
        assert engine.run_prompts().total() == (1 if step else 50)
        assert np.array_equal(sequence.scores[0], compute_logits(tokens))
        tokens += chr(step % VOCABULARY_SIZE)
    assert len({chunk.sequence_id for batch in engine.runner.batches for chunk in batch.chunks}) == 1


@pytest.mark.parametrize("kind", ["hybrid", "attention"])
def test_a_required_breakpoint_stays_cached_after_the_last_decode_step(kind):
    engine = Engine(kind)
    for length, breakpoints in [(50, (20, 50)), (51, (20, 51)), (52, (20,))]:
        outputs = (OutputSpec(length - 1),)
        engine.run_prompts(
            [Prompt("\1" * length, outputs, required_cache_breakpoints=breakpoints, is_decode_step=length > 50)]
        )
    assert engine.run_prompts(["\1" * 20 + "\2"]).total() == 1
