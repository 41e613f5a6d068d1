"""A runner that checks the scheduler's side of the `ModelRunner` contract, and inputs for it. It has no model."""

import zlib
from collections import deque
from itertools import count

import numpy as np

from decisiond_worker.runners.base import BatchOutput, ForkSequence, RunnerLimits
from decisiond_worker.tokens import from_ids

VOCABULARY_SIZE = 4


def create_limits(**changes):
    sizes = {"num_kv_slots": 10**5, "max_num_seqs": 256, "max_num_batched_tokens": 512, "max_num_outputs": 128}
    return RunnerLimits(**sizes | {"supports_partial_prefix": False, "supports_varlen": False} | changes)


def generate_tokens(rng, length):
    return from_ids(rng.choices(range(VOCABULARY_SIZE), k=length))


def generate_related_prompts(rng, count, max_length):
    """Each continues a prefix of an earlier one, so there are duplicates, prefixes and forks at every depth."""
    prompts = [""]
    for _ in range(count):
        earlier = rng.choice(prompts)
        prefix = rng.choice([earlier, earlier[: rng.randint(0, len(earlier))]])
        prompts.append((prefix + generate_tokens(rng, rng.choice([0, 1, 3, 20, 150])))[:max_length] or "\0")
    return prompts[1:]


def compute_logits(tokens):
    """A hash of the whole prefix, so that any wrong fork, slot or position changes it."""
    digest = zlib.crc32(tokens.encode(errors="surrogatepass"))
    return np.array([(digest >> 8 * index) % 256 for index in range(VOCABULARY_SIZE)], np.float64)


class MockRunner:
    """A batch executes only when its result is read, as on a busy device.

    It follows llama.cpp's rules for sequences. With `supports_same_batch_parents` it reads only the slots instead.
    """

    def __init__(self, limits):
        self.limits = limits
        self.num_tokens = 0
        self.batches = []
        self._unread = deque()
        self._sequences = {}
        self._cell_ids = count()
        self._slots = {}

    @property
    def num_used_slots(self):
        return len({cell for _, cells in self._sequences.values() for cell in cells})

    def submit_batch(self, batch):
        limits, chunks = self.limits, batch.chunks
        assert len({chunk.sequence_id for chunk in chunks}) == len(chunks) > 0
        assert all(0 <= chunk.sequence_id < limits.max_num_seqs and chunk.tokens for chunk in chunks)
        assert sum(len(chunk.tokens) for chunk in chunks) <= limits.max_num_batched_tokens
        assert sum(len({output.offset for output in chunk.outputs}) for chunk in chunks) <= limits.max_num_outputs
        assert sum(chunk.start + len(chunk.tokens) for chunk in chunks) <= limits.max_num_context_tokens
        assert limits.supports_varlen or len({len(chunk.tokens) for chunk in chunks}) == 1
        self.batches.append(batch)
        self._unread.append(batch)
        assert len(self._unread) <= limits.max_batches_in_flight
        return self

    def get_result(self):
        batch = self._unread.popleft()
        run = self._run_on_slots if self.limits.supports_same_batch_parents else self._run_on_sequences
        scores = []
        for chunk, tokens in zip(batch.chunks, run(batch), strict=True):
            assert [output.offset for output in chunk.outputs] == sorted(output.offset for output in chunk.outputs)
            for output in chunk.outputs:
                assert output.offset + 1 >= min(self.limits.output_window, chunk.start + output.offset + 1)
                logits = compute_logits(tokens[: chunk.start + output.offset + 1])
                scores.append(logits if output.token_ids is None else logits[list(output.token_ids)])
        num_tokens = sum(len(chunk.tokens) for chunk in batch.chunks)
        self.num_tokens += num_tokens
        return BatchOutput(scores, num_tokens)

    def _run_on_sequences(self, batch):
        for operation in batch.cache_operations:
            if isinstance(operation, ForkSequence):
                tokens, cells = self._sequences[operation.parent_id]
                length = operation.length
                assert operation.sequence_id not in self._sequences
                assert length == len(tokens) or (self.limits.supports_partial_prefix and length < len(tokens))
                self._sequences[operation.sequence_id] = tokens[:length], cells[:length]
            else:
                del self._sequences[operation.sequence_id]
        for chunk in batch.chunks:
            tokens, cells = self._sequences.get(chunk.sequence_id, ("", []))
            assert len(tokens) == chunk.start
            new_cells = [next(self._cell_ids) for _ in chunk.tokens]
            self._sequences[chunk.sequence_id] = tokens + chunk.tokens, cells + new_cells
        assert self.num_used_slots <= self.limits.num_kv_slots
        return [self._sequences[chunk.sequence_id][0] for chunk in batch.chunks]

    def _run_on_slots(self, batch):
        """All chunks write before any reads. A slot records its parent slot, as its real contents depend on it."""
        written_slots = [slot for chunk in batch.chunks for slot in chunk.slots[chunk.start :].tolist()]
        assert len(set(written_slots)) == len(written_slots)
        assert 0 <= min(written_slots) <= max(written_slots) < self.limits.num_kv_slots
        tables = [chunk.slots.tolist() for chunk in batch.chunks]
        for chunk, table in zip(batch.chunks, tables, strict=True):
            assert len(table) == chunk.start + len(chunk.tokens)
            for position, token in enumerate(chunk.tokens, chunk.start):
                self._slots[table[position]] = token, table[position - 1] if position else None
        for table in tables:
            assert [self._slots[slot][1] for slot in table] == [None, *table[:-1]]
        return ["".join(self._slots[slot][0] for slot in table) for table in tables]
