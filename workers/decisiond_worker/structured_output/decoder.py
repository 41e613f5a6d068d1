"""Decodes an `OutputSchema`: scores its enumerated fields on a shared prompt prefix, then generates its text field."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import msgspec
from cachetools import LRUCache, cached

from decisiond_worker.errors import UnsupportedInputError
from decisiond_worker.prompt import OutputSpec, Prompt, locate_media
from decisiond_worker.prompts import sentinels, truncation
from decisiond_worker.prompts.caching_tokenizer import Prefix
from decisiond_worker.prompts.chat import ChatFormatter
from decisiond_worker.prompts.unknown_tokens import UnknownTokenChecker, describe_unknown_characters
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import Answer, Location, OutputSchema, ScoredField, StructuredOutput
from decisiond_worker.runners.model_file import MultimodalInputs
from decisiond_worker.scores import Rounds
from decisiond_worker.structured_output import messages
from decisiond_worker.structured_output.generation import generate_text
from decisiond_worker.structured_output.trie import TrieNode, build_trie, score_fields
from decisiond_worker.tokens import Tokens, find_common_prefix_length

_CONTEXTS_LOCATION: Location = ("contexts",)
_SCHEMA_LOCATION: Location = ("schema",)
_MAX_CACHE_CHARACTERS = 4_000_000


@dataclass(frozen=True, slots=True)
class _CompiledSchema:
    """The part of a schema's prompts that is independent of the input context."""

    system: str | None
    system_prefix: Prefix
    tries: tuple[TrieNode | int, ...]
    common_path_length: int
    """The length of the common prefix of all token paths that are computed."""
    max_path_length: int
    size: int


class StructuredDecoder:
    def __init__(self, chat: ChatFormatter, context: int, unknown_token_checker: UnknownTokenChecker) -> None:
        self._chat, self._context, self._unknown_token_checker = chat, context, unknown_token_checker
        cache: LRUCache[object, _CompiledSchema] = LRUCache(_MAX_CACHE_CHARACTERS, getsizeof=lambda schema: schema.size)
        self._get_compiled_schema = cached(cache, lock=threading.Lock())(self._compile_schema)

    def decode(self, request: EngineRequest, output_schema: OutputSchema, media: MultimodalInputs) -> Rounds[Answer]:
        schema = self._get_compiled_schema(request.cache_namespace, output_schema)
        prompt_prefix = self._tokenize_prompt_prefix(request, output_schema, schema, media)
        num_prefix_tokens = find_common_prefix_length(prompt_prefix, schema.system_prefix.tokens)
        max_tokens = self._compute_max_generated_tokens(output_schema, schema, len(prompt_prefix))
        located_media = locate_media(prompt_prefix, media.chunks)
        has_later_rounds = output_schema.generated_field or any(
            field.is_greedy for field in output_schema.scored_fields
        )
        cache_breakpoints = (
            (num_prefix_tokens, len(prompt_prefix) + schema.common_path_length)
            if has_later_rounds
            else (num_prefix_tokens,)
        )

        def create_prompt(path: Tokens, outputs: tuple[OutputSpec, ...], is_continued: bool) -> Prompt:
            end_breakpoints = (len(prompt_prefix) + len(path),) if is_continued else ()
            return Prompt(
                prompt_prefix + path,
                outputs,
                required_cache_breakpoints=cache_breakpoints + end_breakpoints,
                media=located_media,
            )

        start_time = time.perf_counter()
        scored_values, num_scored_tokens, num_rounds = yield from score_fields(
            output_schema.scored_fields, schema.tries, len(prompt_prefix), create_prompt
        )
        scoring_end_time, generated_text, path = time.perf_counter(), None, ""
        if output_schema.generated_field:
            path = self._tokenize_generation_prefix(
                request.cache_namespace, output_schema, [value.index for value in scored_values]
            )
            # This lowers `max_tokens` only if the selected values take more tokens than the longest values did.
            max_tokens = max(1, min(max_tokens, self._context - len(prompt_prefix) - len(path)))
            generated_text = yield from generate_text(
                self._chat.tokenizer, output_schema.generated_field, create_prompt(path, (), False), max_tokens
            )
        num_context_tokens, durations = (
            len(prompt_prefix) - num_prefix_tokens,
            (scoring_end_time - start_time, time.perf_counter() - scoring_end_time),
        )
        structured_output = StructuredOutput(
            scored_values, generated_text, num_context_tokens, num_scored_tokens, num_rounds, *durations
        )
        return Answer(
            (),
            num_prefix_tokens,
            num_context_tokens + num_scored_tokens + len(path),
            structured_output=structured_output,
        )

    def _compile_schema(self, cache_namespace: str, output_schema: OutputSchema) -> _CompiledSchema:
        chat, is_raw = self._chat, output_schema.generated_field and output_schema.generated_field.is_raw
        instructions = output_schema.instructions if is_raw else messages.format_system_message(output_schema)
        truncation.check_rendered_size(len(instructions))
        self._check_unknown_characters(instructions, _SCHEMA_LOCATION)
        system = None if is_raw else chat.escape_text(instructions)
        system_prefix = chat.caching_tokenizer.create_prefix(
            cache_namespace, chat.render(system, sentinels.STATE).partition(sentinels.STATE)[0]
        )
        self._check_context_length(len(system_prefix.tokens), "the instructions and schema have", _SCHEMA_LOCATION)
        paths = [self._tokenize_values(cache_namespace, field) for field in output_schema.scored_fields]
        tries = tuple(map(build_trie, paths))
        root_paths = [trie.path for trie in tries if isinstance(trie, TrieNode)]
        longest_value_indices = [
            max(range(len(field_paths)), key=lambda index: len(field_paths[index])) for field_paths in paths
        ]
        if output_schema.generated_field:
            root_paths.append(self._tokenize_generation_prefix(cache_namespace, output_schema, longest_value_indices))
        all_paths = [*root_paths, *(path for field_paths in paths for path in field_paths)]
        common_path_length = find_common_prefix_length(min(root_paths), max(root_paths)) if root_paths else 0
        size = len(system_prefix.text) + sum(map(len, all_paths)) + 200 * len(all_paths)
        return _CompiledSchema(system, system_prefix, tries, common_path_length, max(map(len, all_paths)), size)

    def _tokenize_values(self, cache_namespace: str, field: ScoredField) -> list[Tokens]:
        paths = [
            self._chat.tokenize_reply(cache_namespace, messages.format_scored_reply(field, value))
            for value in field.values
        ]
        if any(later.startswith(earlier) for earlier, later in pairwise(sorted(paths))):
            raise UnsupportedInputError(
                "unreadable_text",
                "two values are indistinguishable in this model's tokens; reword them",
                (*_SCHEMA_LOCATION, field.name),
            )
        return paths

    def _tokenize_generation_prefix(
        self, cache_namespace: str, output_schema: OutputSchema, indices: Sequence[int]
    ) -> Tokens:
        if output_schema.generated_field and output_schema.generated_field.is_raw:
            return ""
        values = [field.values[index] for field, index in zip(output_schema.scored_fields, indices, strict=True)]
        return self._chat.tokenize_reply(cache_namespace, messages.format_generation_prefix(output_schema, values))

    def _tokenize_prompt_prefix(
        self, request: EngineRequest, output_schema: OutputSchema, schema: _CompiledSchema, media: MultimodalInputs
    ) -> Tokens:
        parts: list[str | int] = msgspec.json.decode(request.state)
        self._check_unknown_characters(" ".join(map(str, parts)), _CONTEXTS_LOCATION)
        if schema.system is None and output_schema.instructions:
            parts.append(output_schema.instructions)
        user = messages.format_user_message(
            [self._chat.escape_text(part) if isinstance(part, str) else part for part in parts]
        )
        text, tokenizer = self._chat.render(schema.system, user), self._chat.caching_tokenizer
        if not media.tokens:
            return tokenizer.tokenize_with_prefix(request.cache_namespace, schema.system_prefix, text)
        media_tokens, remaining_text = tokenizer.tokenize_through_media(request.cache_namespace, text, media)
        return media_tokens + tokenizer.tokenize(remaining_text)

    def _compute_max_generated_tokens(
        self, output_schema: OutputSchema, schema: _CompiledSchema, prefix_length: int
    ) -> int:
        """Return the generation limit. A raw reply may continue to the end of the context."""
        if output_schema.generated_field and output_schema.generated_field.is_raw:
            self._check_context_length(prefix_length + 1, "the prompt and one token of reply have", _CONTEXTS_LOCATION)
            return min(output_schema.generated_field.max_tokens, self._context - prefix_length)
        max_tokens = output_schema.generated_field.max_tokens if output_schema.generated_field else 0
        self._check_context_length(
            prefix_length + schema.max_path_length + max_tokens, "the prompt and its reply have", _CONTEXTS_LOCATION
        )
        return max_tokens

    def _check_context_length(self, num_tokens: int, subject: str, location: Location) -> None:
        if num_tokens > self._context:
            reason = (
                f"{subject} {num_tokens} tokens and the model takes {self._context}; send less, or raise its `context`"
            )
            raise UnsupportedInputError("max_tokens_exceeded", reason, location)

    def _check_unknown_characters(self, text: str, location: Location) -> None:
        if characters := self._unknown_token_checker.find_unknown_characters(text):
            raise UnsupportedInputError(
                "unreadable_text", f"{describe_unknown_characters(characters)}; use another model", location
            )
