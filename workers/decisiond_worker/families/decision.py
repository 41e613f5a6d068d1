"""The base class of decision models: template rendering, content formatting and calibration."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.json import decode

from decisiond_worker.errors import ModelError
from decisiond_worker.families.base import Family
from decisiond_worker.families.readouts.calibration import Calibration
from decisiond_worker.prompts import sentinels
from decisiond_worker.prompts.caching_tokenizer import CachingTokenizer
from decisiond_worker.prompts.content import map_strings, sort_keys
from decisiond_worker.prompts.escaping import SpecialTokenEscaper
from decisiond_worker.prompts.state_prefix import StatePrefix, TemplateAffixes
from decisiond_worker.prompts.templates import Renderer, compile_split_template, compile_template
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import DEFAULT_INSTRUCTIONS, Question, QuestionType, is_blank
from decisiond_worker.runners.model_file import ModelFile, MultimodalInputs, MultimodalProcessor
from decisiond_worker.scores import compute_softmax

TemplateVariables = dict[str, Any]


_TEMPLATE_CONSTANTS = {
    "sep": sentinels.SEPARATOR,
    "mark_state": sentinels.STATE,
    "mark_question": sentinels.QUESTION,
    "mark_option": sentinels.OPTION,
}
# `mark_question` is overridden for the sentinel question, so the state part must not read it.
_QUESTION_VARIABLES = frozenset({"id", "type", "instructions", "options", "mark_question"})


class TemplateQuestion(Struct, frozen=True):
    """A question's template variables. `order` has the index in `Question.keys` of each option, in prompt order."""

    type: QuestionType
    order: list[int]
    variables: TemplateVariables


class TemplateContext(Struct, frozen=True):
    """What all questions of a request share. `render` is the whole template, with the state and media bound."""

    request: EngineRequest
    media: MultimodalInputs
    render: Renderer
    state_part: str
    """The rendered state part of a split template. Empty if the template is not split."""


class DecisionFamily(Family):
    description = "A decision model"
    noul_order: ClassVar[Literal["true first", "false first", "as sent"]] = "false first"
    sorts_choices: ClassVar[bool] = False
    sorts_keys: ClassVar[bool] = False
    has_default_instructions: ClassVar[bool] = False
    """Whether the template supplies default text when `instructions` is absent."""
    omits_key_with_description: ClassVar[bool] = False
    """Whether the template omits an option's key if it has a description, even one that is only whitespace."""
    escaped_by_template: ClassVar[str] = ""
    """Characters that the template itself always escapes."""
    request_variables: ClassVar[frozenset[str]] = frozenset({"state", "images"})
    """The template variables that are constant within a request but differ between requests."""
    splits_template: ClassVar[bool] = False
    """Whether to render the state and the question separately, if the template allows it."""

    def __init__(self, model: ModelFile, context: int | None, processor: MultimodalProcessor | None = None) -> None:
        super().__init__(model, context, processor)
        source = model.get_template("systemone")
        if source is None:
            raise ModelError("the file has no `systemone` template; download it again, or convert it with llama.cpp")
        self._render = compile_template(source, **_TEMPLATE_CONSTANTS)
        self._split_template = (
            compile_split_template(source, self.request_variables, _QUESTION_VARIABLES, **_TEMPLATE_CONSTANTS)
            if self.splits_template
            else None
        )
        self._sentinel_question_parts: dict[QuestionType, str] = {}
        self._tokenizer = model.tokenizer
        self._caching_tokenizer = CachingTokenizer(model.tokenizer, parse_special=True)
        self._escaper = SpecialTokenEscaper(
            token_string
            for token_string in model.tokenizer.special_token_strings
            if set(token_string).isdisjoint(self.escaped_by_template)
        )
        self._calibration = Calibration(model.metadata, self._get_temperature_bucket)
        self._affixes_by_media_count: dict[int, TemplateAffixes] = {}

    def _escape_as_trained(self, text: str) -> str:
        """Apply the escaping that the family was trained with. `_escape_text` then escapes remaining special tokens."""
        return text

    def _escape_text(self, text: str) -> str:
        return self._escaper.escape_text(self._escape_as_trained(text))

    def _format_content(self, content: Any) -> Any:
        return map_strings(sort_keys(content) if self.sorts_keys else content, self._escape_text)

    def _format_state(self, request: EngineRequest) -> Any:
        state = decode(request.state)
        return self._format_content("" if state is None and not self.supports_null_state else state)

    def _format_instructions(self, instructions: Any) -> Any:
        return self._format_content(instructions)

    def _format_description(self, question: Question, key: str, description: Any) -> Any:
        omits_key = self.omits_key_with_description and question.type == "choice"
        return None if omits_key and is_blank(description) else self._format_content(description)

    @staticmethod
    def _get_temperature_bucket(num_options: int) -> str:
        return "2" if num_options <= 2 else "3_5" if num_options <= 5 else "6_10" if num_options <= 10 else "11"

    def _create_template_context(self, request: EngineRequest, **variables: object) -> TemplateContext:
        """The names in `variables` must be in `request_variables`."""
        assert self.request_variables.issuperset(variables)
        media = self._preprocess_media(request.cache_namespace, request.media)
        variables.update(state=self._format_state(request), images=[sentinels.MEDIA] * len(request.media), json_memo={})
        state_part = self._split_template.render_state_part(**variables) if self._split_template else ""
        return TemplateContext(request, media, partial(self._render, **variables), state_part)

    def _create_template_question(self, question_id: str, question: Question) -> TemplateQuestion:
        keys, order = question.keys, list(range(len(question.keys)))
        if question.type == "noul" and self.noul_order != "as sent":
            order.sort(key=keys.__getitem__, reverse=self.noul_order == "true first")
        elif question.type == "choice" and self.sorts_choices:
            order.sort(key=keys.__getitem__)
        options = [
            {
                "key": self._escape_text(keys[index]),
                "description": self._format_description(question, keys[index], decode(question.descriptions[index])),
            }
            for index in order
        ]
        instructions = decode(question.instructions)
        if instructions is None:
            instructions = "" if self.has_default_instructions else DEFAULT_INSTRUCTIONS[question.type]
        variables = {
            "id": self._escape_text(question_id),
            "type": question.type,
            "instructions": self._format_instructions(instructions),
        }
        return TemplateQuestion(question.type, order, variables | {"options": options})

    def _get_question_variables(self, question: TemplateVariables) -> TemplateVariables:
        """Return the template variables that pass one question."""
        return question

    def _render_sentinel_question(self, render: Renderer, question_type: QuestionType) -> str:
        question = {"id": sentinels.QUESTION, "type": question_type, "instructions": sentinels.QUESTION, "options": []}
        return render(**self._get_question_variables(question), mark_question="")

    def _render_sentinel_prompt(self, template_context: TemplateContext, question_type: QuestionType) -> str:
        if self._split_template is None:
            return self._render_sentinel_question(template_context.render, question_type)
        if question_type not in self._sentinel_question_parts:
            self._sentinel_question_parts[question_type] = self._render_sentinel_question(
                self._split_template.render_question_part, question_type
            )
        return template_context.state_part + self._sentinel_question_parts[question_type]

    def _create_state_prefix(self, template_context: TemplateContext) -> StatePrefix:
        request = template_context.request
        affixes = self._affixes_by_media_count.get(len(request.media))
        if affixes is None:
            render = partial(template_context.render, state=sentinels.STATE)
            affixes = TemplateAffixes.from_template(partial(self._render_sentinel_question, render))
            # A template that receives all `questions` may put them between the state and the current question.
            if "questions" not in self.request_variables:
                self._affixes_by_media_count[len(request.media)] = affixes
        sentinel_prompt = self._render_sentinel_prompt(template_context, "noul")
        return StatePrefix(
            self._caching_tokenizer, self.context, request, affixes, sentinel_prompt, template_context.media
        )

    def _calibrate_logits(
        self, template_context: TemplateContext, template_question: TemplateQuestion, logits: Sequence[float]
    ) -> Sequence[float]:
        has_media = bool(template_context.request.media)
        return self._calibration.apply(
            template_question.type, len(template_question.order), logits, has_media=has_media
        )

    def _compute_probabilities(
        self, template_context: TemplateContext, template_question: TemplateQuestion, logits: Sequence[float]
    ) -> list[float]:
        """Convert logits in prompt order to probabilities in the order of `Question.keys`."""
        prompt_order_probabilities = compute_softmax(
            self._calibrate_logits(template_context, template_question, logits)
        )
        probabilities = prompt_order_probabilities.copy()
        for index, probability in zip(template_question.order, prompt_order_probabilities, strict=True):
            probabilities[index] = probability
        return probabilities
