"""Tokenizes a state once for all its questions, and caches the tokens of repeated text such as a question."""

import sys

from msgspec import Struct

from decisiond_worker.errors import ModelError
from decisiond_worker.prompts import sentinels
from decisiond_worker.prompts.lru_cache import LruCache
from decisiond_worker.runners.model_file import MultimodalInputs, Tokenizer
from decisiond_worker.tokens import Tokens, find_common_prefix_length

_MAX_CACHE_BYTES = 16 * 2**20
_MAX_OVERLAP_CHARACTERS = 256


class Prefix(Struct, frozen=True):
    """Text that several prompts begin with. `overlap` is its end, which is tokenized again with each suffix."""

    text: str
    tokens: Tokens
    overlap: str
    overlap_tokens: Tokens
    num_aligned_tokens: int
    """The length of the common suffix of `tokens` and `overlap_tokens`."""


class CachingTokenizer:
    def __init__(self, tokenizer: Tokenizer, *, parse_special: bool) -> None:
        self.tokenizer = tokenizer
        self._parse_special = parse_special
        self._special_token_bytes = {token_string.encode() for token_string in tokenizer.special_token_strings}
        self._cache: LruCache[tuple[str, str], Tokens] = LruCache(_MAX_CACHE_BYTES)

    def tokenize(self, text: str) -> Tokens:
        return self.tokenizer.tokenize(text, parse_special=self._parse_special)

    def tokenize_cached(self, cache_namespace: str, text: str) -> Tokens:
        """Tokenize text that is likely to be sent again."""
        key = cache_namespace, text
        tokens = self._cache.get(key)
        if tokens is None:
            tokens = self.tokenize(text)
            self._cache.put(key, tokens, sys.getsizeof(text) + sys.getsizeof(tokens))
        return tokens

    def tokenize_through_media(self, cache_namespace: str, text: str, media: MultimodalInputs) -> tuple[Tokens, str]:
        """Return the tokens up to the end of the last media item, and the remaining text."""
        if not media.tokens and sentinels.MEDIA not in text:
            return "", text
        *segments, remaining_text = text.split(sentinels.MEDIA)
        if len(segments) != len(media.tokens):
            raise ModelError(
                f"the file's template rendered {len(segments)} media markers for {len(media.tokens)} items"
            )
        tokens = "".join(
            self.tokenize_cached(cache_namespace, segment) + item_tokens
            for segment, item_tokens in zip(segments, media.tokens, strict=True)
        )
        return self.media_bos + tokens, remaining_text

    @property
    def media_bos(self) -> Tokens:
        """llama.cpp prepends BOS to a prompt with media, even if the template already has one."""
        return self.tokenizer.bos if self.tokenizer.adds_bos else ""

    def create_prefix(self, cache_namespace: str, text: str) -> Prefix:
        tokens = self.tokenize(text)
        # The last line comes from the template, so `overlap` plus a question is a cache hit for any state.
        line_start = text.rfind("\n", 0, len(text.rstrip())) + 1
        # It must start at a pre-tokenizer boundary. Starting inside a run of digits would group them differently.
        overlap = text[line_start:] if len(text) - line_start <= _MAX_OVERLAP_CHARACTERS else ""
        if (
            self._parse_special
            and tokens
            and (last := self.tokenizer.decode_token(tokens[-1])) in self._special_token_bytes
        ):
            overlap = last.decode()
        overlap_tokens = self.tokenize_cached(cache_namespace, overlap)
        num_aligned_tokens = find_common_prefix_length(overlap_tokens[::-1], tokens[: -len(overlap_tokens) - 1 : -1])
        return Prefix(text, tokens, overlap, overlap_tokens, num_aligned_tokens)

    def tokenize_with_prefix(self, cache_namespace: str, prefix: Prefix, text: str) -> Tokens:
        """Return the same tokens as `tokenize(text)`, reusing those of `prefix`.

        Tokens can merge across the end of the prefix, so the suffix is tokenized with `prefix.overlap` before it. The
        two results are joined at a token that both have at the same position. If there is none, all of `text` is
        tokenized.
        """
        if prefix.num_aligned_tokens and text.startswith(prefix.text):
            suffix_tokens = self.tokenize_cached(cache_namespace, prefix.overlap + text[len(prefix.text) :])
            num_unchanged = find_common_prefix_length(suffix_tokens, prefix.overlap_tokens)
            num_changed = len(prefix.overlap_tokens) - num_unchanged
            if num_changed < prefix.num_aligned_tokens:
                return prefix.tokens[: len(prefix.tokens) - num_changed] + suffix_tokens[num_unchanged:]
        return self.tokenize(text)
