"""Loads the PyTorch runner in the test's own process."""

from pathlib import Path

import numpy as np

from decisiond_worker.protocol.messages import WorkerConfig
from decisiond_worker.runners.base import Batch, ChunkOutput, SequenceChunk
from decisiond_worker.runners.llama import library
from decisiond_worker.runners.llama.gguf_header import read_header
from decisiond_worker.runners.llama.model import LlamaModel
from decisiond_worker.runners.torch.loading import load_runner
from decisiond_worker.tokens import from_array

MAX_SEQUENCE_TOKENS = 512


def load_torch_runner(path, plan=None, **settings):
    library.initialize_backends()
    tokenizer = LlamaModel(str(path), gpu=False, loads_weights=False).tokenizer
    config = WorkerConfig(str(path), gpu=False, threads=1, **settings)
    return load_runner(config, read_header(Path(path)), tokenizer, 4096, plan)


def create_batch(num_tokens):
    """Return a batch of random prompts, each with one output."""
    token_ids = np.random.default_rng(num_tokens).integers(200, 1000, num_tokens, np.int32)
    chunks = []
    for start in range(0, num_tokens, MAX_SEQUENCE_TOKENS):
        slots = np.arange(start, min(start + MAX_SEQUENCE_TOKENS, num_tokens), dtype=np.int32)
        outputs = [ChunkOutput(len(slots) - 1, (200, 201))]
        chunks.append(SequenceChunk(len(chunks), 0, from_array(token_ids[slots]), outputs, slots=slots))
    return Batch(chunks, clears_cache=True)
