"""The `Family` interface, and the request validation that all families share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from msgspec import Struct, field

from decisiond_worker.errors import ModelError, UnsupportedInputError
from decisiond_worker.prompt import Prompt
from decisiond_worker.prompts.state_prefix import NO_MEDIA
from decisiond_worker.prompts.unknown_tokens import UnknownTokenChecker
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import NULL, Answer, Media, MediaKind, ModelInfo, OutputSchema, Question
from decisiond_worker.runners.model_file import ModelFile, ModelRequirements, MultimodalInputs, MultimodalProcessor
from decisiond_worker.scores import PromptScores, Rounds

__all__ = ["Family", "PromptScores", "Rounds", "ScoringTask", "map_questions"]

_MAX_CAUSAL_CONTEXT = 32_768
_MAX_SINGLE_PASS_CONTEXT = 8192
# Bounds the memory of one request's prompts. A likelihood family has one prompt for each option.
_MAX_REQUEST_TOKENS = 64_000_000


class ScoringTask(Struct):
    """The prompts for one question, or for several questions that are answered jointly.

    `readout` converts the prompts' scores to each question's probabilities. The counts are as in `Answer`.
    """

    prompts: Sequence[Prompt]
    readout: Callable[[PromptScores], Sequence[Sequence[float]]]
    num_prefix_tokens: int
    num_suffix_tokens: int
    truncated_token_counts: dict[str, int] = field(default_factory=dict)
    num_prompts: int = 1

    def build_answers(self, scores: PromptScores) -> list[Answer]:
        first, *others = self.readout(scores)
        truncated_token_counts = self.truncated_token_counts
        answers = [
            Answer(
                tuple(first), self.num_prefix_tokens, self.num_suffix_tokens, truncated_token_counts, self.num_prompts
            )
        ]
        for probabilities in others:
            answers.append(Answer(tuple(probabilities), 0, 0, truncated_token_counts))
        return answers


class Family(ABC):
    name: ClassVar[str]
    description: ClassVar[str]
    requirements: ClassVar[ModelRequirements] = ModelRequirements()
    joint_questions: ClassVar[bool] = False
    supports_null_state: ClassVar[bool] = False
    media: ClassVar[tuple[MediaKind, ...]] = ()
    """The media kinds that its template supports. The multimodal processor may support fewer."""
    supports_spoken_questions: ClassVar[bool] = False
    required_images: ClassVar[int] = 0
    max_options = 255
    max_levels = 10

    def __init__(self, model: ModelFile, context: int | None, processor: MultimodalProcessor | None = None) -> None:
        limit = _MAX_SINGLE_PASS_CONTEXT if self.requirements.requires_single_pass else _MAX_CAUSAL_CONTEXT
        self.context = context or min(model.declared_context, limit)
        self._model_name = model.metadata.get("general.name", "")
        self._unknown_token_checker = UnknownTokenChecker(model.tokenizer)
        self._processor = processor
        self._media_kinds = tuple(kind for kind in self.media if processor and kind in processor.kinds)
        if self.required_images and "image" not in self._media_kinds:
            raise ModelError(f"the family {self.name} requires images; set the model's `projector`")

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(
            name=self._model_name,
            family=self.name,
            description=self.description,
            context=self.context,
            max_options=self.max_options,
            max_levels=min(self.max_levels, self.max_options),
            shares_state=not self.requirements.requires_single_pass,
            joint_questions=self.joint_questions,
            media=self._media_kinds,
            required_images=self.required_images,
        )

    def create_tasks(self, request: EngineRequest) -> Iterator[ScoringTask]:
        """Yield the tasks in the order of the request's questions."""
        unknown_token_counts = self._validate_request(request)
        num_tokens = 0
        for index, task in enumerate(self._create_tasks(request)):
            for prompt in task.prompts:
                num_tokens += len(prompt.tokens)
            if num_tokens > _MAX_REQUEST_TOKENS:
                reason = f"the request's prompts total more than {_MAX_REQUEST_TOKENS} tokens; send fewer questions"
                raise UnsupportedInputError("max_tokens_exceeded", reason)
            if count := max(unknown_token_counts) if self.joint_questions else unknown_token_counts[index]:
                task.truncated_token_counts = task.truncated_token_counts | {"unreadable": count}
            yield task

    def generate_structured_output(self, request: EngineRequest, output_schema: OutputSchema) -> Rounds[Answer]:
        reason = f"a schema needs a chat model, and this one is of the family {self.name}; use /v1/systemone"
        raise UnsupportedInputError("unsupported_question", reason, ("model",))

    @abstractmethod
    def _create_tasks(self, request: EngineRequest) -> Iterator[ScoringTask]: ...

    def _validate_request(self, request: EngineRequest) -> list[int]:
        """Return, for each question together with the state, the number of unknown tokens for letters or digits."""
        if request.state == NULL and not (self.supports_null_state or request.media):
            raise UnsupportedInputError(
                "state_required", "this model needs a state; send a string, an object or an array", ("state",)
            )
        checker = self._unknown_token_checker
        state_count = checker.check_state(request.state, request.truncate)
        counts = []
        for question_id, question in zip(request.question_ids, request.questions, strict=True):
            try:
                self._validate_question(question)
                counts.append(state_count + checker.check_question(request.cache_namespace, question, request.truncate))
            except UnsupportedInputError as error:
                set_error_location(error, question_id)
                raise
        return counts

    def _validate_question(self, question: Question) -> None:
        is_score = question.type == "score"
        limit, noun = (min(self.max_levels, self.max_options), "levels") if is_score else (self.max_options, "options")
        if len(question.keys) > limit:
            raise UnsupportedInputError(
                "too_long", f"{len(question.keys)} {noun} were sent and this model takes {limit}; send fewer"
            )
        if question.speech and not self.supports_spoken_questions:
            raise UnsupportedInputError(
                "media_unsupported", "this model does not support spoken questions; send text", question.speech.location
            )

    def _preprocess_media(self, cache_namespace: str, items: Sequence[Media]) -> MultimodalInputs:
        for item in items:
            if item.kind not in self._media_kinds:
                remedy = "the model needs its `projector`" if item.kind in self.media else "use another model"
                if self._processor and self._processor.unsupported_reason:
                    remedy = f"use another model, since {self._processor.unsupported_reason}"
                reason = (
                    f"this model reads only {' and '.join(['text', *self._media_kinds])}; for {item.kind}, {remedy}"
                )
                raise UnsupportedInputError("media_unsupported", reason, item.location)
        return self._processor.preprocess(cache_namespace, items) if self._processor and items else NO_MEDIA


def set_error_location(error: UnsupportedInputError, question_id: str) -> None:
    """Attribute an error that has no `location` to the question."""
    error.location = error.location or ("questions", question_id)


def map_questions(request: EngineRequest, create_task: Callable[[str, Question], ScoringTask]) -> Iterator[ScoringTask]:
    for question_id, question in zip(request.question_ids, request.questions, strict=True):
        try:
            task = create_task(question_id, question)
        except UnsupportedInputError as error:
            set_error_location(error, question_id)
            raise
        yield task
