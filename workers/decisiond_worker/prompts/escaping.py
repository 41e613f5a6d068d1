"""Escapes client text so that it is never tokenized as a special token."""

import re
from collections import defaultdict
from collections.abc import Iterable

from decisiond_worker.errors import UnsupportedInputError

_ZERO_WIDTH_SPACE = "\u200b"
_BAR_DELIMITED_NAME = re.compile(r"<\|([A-Za-z0-9_]+)\|>")


def escape_bars(text: str) -> str:
    """Replace the bars of `<|name|>` with U+00A6, as several families did in training."""
    return _BAR_DELIMITED_NAME.sub("<\u00a6\\1\u00a6>", text)


class SpecialTokenEscaper:
    """Inserts a zero-width space after the first character of each special token string in a text."""

    def __init__(self, token_strings: Iterable[str]) -> None:
        suffixes: defaultdict[str, list[str]] = defaultdict(list)
        for token_string in filter(None, token_strings):
            suffixes[token_string[0]].append(re.escape(token_string[1:]))
        self._first_characters = tuple(suffixes)
        self._single_character_tokens = [first for first in suffixes if "" in suffixes[first]]
        # An already escaped string gets one more space, so that two keys of an object never collide.
        branches = [f"{re.escape(first)}(?={_ZERO_WIDTH_SPACE}*+(?:{'|'.join(suffixes[first])}))" for first in suffixes]
        self._pattern = re.compile("|".join(branches))

    def escape_text(self, text: str) -> str:
        # Most text has none of these characters, and a substring search is much faster than the pattern.
        for character in self._first_characters:
            if character in text:
                break
        else:
            return text
        for character in self._single_character_tokens:
            if character in text:
                raise UnsupportedInputError(
                    "control_token", f"this model reads U+{ord(character):04X} as a control token; remove it"
                )
        return self._pattern.sub(lambda match: match[0] + _ZERO_WIDTH_SPACE, text)
