"""A request and its result, as they are between the wire dialects and the backends."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

from msgspec import Struct, field
from msgspec.structs import replace

from decisiond.errors import CannotTake
from decisiond_worker.protocol.types import Answer, Json, Media, Message, Question

# The gateway has no tokeniser, so it estimates with these.
BYTES_PER_TOKEN = 4
MEDIA_TOKENS = 256
_SIZE, _SPEECH = attrgetter("size"), attrgetter("speech")


class HostedQuestion(Question, frozen=True, kw_only=True):
    """Of a kind that only hosted models have. It has no keys, and its one description is the whole question."""

    kind: str


class HostedAnswer(Answer, frozen=True, kw_only=True):
    """The answer to a `HostedQuestion`, as the provider gave it."""

    fields: dict[str, object]


class DecisionRequest(Message, frozen=True):
    id: str
    tenant: str
    state: Json
    question_ids: tuple[str, ...]
    questions: tuple[Question, ...]
    truncate: bool = False
    media: tuple[Media, ...] = ()
    """What the model is shown before the state. A spoken question is with its question."""
    use_cache: bool = True

    @property
    def text_size(self) -> int:
        return len(self.state) + sum(map(_SIZE, self.questions)) + sum(map(len, self.question_ids))

    @property
    def all_media(self) -> tuple[Media, ...]:
        return (*self.media, *filter(None, map(_SPEECH, self.questions)))

    @property
    def size(self) -> int:
        return self.text_size + sum(len(item.data) for item in self.all_media)

    def refusal_by_own_model(self, model: str) -> CannotTake | None:
        """For the first question that only a hosted model answers, if it has one."""
        for question_id, question in zip(self.question_ids, self.questions, strict=True):
            if isinstance(question, HostedQuestion):
                message = f"Model {model!r} answers noul, choice and score; `{question.kind}` needs a hosted model"
                return CannotTake.at(("questions", question_id, "type"), message, "unsupported_question")
        return None

    def only(self, indices: Sequence[int]) -> DecisionRequest:
        """`indices` rise."""
        if len(indices) == len(self.questions):
            return self
        ids = tuple(self.question_ids[index] for index in indices)
        return replace(self, question_ids=ids, questions=tuple(self.questions[index] for index in indices))


class Usage(Struct, frozen=True):
    input_tokens: int = 0
    prompt_tokens: int = 0
    computed_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    """In USD, if a priced model took part."""

    @classmethod
    def of(cls, answers: Sequence[Answer], computed_tokens: int) -> Usage:
        num_suffix_tokens = sum(answer.num_suffix_tokens for answer in answers)
        return cls(
            input_tokens=num_suffix_tokens + max(answer.num_prefix_tokens for answer in answers),
            prompt_tokens=num_suffix_tokens + sum(answer.num_prefix_tokens * answer.num_prompts for answer in answers),
            computed_tokens=computed_tokens,
        )

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.prompt_tokens + other.prompt_tokens,
            self.computed_tokens + other.computed_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost is None and other.cost is None else (self.cost or 0) + (other.cost or 0),
        )


class Decision(Struct, frozen=True):
    """`answers` follow the request's questions, and the mappings with integer keys are by their indices."""

    model: str
    answers: Sequence[Answer]
    usage: Usage
    other_models: Mapping[int, str] = field(default_factory=dict)
    failed_escalations: Mapping[int, str] = field(default_factory=dict)
    passed_over: Mapping[str, str] = field(default_factory=dict)
    """The models that were tried before `model`, in order, each with the reason."""
    is_canary: bool = False


FORCED_ANSWER = Answer(probabilities=(1.0,), num_prefix_tokens=0, num_suffix_tokens=0)
