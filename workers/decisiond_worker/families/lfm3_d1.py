"""Liquid's d1-2B and d1-Omni-2B. Up to 16 questions follow the state in one pass, and the state attends to them all."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from msgspec.json import encode
from msgspec.structs import replace

from decisiond_worker.errors import UnsupportedInputError
from decisiond_worker.families.base import PromptScores, ScoringTask, map_questions
from decisiond_worker.families.decision import TemplateContext
from decisiond_worker.families.readouts.label_logits import LabelLogitFamily, PreparedQuestion
from decisiond_worker.families.readouts.labels import create_d1_letter_labeller
from decisiond_worker.prompt import OutputSpec, Prompt, locate_media
from decisiond_worker.prompts import sentinels
from decisiond_worker.prompts.state_prefix import StatePrefix
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import NULL, Question
from decisiond_worker.runners.model_file import ModelRequirements

_MAX_QUESTIONS_PER_PASS = 16
_MAX_SPOKEN_SECONDS = 600
_SENTINEL_INSTRUCTIONS = encode(sentinels.QUESTION)
_QUESTION_HEADER = "QUESTION:\n"


class Lfm3D1(LabelLogitFamily):
    name = "lfm3-d1"
    # Its convolutions would cross the boundary between two packed prompts.
    requirements = ModelRequirements(requires_single_pass=True, supports_batching=False)
    labeller = create_d1_letter_labeller
    joint_questions = True
    noul_order = "true first"
    omits_key_with_description = True
    supports_null_state = True
    media = ("image", "audio")

    def _create_tasks(self, request: EngineRequest) -> Iterator[ScoringTask]:
        template_context = self._create_template_context(request)
        prefix = self._create_state_prefix(template_context)
        if any(question.speech for question in request.questions):
            self._validate_speech_duration(request)
            yield from map_questions(
                request,
                lambda question_id, question: self._create_single_task(template_context, prefix, question_id, question),
            )
            return
        questions = list(zip(request.question_ids, request.questions, strict=True))
        for start in range(0, len(questions), _MAX_QUESTIONS_PER_PASS):
            yield self._create_joint_task(template_context, prefix, questions[start : start + _MAX_QUESTIONS_PER_PASS])

    def _validate_speech_duration(self, request: EngineRequest) -> None:
        """Decoded audio stays in memory until its question has run, and a few kilobytes can decode to minutes."""
        total_seconds = 0.0
        for speech in filter(None, (question.speech for question in request.questions)):
            total_seconds += self._preprocess_media(request.cache_namespace, [speech]).audio_seconds
            if total_seconds > _MAX_SPOKEN_SECONDS:
                reason = f"the spoken questions are longer than {_MAX_SPOKEN_SECONDS} s together; send fewer at a time"
                raise UnsupportedInputError("too_long", reason, speech.location)

    def _render_question_texts(
        self,
        template_context: TemplateContext,
        sentinel_question: PreparedQuestion,
        questions: Sequence[PreparedQuestion],
    ) -> list[str]:
        """Return each question's prompt from its instructions onward."""
        sentinel_text, *texts = (
            template_context.render(**question.template_question.variables, state=None)
            if question.question_part is None
            else question.question_part
            for question in (sentinel_question, *questions)
        )
        start = sentinel_text.index(sentinels.QUESTION)
        return [text[start:] for text in texts]

    def _create_joint_task(
        self, template_context: TemplateContext, prefix: StatePrefix, questions: Sequence[tuple[str, Question]]
    ) -> ScoringTask:
        request = template_context.request
        cache_namespace = request.cache_namespace
        prepared_questions = [
            self._prepare_question(cache_namespace, question_id, question)[0] for question_id, question in questions
        ]
        first_id, first_question = questions[0]
        (sentinel_question,) = self._prepare_question(
            cache_namespace, first_id, replace(first_question, instructions=_SENTINEL_INSTRUCTIONS)
        )
        texts = self._render_question_texts(template_context, sentinel_question, prepared_questions)
        header = "" if request.state == NULL else _QUESTION_HEADER
        first_tokens, *later_tokens = (
            self._caching_tokenizer.tokenize_cached(cache_namespace, header * bool(index) + text)
            for index, text in enumerate(texts)
        )
        tokenized = prefix.tokenize_prompt(
            prepared_questions[0].render_prompt(template_context), num_reserved_tokens=sum(map(len, later_tokens))
        )

        tokens = tokenized.tokens + "".join(later_tokens)
        lengths = [len(tokenized.tokens) - len(first_tokens), len(first_tokens), *map(len, later_tokens)]
        segment_ids = b"".join(bytes([segment_id]) * length for segment_id, length in enumerate(lengths))
        outputs = tuple(
            OutputSpec(end - 1, question.labels.token_ids)
            for end, question in zip(list(accumulate(lengths))[1:], prepared_questions, strict=True)
        )

        def read_probabilities(scores: PromptScores) -> list[list[float]]:
            return [
                self._compute_probabilities(
                    template_context, question.template_question, question.labels.select_best_forms(logits)
                )
                for question, logits in zip(prepared_questions, scores[0], strict=True)
            ]

        prompt = Prompt(
            tokens, outputs, segment_ids=segment_ids, media=locate_media(tokens, template_context.media.chunks)
        )
        return ScoringTask([prompt], read_probabilities, 0, len(tokens), tokenized.truncated_token_counts)

    def _create_single_task(
        self, template_context: TemplateContext, prefix: StatePrefix, question_id: str, question: Question
    ) -> ScoringTask:
        if question.speech is None:
            return self._create_task(template_context, prefix, question_id, question)
        cache_namespace, template_question = (
            template_context.request.cache_namespace,
            self._create_template_question(question_id, question),
        )
        labels, speech = (
            self._assign_labels(question, template_question),
            self._preprocess_media(cache_namespace, [question.speech]),
        )
        before, _, after = template_context.render(
            **template_question.variables | {"instructions": sentinels.QUESTION}
        ).partition(sentinels.QUESTION)
        bos = "" if template_context.request.media else self._caching_tokenizer.media_bos
        suffix_tokens = speech.tokens[0] + self._caching_tokenizer.tokenize_cached(cache_namespace, after)
        tokenized = prefix.tokenize_prompt(before, num_reserved_tokens=len(bos) + len(suffix_tokens))
        tokens = bos + tokenized.tokens + suffix_tokens

        def read_probabilities(scores: PromptScores) -> list[list[float]]:
            return [
                self._compute_probabilities(template_context, template_question, labels.select_best_forms(scores[0][0]))
            ]

        media = locate_media(tokens, template_context.media.chunks + speech.chunks)
        prompt = Prompt(tokens, (OutputSpec(len(tokens) - 1, labels.token_ids),), media=media)
        return ScoringTask([prompt], read_probabilities, 0, len(tokens), tokenized.truncated_token_counts)


class Lfm3D1Omni(Lfm3D1):
    name = "lfm3-d1-omni"
    supports_spoken_questions = True
