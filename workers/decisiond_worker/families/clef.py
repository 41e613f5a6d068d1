"""Cloudflare's Clef. All questions are in one prompt, and a head scores them jointly."""

from collections.abc import Iterator
from functools import partial

from decisiond_worker.families.base import ScoringTask
from decisiond_worker.families.readouts.spans import SpanFamily
from decisiond_worker.prompt import Prompt, locate_media
from decisiond_worker.prompts import sentinels, truncation
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.runners.model_file import ModelRequirements, OutputKind


class Clef(SpanFamily):
    name = "clef"
    requirements = ModelRequirements(OutputKind.HEAD, requires_single_pass=True, supports_batching=False)
    joint_questions = True
    noul_order = "true first"
    sorts_choices = True
    media = ("image",)

    def _create_tasks(self, request: EngineRequest) -> Iterator[ScoringTask]:
        template_context = self._create_template_context(request)
        questions = list(map(self._create_template_question, request.question_ids, request.questions))
        segments = template_context.render(
            questions=[template_question.variables for template_question in questions]
        ).split(sentinels.SEPARATOR)
        state_index = (
            template_context.render(questions=[], state=sentinels.STATE)
            .split(sentinels.SEPARATOR)
            .index(sentinels.STATE)
        )

        prefix_tokens, remaining_text = self._caching_tokenizer.tokenize_through_media(
            request.cache_namespace, "".join(segments[:state_index]), template_context.media
        )
        prefix_tokens += self._caching_tokenizer.tokenize_cached(request.cache_namespace, remaining_text)
        state_tokens = self._caching_tokenizer.tokenize(segments[state_index])
        schema_tokens, spans = self._tokenize_spans(request.cache_namespace, segments[state_index + 1 :], questions)
        num_truncated_tokens = truncation.count_tokens_to_truncate(
            len(prefix_tokens) + len(state_tokens) + len(schema_tokens),
            len(state_tokens),
            self.context,
            request.truncate,
        )
        tokens = prefix_tokens + state_tokens[: len(state_tokens) - num_truncated_tokens] + schema_tokens
        prompt = Prompt(
            tokens,
            self._create_head_output(tokens, questions),
            segment_ids=spans.rjust(len(tokens), b"\0"),
            media=locate_media(tokens, template_context.media.chunks),
        )
        yield ScoringTask(
            [prompt],
            partial(self._compute_head_probabilities, template_context, questions),
            0,
            len(tokens),
            truncation.collect_truncations(state=num_truncated_tokens),
        )
