"""Detects letters and digits that the tokenizer maps to an unknown token. They count as truncated input."""

import re
from functools import lru_cache
from string import ascii_letters, digits

from decisiond_worker.errors import UnsupportedInputError
from decisiond_worker.prompts.lru_cache import LruCache, estimate_bytes
from decisiond_worker.prompts.truncation import STATE
from decisiond_worker.protocol.types import Json, Location, Question
from decisiond_worker.runners.model_file import Tokenizer

_MAX_EXAMPLES = 5
_MAX_CACHE_BYTES = 4 * 2**20


def describe_unknown_characters(characters: list[str]) -> str:
    examples = " ".join(characters[:_MAX_EXAMPLES])
    return f"the model's vocabulary lacks {len(characters)} of the letters or digits sent, such as {examples}"


class UnknownTokenChecker:
    """The `check_` methods return a number of unknown tokens: one for each run of unknown letters or digits.

    Unless `truncate` is set, they reject any input that has one.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.is_unknown = lru_cache(maxsize=2**16)(self._is_unknown)
        self._has_all_ascii = not self.find_unknown_characters(ascii_letters + digits)
        self._question_counts: LruCache[tuple[str, Question, bool], int] = LruCache(_MAX_CACHE_BYTES)

    def check_state(self, state: Json, truncate: bool) -> int:
        return self._check_content(state, truncate, STATE) if self._tokenizer.unknown_tokens else 0

    def check_question(self, cache_namespace: str, question: Question, truncate: bool) -> int:
        if not self._tokenizer.unknown_tokens:
            return 0
        key = cache_namespace, question, truncate
        count = self._question_counts.get(key)
        if count is None:
            content = b" ".join([question.instructions, " ".join(question.keys).encode(), *question.descriptions])
            count = self._check_content(content, truncate, None)
            # The key would keep a spoken question's audio in memory.
            if question.speech is None:
                self._question_counts.put(key, count, estimate_bytes(key))
        return count

    def find_unknown_characters(self, text: str) -> list[str]:
        characters = set(text) if self._tokenizer.unknown_tokens else ()
        return sorted(character for character in characters if character.isalnum() and self.is_unknown(character))

    def _check_content(self, content: Json, truncate: bool, location: Location | None) -> int:
        if self._has_all_ascii and content.isascii():
            return 0
        text = content.decode()
        characters = self.find_unknown_characters(text)
        if characters and not truncate:
            remedy = "use another model, or send `truncate: true` to leave them out"
            raise UnsupportedInputError(
                "unreadable_text", f"{describe_unknown_characters(characters)}; {remedy}", location
            )
        return len(re.findall(f"[{''.join(characters)}]+", text)) if characters else 0

    def _is_unknown(self, character: str) -> bool:
        tokens = self._tokenizer.tokenize(character, parse_special=False)
        return any(token in self._tokenizer.unknown_tokens for token in tokens)
