"""Qwen's and ModernBERT's vocabularies, as the tokenizer files that the converter reads from a checkpoint."""

import string
from dataclasses import dataclass
from functools import cache

from .bpe import CONTROL, LETTER_PAIRS, NORMAL, SPACE, UNUSED, USER_DEFINED, Bpe
from .upstream import Upstream

LABEL_CODES = [*string.ascii_uppercase, *LETTER_PAIRS]
WORDS = """
    system user assistant State Question Options Answer Context Decision Evidence Criterion question options option
    choice score noul level true false True False null None yes Yes no No statement description best letter only
    instructions customer message order charged twice week nobody replied team billing shipping technical refund urgent
    angry today invoice account payment delivery package error support please thanks ticket email role content text
"""
# These get the tokens that the full vocabulary gives them.
KEPT_TEXTS = [
    *WORDS.split(),
    *(f" {word}" for word in WORDS.split()),
    *('{"', '":', '",', '"}', '":"', '","', '["', '"]', "},", "\n\n", ".\n", ":\n", ".\n\n", *"éüñ的是—’"),
]
QWEN_ADDED_TOKENS = """
    <|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|>
    <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>
    <tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <|file_sep|>
    <tool_response> </tool_response> <think> </think>
"""


@dataclass(frozen=True)
class Tokenizer:
    pre_tokenizer: str
    kind_by_token: dict[str, int]
    merges: list[str]
    config: dict
    post_processor: dict

    @property
    def tokens(self) -> list[str]:
        return list(self.kind_by_token)

    def files(self, folder: str = "") -> dict[str, dict]:
        added = [
            {"id": number, "content": token}
            for number, (token, kind) in enumerate(self.kind_by_token.items())
            if kind in (CONTROL, USER_DEFINED)
        ]
        return {
            f"{folder}tokenizer_config.json": self.config,
            f"{folder}tokenizer.json": {
                "added_tokens": added,
                "normalizer": {"type": "NFC"},
                "post_processor": self.post_processor,
                "model": {"merges": self.merges},
            },
        }


def single_token_codes(tokens: list[str], prefix: str = "", count: int = 255) -> list[str]:
    """The first label codes that are one token. The real vocabulary's gaps, such as BQ and BZ, are kept."""
    known = set(tokens)
    return [code for code in LABEL_CODES if prefix + code in known][:count]


def qwen35_tokenizer(upstream: Upstream) -> Tokenizer:
    return _qwen_tokenizer(upstream, "qwen35", "Qwen3.5-4B.jinja")


def qwen3_tokenizer(upstream: Upstream) -> Tokenizer:
    return _qwen_tokenizer(upstream, "qwen2", "Qwen-Qwen3-0.6B.jinja")


@cache
def _qwen_tokenizer(upstream: Upstream, pre_tokenizer: str, chat_template: str) -> Tokenizer:
    full = upstream.bpe("qwen35")
    # More than 255 codes, so that a family which failed to stop there would show.
    codes = single_token_codes(full.tokens, count=270)
    spaced = [f" {code}" for code in [*single_token_codes(full.tokens, SPACE), *string.ascii_lowercase]]
    bpe = full.with_first_merges(1300, [*codes, *spaced, *KEPT_TEXTS])
    added = {token: CONTROL if token.startswith("<|") else USER_DEFINED for token in QWEN_ADDED_TOKENS.split()}
    config = {
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "add_bos_token": False,
        "chat_template": upstream.chat_template(chat_template),
    }
    kind_by_token = _padded(dict.fromkeys(bpe.tokens, NORMAL) | added)
    return Tokenizer(pre_tokenizer, kind_by_token, bpe.merge_lines, config, {"type": "ByteLevel"})


def modern_bert_tokenizer(bpe: Bpe) -> Tokenizer:
    """With all of GPT-NeoX's `bpe`, the ids are ModernBERT's own."""
    kind_by_token = {
        "|||IP_ADDRESS|||": USER_DEFINED,
        "<|padding|>": CONTROL,
        **dict.fromkeys(bpe.tokens, NORMAL),
        **{" " * length: USER_DEFINED for length in range(24, 1, -1)},
        **dict.fromkeys(("|||EMAIL_ADDRESS|||", "|||PHONE_NUMBER|||"), USER_DEFINED),
        **dict.fromkeys(("<|endoftext|>", "[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"), CONTROL),
        **{f"[unused{number}]": USER_DEFINED for number in range(83)},
    }
    config = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
    start, separator = ({"SpecialToken": {"id": token}} for token in ("[CLS]", "[SEP]"))
    first, second = ({"Sequence": {"id": letter}} for letter in "AB")
    post_processor = {
        "type": "TemplateProcessing",
        "single": [start, first, separator],
        "pair": [start, first, separator, second, separator],
    }
    return Tokenizer("modern-bert", _padded(kind_by_token), bpe.merge_lines, config, post_processor)


def _padded(kind_by_token: dict[str, int]) -> dict[str, int]:
    size = len(kind_by_token)
    return kind_by_token | {f"[PAD{number}]": UNUSED for number in range(size, size + -size % 32)}
