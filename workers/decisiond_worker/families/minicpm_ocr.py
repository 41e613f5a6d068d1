"""OpenBMB's OCR judge. Its one question is whether the state, rendered as the second image, matches the first."""

from collections.abc import Iterator

from decisiond_worker.errors import UnsupportedInputError
from decisiond_worker.families.base import PromptScores, ScoringTask, map_questions
from decisiond_worker.families.decision import DecisionFamily
from decisiond_worker.prompt import OutputSpec, Prompt, locate_media
from decisiond_worker.prompts import truncation
from decisiond_worker.prompts.escaping import escape_bars
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import NULL, Question
from decisiond_worker.runners.model_file import ModelRequirements, OutputKind


class MinicpmOcr(DecisionFamily):
    name = "openbmb-minicpm-ocr-jev"
    requirements = ModelRequirements(OutputKind.POOLED, supports_batching=False)
    sorts_choices = True
    media = ("image",)
    required_images = 2
    max_options = 2
    max_levels = 0

    def _escape_as_trained(self, text: str) -> str:
        return escape_bars(text)

    def _validate_question(self, question: Question) -> None:
        super()._validate_question(question)
        is_binary = question.type == "noul" or set(question.keys) == {"0", "1"}
        if not is_binary or {question.instructions, *question.descriptions} != {NULL}:
            valid_questions = '{"type": "noul"} or {"type": "choice", "criteria": {"0": null, "1": null}}'
            raise UnsupportedInputError(
                "fixed_question",
                f"this model's question is fixed, and other text would be dropped; send {valid_questions}",
            )

    def _create_tasks(self, request: EngineRequest) -> Iterator[ScoringTask]:
        if not request.state.startswith(b'"'):
            raise UnsupportedInputError(
                "string_type", "this model's state is the recognized text; send a string", truncation.STATE
            )
        if len(request.media) != self.required_images:
            reason = f"{len(request.media)} images were sent; send the original, and then the rendered state"
            raise UnsupportedInputError("media_required", reason, ("images",))
        template_context = self._create_template_context(request)
        # The state is between the images and must match the second, so it is never truncated.
        tokens, remaining_text = self._caching_tokenizer.tokenize_through_media(
            request.cache_namespace, template_context.render(), template_context.media
        )
        tokens += self._caching_tokenizer.tokenize_cached(request.cache_namespace, remaining_text)
        if len(tokens) > self.context:
            counts = f"the state and images have {len(tokens)} tokens and the model takes {self.context}"
            reason = f"{counts}; its state is never truncated, so send less or raise the model's `context`"
            raise UnsupportedInputError("max_tokens_exceeded", reason, truncation.STATE)
        prompt = Prompt(
            tokens, (OutputSpec(len(tokens) - 1),), media=locate_media(tokens, template_context.media.chunks)
        )

        def create_task(question_id: str, question: Question) -> ScoringTask:
            template_question = self._create_template_question(question_id, question)

            def read_probabilities(scores: PromptScores) -> list[list[float]]:
                return [self._compute_probabilities(template_context, template_question, scores[0][0].tolist())]

            return ScoringTask([prompt], read_probabilities, len(tokens), 0)

        return map_questions(request, create_task)
