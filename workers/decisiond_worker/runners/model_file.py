"""What families use of a model file, and what they require of a runner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from decisiond_worker.protocol.types import Media, MediaKind
from decisiond_worker.tokens import Tokens

# A span head reads all its spans in one forward pass.
MAX_HEAD_TOKENS = 8192


class Tokenizer(Protocol):
    bos: Tokens
    """Empty if the vocabulary has none, as are the next four."""
    eos: Tokens
    end_of_turn: Tokens
    mask: Tokens
    separator: Tokens
    adds_bos: bool
    unknown_tokens: Tokens
    special_tokens: Tokens
    stop_tokens: Tokens
    """Any of these ends a chat model's reply."""
    special_token_strings: Sequence[str]
    user_defined_token_strings: Sequence[str]

    def tokenize(self, text: str, *, parse_special: bool) -> Tokens:
        """Add no BOS or EOS. With `parse_special`, a special token's string becomes that token."""

    def decode_token(self, token: Tokens) -> bytes: ...


class MediaChunk(Protocol):
    """An image, an image tile or an audio segment. `tokens` has one placeholder token for each embedding row."""

    @property
    def tokens(self) -> Tokens: ...

    @property
    def is_first_of_item(self) -> bool: ...

    @property
    def is_encoded(self) -> bool: ...

    def get_embeddings(self) -> NDArray[np.float32]:
        """Run the media encoder on the first call. Only the thread that submits batches may call it."""


@dataclass(frozen=True, slots=True)
class MultimodalInputs:
    """`tokens` has each item's placeholder tokens with the text around them. `chunks` has all chunks, in order."""

    tokens: tuple[Tokens, ...] = ()
    chunks: tuple[MediaChunk, ...] = ()
    audio_seconds: float = 0.0


class MultimodalProcessor(Protocol):
    kinds: tuple[MediaKind, ...]
    unsupported_reason: str
    """Empty, unless `kinds` is empty for a reason that clients should be told."""

    def preprocess(self, cache_namespace: str, items: Sequence[Media]) -> MultimodalInputs:
        """Decode the items. Each chunk is encoded later, when a batch first needs it."""


class ModelFile(Protocol):
    metadata: Mapping[str, str]
    declared_context: int
    has_encoder: bool
    decoder_start: Tokens

    @property
    def tokenizer(self) -> Tokenizer: ...

    def get_template(self, name: str | None) -> str | None: ...

    def get_option_labels(self) -> list[str]:
        """Return the option labels that the file lists, if any."""


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """Where a tensor is stored. `shape` has the outermost dimension first, and `offset` is from the file's start."""

    path: Path
    ggml_type: int
    shape: tuple[int, ...]
    offset: int
    num_bytes: int


@dataclass(frozen=True, slots=True)
class GgufHeader:
    metadata: Mapping[str, str | float | None]
    """The value of an array is None."""
    tensors: Mapping[str, TensorInfo]


class OutputKind(Enum):
    """What the model returns at an output position."""

    LOGITS = auto()
    EMBEDDINGS = auto()
    POOLED = auto()
    """The class scores of a whole sequence, read at its last token."""
    HEAD = auto()
    """The scores of the option spans in a pass, in order, read at its last token."""


class SpanKind(IntEnum):
    """The segment ids that a span head reads. Without a head, a segment id is the number of the token's question."""

    NONE = 0
    NOUL = 1
    CHOICE = 2
    SCORE = 3
    OPTION = 4


@dataclass(frozen=True, slots=True)
class ModelRequirements:
    """How a family's model must be run."""

    output_kind: OutputKind = OutputKind.LOGITS
    requires_single_pass: bool = False
    """A prompt takes one forward pass and leaves no reusable state, as with bidirectional attention."""
    supports_batching: bool = True
    """Several prompts may share a forward pass."""
