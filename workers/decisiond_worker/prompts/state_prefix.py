"""Prompts that put the state before the question, so that all questions on a state begin with the same tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct

from decisiond_worker.errors import ModelError
from decisiond_worker.prompts import sentinels, truncation
from decisiond_worker.prompts.caching_tokenizer import CachingTokenizer
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import QuestionType
from decisiond_worker.runners.model_file import MultimodalInputs
from decisiond_worker.tokens import Tokens, find_common_prefix_length

NO_MEDIA = MultimodalInputs()

_JSON_CLOSERS = b' \n"]}'
_MIN_LONG_LINE_BYTES = 512
_MAX_LINE_BREAKPOINTS = 2


class TokenizedPrompt(Struct, frozen=True):
    tokens: Tokens
    num_prefix_tokens: int
    template_prefix_length: int
    cache_breakpoints: tuple[int, ...]
    truncated_token_counts: dict[str, int]


@dataclass(frozen=True, slots=True)
class TemplateAffixes:
    """The template text `before` the state, and the text `after` it that is the same for every question."""

    before: str
    after: str
    type_specific_length: int
    """The number of characters between `after` and a noul's instructions. They depend on the question type."""

    @classmethod
    def from_template(cls, render: Callable[[QuestionType], str]) -> "TemplateAffixes":
        """`render` returns the prompt for the state `sentinels.STATE` and the instructions `sentinels.QUESTION`."""
        noul, choice = (render(question_type).rpartition(sentinels.QUESTION)[0] for question_type in ("noul", "choice"))
        common_prefix = noul[: find_common_prefix_length(noul, choice)]
        before, sentinel, after = common_prefix.partition(sentinels.STATE)
        if not sentinel:
            raise ModelError("the file's template does not render the state before the question")
        return cls(before, after, len(noul) - len(common_prefix))


class StatePrefix:
    """The tokens of one state and of the media before it, shared by all prompts of a request."""

    def __init__(
        self,
        caching_tokenizer: CachingTokenizer,
        context: int,
        request: EngineRequest,
        affixes: TemplateAffixes,
        sentinel_prompt: str,
        media: MultimodalInputs = NO_MEDIA,
    ) -> None:
        """`sentinel_prompt` is the prompt for this state and a noul whose instructions are `sentinels.QUESTION`."""
        self._caching_tokenizer, self._context, self._request = caching_tokenizer, context, request
        cache_namespace = request.cache_namespace
        text = sentinel_prompt.rpartition(sentinels.QUESTION)[0]
        text = text[: len(text) - affixes.type_specific_length]
        truncation.check_rendered_size(len(text))
        self._media_tokens, remaining_text = caching_tokenizer.tokenize_through_media(cache_namespace, text, media)
        self._media_text_length = len(text) - len(remaining_text)
        self._prefix = caching_tokenizer.create_prefix(cache_namespace, remaining_text)
        before_state = caching_tokenizer.tokenize_cached(cache_namespace, affixes.before[self._media_text_length :])
        self._state_start = find_common_prefix_length(self._prefix.tokens, before_state)
        self._bytes = remaining_text.encode()
        has_state = len(text) >= len(affixes.before) + len(affixes.after)
        self._state_end_byte = len(self._bytes) - len(affixes.after.encode()) if has_state else 0

    def tokenize_prompt(self, text: str, num_reserved_tokens: int = 0) -> TokenizedPrompt:
        """Tokenize a whole prompt on this state. It must fit in the context with `num_reserved_tokens` more."""
        request, media_tokens = self._request, self._media_tokens
        tokens = self._caching_tokenizer.tokenize_with_prefix(
            request.cache_namespace, self._prefix, text[self._media_text_length :]
        )
        num_prefix_tokens = len(media_tokens) + len(self._prefix.tokens)
        template_prefix_length = 0 if media_tokens else self._state_start
        length = len(media_tokens) + len(tokens) + num_reserved_tokens
        if length <= self._context:
            return TokenizedPrompt(
                media_tokens + tokens, num_prefix_tokens, template_prefix_length, self._cache_breakpoints, {}
            )
        state_end = self._state_end
        count = truncation.count_tokens_to_truncate(
            length, state_end - self._state_start, self._context, request.truncate
        )
        tokens = media_tokens + tokens[: state_end - count] + tokens[state_end:]
        return TokenizedPrompt(tokens, num_prefix_tokens - count, template_prefix_length, (), {"state": count})

    @cached_property
    def _state_end(self) -> int:
        return self._count_tokens_before(self._state_end_byte)

    @cached_property
    def _cache_breakpoints(self) -> tuple[int, ...]:
        """Where the next state is likely to diverge: after a long field such as a policy, or at this state's end."""
        state = self._bytes[: self._state_end_byte].rstrip(_JSON_CLOSERS)
        long_line_ends, line_end = [], 0
        for line in state.splitlines(keepends=True)[:-1]:
            line_end += len(line)
            if len(line) >= _MIN_LONG_LINE_BYTES:
                long_line_ends.append(line_end)
        breakpoints = [self._count_tokens_before(end) for end in long_line_ends[-_MAX_LINE_BREAKPOINTS:]]
        # The state's last token may merge with text that is appended to the state.
        breakpoints.append(self._count_tokens_before(len(state)) - 1)
        return tuple([len(self._media_tokens) + position for position in breakpoints if position > 0])

    def _count_tokens_before(self, byte_offset: int) -> int:
        # Counted from the end, because some tokenizers add a leading space.
        tokens, decode_token = self._prefix.tokens, self._caching_tokenizer.tokenizer.decode_token
        count, end = len(tokens), len(self._bytes)
        while count and end > byte_offset:
            count -= 1
            end -= len(decode_token(tokens[count]))
        return count
