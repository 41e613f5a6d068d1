"""Families with a head that scores spans of the prompt. Each segment of the prompt is tokenized separately."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from decisiond_worker.errors import ModelError, UnsupportedInputError
from decisiond_worker.families.base import PromptScores
from decisiond_worker.families.decision import DecisionFamily, TemplateContext, TemplateQuestion, TemplateVariables
from decisiond_worker.prompt import OutputSpec
from decisiond_worker.prompts import sentinels
from decisiond_worker.runners.model_file import SpanKind
from decisiond_worker.tokens import Tokens


class SpanFamily(DecisionFamily):
    sorts_keys = True

    def _escape_as_trained(self, text: str) -> str:
        return text.replace("<<clef:", "<<clef ")

    def _get_question_variables(self, question: TemplateVariables) -> TemplateVariables:
        return {"questions": [question]}

    def _tokenize_spans(
        self, cache_namespace: str, segments: Iterable[str], questions: Sequence[TemplateQuestion]
    ) -> tuple[Tokens, bytes]:
        """Return the tokens of `segments`, and the `SpanKind` of each token."""
        question_span_kinds = iter([SpanKind[template_question.type.upper()] for template_question in questions])
        spans, tokens = [], []
        for sentinel, text in map(sentinels.split_sentinel, segments):
            spans.append(
                next(question_span_kinds, SpanKind.NONE)
                if sentinel == sentinels.QUESTION
                else SpanKind.OPTION
                if sentinel
                else SpanKind.NONE
            )
            tokens.append(self._caching_tokenizer.tokenize_cached(cache_namespace, text))
            if sentinel and not tokens[-1]:
                raise UnsupportedInputError(
                    "string_too_short", "this model needs instructions that are not empty; write some or leave them out"
                )
        if next(question_span_kinds, None) or spans.count(SpanKind.OPTION) != sum(
            len(template_question.order) for template_question in questions
        ):
            raise ModelError("the file's template does not mark each question and option")
        return "".join(tokens), b"".join(
            bytes([span]) * len(segment_tokens) for span, segment_tokens in zip(spans, tokens, strict=True)
        )

    @staticmethod
    def _create_head_output(tokens: Tokens, questions: Sequence[TemplateQuestion]) -> tuple[OutputSpec]:
        return (
            OutputSpec(
                len(tokens) - 1, tuple(range(sum(len(template_question.order) for template_question in questions)))
            ),
        )

    def _compute_head_probabilities(
        self, template_context: TemplateContext, questions: Sequence[TemplateQuestion], scores: PromptScores
    ) -> list[list[float]]:
        ends = list(accumulate(len(template_question.order) for template_question in questions))
        logits_by_question = np.split(scores[0][0], ends[:-1])
        return [
            self._compute_probabilities(template_context, template_question, logits.tolist())
            for template_question, logits in zip(questions, logits_by_question, strict=True)
        ]
