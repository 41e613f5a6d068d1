"""Laya. The question and its options come first and share a small token limit, and the state follows."""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise

from decisiond_worker.errors import ModelError
from decisiond_worker.families.base import ScoringTask, map_questions
from decisiond_worker.families.decision import TemplateQuestion
from decisiond_worker.families.readouts.markers import MaskFamily, find_marker_positions
from decisiond_worker.prompts import truncation
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import Question
from decisiond_worker.runners.model_file import ModelFile, MultimodalProcessor
from decisiond_worker.tokens import Tokens

# An option's limit includes its mask token.
_MAX_OPTION_TOKENS, _MIN_OPTION_TOKENS = 49, 4
_RESERVED_QUESTION_TOKENS, _MIN_QUESTION_TOKENS = 16, 8


class Laya(MaskFamily):
    name = "laya"

    def __init__(self, model: ModelFile, context: int | None, processor: MultimodalProcessor | None = None) -> None:
        super().__init__(model, context, processor)
        self._max_head_tokens = int(
            model.metadata.get(f"{model.metadata['general.architecture']}.decision.max_head_tokens", 0)
        )
        if not (self._max_head_tokens and self._tokenizer.separator):
            raise ModelError("the file has no `max_head_tokens` or no separator token")
        self._mask_string, self._separator_string = (
            self._tokenizer.decode_token(token).decode() for token in (self._tokenizer.mask, self._tokenizer.separator)
        )

    def _escape_as_trained(self, text: str) -> str:
        return text.replace(self._mask_string, " ")

    def _create_tasks(self, request: EngineRequest) -> Iterator[ScoringTask]:
        template_context, separator = self._create_template_context(request), self._tokenizer.separator
        tokenize_state = cache(self._caching_tokenizer.tokenize)

        def create_task(question_id: str, question: Question) -> ScoringTask:
            template_question = self._create_template_question(question_id, question)
            head_text, state_text, _ = template_context.render(**template_question.variables).rsplit(
                self._separator_string, 2
            )
            head, truncated_token_counts = self._truncate_head(
                self._caching_tokenizer.tokenize_cached(request.cache_namespace, head_text),
                template_question,
                request.truncate,
            )
            state = tokenize_state(state_text)
            num_truncated_tokens = truncation.count_tokens_to_truncate(
                len(head) + len(state) + 2, len(state), self.context, request.truncate
            )
            tokens = head + separator + state[: len(state) - num_truncated_tokens] + separator
            return self._create_mask_task(
                template_context,
                template_question,
                tokens,
                truncated_token_counts | truncation.collect_truncations(state=num_truncated_tokens),
            )

        return map_questions(request, create_task)

    def _truncate_head(
        self, head: Tokens, template_question: TemplateQuestion, truncate: bool
    ) -> tuple[Tokens, dict[str, int]]:
        """`head` is a start token, the question, a separator, and then a mask token and the text of each option."""
        starts = find_marker_positions(head, self._tokenizer.mask, template_question)
        options = [head[start:end] for start, end in pairwise([*starts, len(head)])]
        option_limit, capacity = _MAX_OPTION_TOKENS, self._max_head_tokens - _RESERVED_QUESTION_TOKENS
        if sum(min(len(option), option_limit) for option in options) > capacity:
            option_limit = min(option_limit, max(_MIN_OPTION_TOKENS, capacity // len(options)))
        limited_options = "".join(
            truncation.limit_tokens(option, option_limit, "an option", truncate) for option in options
        )
        question = head[1 : starts[0] - 1]
        question_limit = max(_MIN_QUESTION_TOKENS, self._max_head_tokens - len(limited_options))
        limited_question = truncation.limit_tokens(question, question_limit, "the question", truncate)
        truncated_token_counts = truncation.collect_truncations(
            question=len(question) - len(limited_question), options=len(head) - starts[0] - len(limited_options)
        )
        return head[0] + limited_question + self._tokenizer.separator + limited_options, truncated_token_counts
