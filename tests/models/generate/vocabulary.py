"""Vocabularies made from Llama 3's, which are written straight into a GGUF file."""

import string
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property

from .bpe import CONTROL, LETTER_PAIRS, NEWLINE, NORMAL, SPACE, USER_DEFINED, Bpe, Merge
from .upstream import Upstream

COMMON_TOKENS = 1200


@dataclass(frozen=True)
class Vocabulary:
    pre_tokenizer: str
    used_tokens: list[str]
    merges: list[Merge]
    control: Collection[str]
    filler_pattern: str
    token_by_role: dict[str, str]
    add_bos: bool
    chat_template: str | None
    user_defined: Collection[str] = ()

    @cached_property
    def tokens(self) -> list[str]:
        return self.used_tokens + self._filler

    @property
    def _filler(self) -> list[str]:
        """The control tokens that bring the size up to a multiple of 32."""
        return [self.filler_pattern.format(100 + number) for number in range(-len(self.used_tokens) % 32)]

    def write(self, writer) -> None:
        kinds = dict.fromkeys(self.user_defined, USER_DEFINED) | dict.fromkeys([*self.control, *self._filler], CONTROL)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(self.tokens)
        writer.add_token_types([kinds.get(token, NORMAL) for token in self.tokens])
        writer.add_token_merges([" ".join(merge) for merge in self.merges])
        for role, token in self.token_by_role.items():
            getattr(writer, f"add_{role}_token_id")(self.tokens.index(token))
        writer.add_add_bos_token(self.add_bos)
        writer.add_add_eos_token(False)
        if self.chat_template:
            writer.add_chat_template(self.chat_template)


def llama3_bpe(upstream: Upstream) -> Bpe:
    return upstream.bpe("llama-bpe")


@cache
def pruned_llama3_bpe(upstream: Upstream) -> Bpe:
    return llama3_bpe(upstream).with_first_tokens(COMMON_TOKENS, _labels())


def _labels() -> list[str]:
    """The tokens at which decision families read their answers."""
    words = [*string.ascii_letters, "yes", "Yes", "YES", "no", "No", "NO"]
    codes = [f"{number:02d}" for number in range(100)]
    # As in a real vocabulary, some pairs are not one token, and only some have a form with a leading space.
    spaced = [SPACE + word for word in words + LETTER_PAIRS[:60]]
    return [*words, *LETTER_PAIRS[:380], *codes, *spaced, NEWLINE * 2, "###"]
