"""Byte-level BPE vocabularies, and two ways to prune them so that a model stays small."""

import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5  # GGUF's token types
SPACE, NEWLINE = "\u0120", "\u010a"  # as byte-level BPE spells them
LETTER_PAIRS = ["".join(letters) for letters in product(string.ascii_uppercase, repeat=2)]

Merge = tuple[str, str]


@dataclass(frozen=True)
class Bpe:
    tokens: list[str]
    merges: list[Merge]

    def with_first_tokens(self, count: int, and_tokens: Iterable[str]) -> Bpe:
        """Keep the commonest tokens, some others, and every piece that those are merged from."""
        wanted = set(self.tokens[:count]) | (set(and_tokens) & set(self.tokens))
        kept = wanted | {left + right for token in wanted for left, right in self._merges_within(token)}
        return Bpe(
            [token for token in self.tokens if token in kept],
            [(left, right) for left, right in self.merges if {left, right, left + right} <= kept],
        )

    def with_first_merges(self, count: int, and_texts: Iterable[str]) -> Bpe:
        """Keep the commonest merges, and those that give some texts the tokens that they have now."""
        alphabet = _byte_alphabet()
        spellings = ("".join(alphabet[byte] for byte in text.encode()) for text in and_texts)
        used = {*self.merges[:count], *(merge for spelling in spellings for merge in self._merges_within(spelling))}
        kept = {*alphabet, *(left + right for left, right in used)}
        return Bpe([token for token in self.tokens if token in kept], sorted(used, key=self._ranks.get))

    @property
    def merge_lines(self) -> list[str]:
        return [" ".join(merge) for merge in self.merges]

    @cached_property
    def _ranks(self) -> dict[Merge, int]:
        return {merge: rank for rank, merge in enumerate(self.merges)}

    def _merges_within(self, spelling: str) -> Iterator[Merge]:
        parts = list(spelling)
        while steps := [(self._ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in self._ranks]:
            rank, at = min(steps)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
            yield self.merges[rank]


def _byte_alphabet() -> list[str]:
    """The character that stands for each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]
