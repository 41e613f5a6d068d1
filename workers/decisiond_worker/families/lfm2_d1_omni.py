"""Liquid's d1-omni-600M. Media comes first. Each text segment is tokenized separately and has a token limit."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from decisiond_worker.errors import UnsupportedInputError
from decisiond_worker.families.base import ScoringTask, map_questions
from decisiond_worker.families.decision import TemplateContext, TemplateQuestion
from decisiond_worker.families.readouts.markers import MaskFamily
from decisiond_worker.prompts import sentinels, truncation
from decisiond_worker.prompts.escaping import escape_bars
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import Question

_TRAINED_CONTEXT = 16_384
_MAX_AUDIO_SECONDS = 30
_MAX_TEXT_TOKENS_BY_MEDIA_KIND = {"image": 896, "audio": 15_360}


class Lfm2D1Omni(MaskFamily):
    name = "lfm2-d1-omni"
    supports_null_state = True
    media = ("image", "audio")
    request_variables = MaskFamily.request_variables | {"audio"}

    def _escape_as_trained(self, text: str) -> str:
        return escape_bars(text).replace("<<d1omni:", "<<d1omni ")

    def _calibrate_logits(
        self, template_context: TemplateContext, template_question: TemplateQuestion, logits: Sequence[float]
    ) -> Sequence[float]:
        # Its temperatures were fitted on text alone.
        has_media = bool(template_context.request.media)
        return self._calibration.apply(
            template_question.type, len(template_question.order), logits, has_media=has_media, by_type=not has_media
        )

    def _create_tasks(self, request: EngineRequest) -> Iterator[ScoringTask]:
        has_audio = any(item.kind == "audio" for item in request.media)
        if has_audio and len(request.media) > 1:
            raise UnsupportedInputError(
                "media_unsupported",
                "this model takes either images or one audio file; send one kind",
                request.media[1].location,
            )
        template_context = self._create_template_context(request, audio=has_audio)
        media_tokens, _ = self._caching_tokenizer.tokenize_through_media(
            request.cache_namespace, sentinels.MEDIA * len(request.media), template_context.media
        )
        max_text_tokens = _TRAINED_CONTEXT - len(media_tokens)
        if request.media:
            max_text_tokens = min(max_text_tokens, _MAX_TEXT_TOKENS_BY_MEDIA_KIND[request.media[0].kind])
        context = min(self.context, len(media_tokens) + max_text_tokens)
        num_truncated_audio_tokens = _count_truncated_audio_tokens(template_context)
        tokenize_state = cache(self._caching_tokenizer.tokenize)

        def create_task(question_id: str, question: Question) -> ScoringTask:
            template_question = self._create_template_question(question_id, question)
            num_options = len(template_question.order)
            max_question_tokens = max(96, min(24 * num_options + 32, max_text_tokens // 2))
            limits = {
                sentinels.QUESTION: ("question", "the question", max_question_tokens),
                sentinels.OPTION: ("options", "an option", max(2, max_question_tokens // num_options - 3)),
            }
            segments, truncated_token_counts, state_index = [media_tokens], Counter(audio=num_truncated_audio_tokens), 0
            for sentinel, text in map(
                sentinels.split_sentinel,
                template_context.render(**template_question.variables).split(sentinels.SEPARATOR)[1:],
            ):
                if sentinel == sentinels.STATE:
                    state_index = len(segments)
                tokens = (
                    tokenize_state(text)
                    if sentinel == sentinels.STATE
                    else self._caching_tokenizer.tokenize_cached(request.cache_namespace, text)
                )
                if sentinel in limits:
                    part, subject, limit = limits[sentinel]
                    truncated_token_counts[part] += max(len(tokens) - limit, 0)
                    tokens = truncation.limit_tokens(tokens, limit, subject, request.truncate)
                segments.append(tokens)
            state = segments[state_index]
            truncated_token_counts["state"] = truncation.count_tokens_to_truncate(
                sum(map(len, segments)), len(state), context, request.truncate
            )
            segments[state_index] = state[: len(state) - truncated_token_counts["state"]]
            return self._create_mask_task(
                template_context,
                template_question,
                "".join(segments),
                truncation.collect_truncations(**truncated_token_counts),
            )

        return map_questions(request, create_task)


def _count_truncated_audio_tokens(template_context: TemplateContext) -> int:
    """The audio encoder's feature extractor drops everything after `_MAX_AUDIO_SECONDS`."""
    seconds = template_context.media.audio_seconds
    if seconds <= _MAX_AUDIO_SECONDS:
        return 0
    if not template_context.request.truncate:
        durations = f"the audio lasts {seconds:.2f} s and the limit is {_MAX_AUDIO_SECONDS} s"
        reason = f"{durations}; split it, or send `truncate: true`"
        raise UnsupportedInputError("max_tokens_exceeded", reason, template_context.request.media[0].location)
    return math.ceil(len(template_context.media.tokens[0]) * (seconds / _MAX_AUDIO_SECONDS - 1))
