"""Request and answer types. `/relay/1` serializes them, so a renamed field keeps its wire name through `name=`."""

from functools import cached_property
from typing import Literal

import msgspec
from msgspec import field

QuestionType = Literal["noul", "choice", "score"]

# Client content is passed as JSON text: it is hashable, its size is known, and integers of any size stay exact.
Json = bytes
NULL: Json = b"null"

MediaKind = Literal["image", "audio"]
Location = tuple[str | int, ...]

DEFAULT_INSTRUCTIONS: dict[QuestionType, str] = {
    "noul": "Is this true of the input?",
    "choice": "Which option fits the input best?",
    "score": "Which level fits the input best?",
}


def is_blank(content: object) -> bool:
    return not (content.strip() if isinstance(content, str) else content)


class Message(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Part of a request. It may pass between gateways of two releases, and the older must not ignore a field."""


class Media(Message, frozen=True):
    """An encoded image or audio file. `location` is its path in the request, for error messages."""

    kind: MediaKind
    content_type: str
    data: bytes
    digest: bytes
    location: Location


class ScoredField(Message, frozen=True):
    """A field with enumerated `values`, as JSON texts. Numeric values increase in equal steps, as `aggregate` needs."""

    name: str
    description: str
    values: tuple[str, ...]
    is_numeric: bool = False
    is_greedy: bool = False
    aggregate: Literal["mode", "median", "mean"] = "mode"


class GeneratedField(Message, frozen=True):
    """A free-text field, generated one token at a time."""

    name: str
    description: str
    max_tokens: int
    keeps_special_tokens: bool = False
    is_raw: bool = False
    """The model answers the instructions in its own format, and not inside a JSON string."""
    temperature: float = 0.0
    seed: int | None = None


class OutputSchema(Message, frozen=True):
    """Fields for a chat model to fill in. The state is a list of texts, and of indices into the request's media."""

    instructions: str
    scored_fields: tuple[ScoredField, ...] = field(name="closed")
    generated_field: GeneratedField | None = field(name="open")


class Question(Message, frozen=True, dict=True):
    """A noul's keys are "true" and "false", and a score's are "0", "1"... Probabilities follow the keys' order.

    A noul has "true" first only if its criteria named both in that order, which one family was trained to follow.
    `instructions` is null if it was absent, or if the question is spoken.
    """

    type: QuestionType
    instructions: Json
    keys: tuple[str, ...]
    descriptions: tuple[Json, ...]
    speech: Media | None = None
    output_schema: OutputSchema | None = field(default=None, name="form")
    """A question with a schema is its request's only question, and has no keys."""

    @cached_property
    def size(self) -> int:
        """The approximate size of its text, in bytes."""
        if self.output_schema:
            return len(msgspec.msgpack.encode(self.output_schema))
        return len(self.instructions) + sum(map(len, self.keys)) + sum(map(len, self.descriptions))


class ModelInfo(msgspec.Struct, frozen=True):
    name: str
    family: str
    description: str
    context: int
    max_options: int
    max_levels: int
    shares_state: bool
    joint_questions: bool
    media: tuple[MediaKind, ...] = ()
    required_images: int = 0


class ScoredValue(msgspec.Struct, frozen=True):
    """The selected value of a `ScoredField`, by index. A greedy field has no `probabilities`."""

    index: int
    probability: float
    probabilities: tuple[float, ...]
    scored_nodes: int


class GeneratedText(msgspec.Struct, frozen=True):
    text: str
    tokens: int
    is_truncated: bool


class StructuredOutput(msgspec.Struct, frozen=True):
    """The answer to an `OutputSchema`. Durations are wall-clock time, so they include other requests in a batch."""

    scored_values: tuple[ScoredValue, ...] = field(name="closed")
    generated_text: GeneratedText | None = field(name="open")
    context_tokens: int
    scored_tokens: int
    rounds: int
    scoring_seconds: float = field(name="closed_seconds")
    generation_seconds: float = field(name="open_seconds")
    num_cached_tokens: int = field(default=0, name="warm_tokens")


class Answer(msgspec.Struct, frozen=True):
    """`num_prefix_tokens` counts the part of the prompt that every question on this state begins with.

    `num_suffix_tokens` counts the rest of all the question's prompts. If questions share a prompt, the first counts it.
    """

    probabilities: tuple[float, ...]
    num_prefix_tokens: int = field(name="prefix_tokens")
    num_suffix_tokens: int = field(name="own_tokens")
    truncated_token_counts: dict[str, int] = field(default_factory=dict, name="cut_tokens")
    num_prompts: int = field(default=1, name="prompts")
    structured_output: StructuredOutput | None = field(default=None, name="filled")
