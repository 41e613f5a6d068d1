"""What a family asks the engine to compute."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from decisiond_worker.runners.model_file import MediaChunk
from decisiond_worker.tokens import Tokens

Scores = NDArray[np.float64]


class OutputSpec(NamedTuple):
    """The model output at `position`: the logits of `token_ids`, or the whole row if that is None.

    For an output other than logits, `token_ids` holds indices into the row.
    """

    position: int
    token_ids: tuple[int, ...] | None = None


class Prompt(Struct, frozen=True):
    tokens: Tokens
    outputs: tuple[OutputSpec, ...]
    """In increasing order of position. A causal model's last output must be at the last token."""
    log_probabilities: bool = False
    """Whether logits are normalized over the vocabulary."""
    template_prefix_length: int = 0
    """The number of leading tokens that every prompt of this model shares."""
    cache_breakpoints: tuple[int, ...] = ()
    """Increasing prefix lengths at which a later prompt is likely to diverge from this one."""
    required_cache_breakpoints: tuple[int, ...] = ()
    """Prefix lengths from which a later prompt is certain to resume."""
    is_decode_step: bool = False
    """It extends a cached prompt by one token, and no other prompt will resume from that one."""
    encoder_tokens: Tokens = ""
    segment_ids: bytes = b""
    """One id for each token, for a model that takes the prompt's structure as input."""
    single_pass_start: int = sys.maxsize
    """The tokens from this position on must be in one forward pass."""
    media: tuple[tuple[int, MediaChunk], ...] = ()
    """Each chunk, with the position of its first placeholder token."""


def locate_media(tokens: Tokens, chunks: Iterable[MediaChunk]) -> tuple[tuple[int, MediaChunk], ...]:
    located_chunks, end = [], 0
    for chunk in chunks:
        start = tokens.index(chunk.tokens, end)
        located_chunks.append((start, chunk))
        end = start + len(chunk.tokens)
    return tuple(located_chunks)
