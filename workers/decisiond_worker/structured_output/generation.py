"""Autoregressive generation of a `GeneratedField`."""

import codecs
import json
import re

import numpy as np
from msgspec.structs import replace

from decisiond_worker.prompt import OutputSpec, Prompt
from decisiond_worker.protocol.types import GeneratedField, GeneratedText
from decisiond_worker.runners.model_file import Tokenizer
from decisiond_worker.scores import Rounds, check_finite

_THROUGH_CLOSING_QUOTE = re.compile(rb'(?:[^"\\]|\\.)*+"', re.DOTALL)
_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')
_INCOMPLETE_ESCAPE = re.compile(r"((?<!\\)(?:\\\\)*)(?:\\u[dD][89abAB][0-9a-fA-F]{2})?(?:\\(?:u[0-9a-fA-F]{0,3})?)?\Z")


def generate_text(
    tokenizer: Tokenizer, field: GeneratedField, prompt: Prompt, max_tokens: int
) -> Rounds[GeneratedText]:
    """Continue `prompt`. The returned token count includes the stop token."""
    rng = np.random.default_rng(field.seed) if field.temperature else None
    tokens, text = prompt.tokens, b""
    for count in range(1, max_tokens + 1):
        cache_breakpoints = (
            (*prompt.required_cache_breakpoints, len(tokens))
            if count < max_tokens
            else prompt.required_cache_breakpoints
        )
        step_prompt = replace(
            prompt,
            tokens=tokens,
            outputs=(OutputSpec(len(tokens) - 1),),
            required_cache_breakpoints=cache_breakpoints,
            is_decode_step=count > 1,
        )
        ((logits,),) = yield [step_prompt]
        check_finite(logits.max())
        # The argmax of logits plus Gumbel noise is a sample from their softmax.
        token = chr((logits + field.temperature * rng.gumbel(size=len(logits)) if rng else logits).argmax())
        if token in tokenizer.stop_tokens:
            return GeneratedText(
                decode_generated_text(text, field.is_raw, is_truncated=False), count, is_truncated=False
            )
        if field.keeps_special_tokens or token not in tokenizer.special_tokens:
            text += tokenizer.decode_token(token)
        if not field.is_raw and (match := _THROUGH_CLOSING_QUOTE.match(text)):
            return GeneratedText(
                decode_generated_text(match[0][:-1], is_raw=False, is_truncated=False), count, is_truncated=False
            )
        tokens += token
    return GeneratedText(decode_generated_text(text, field.is_raw, is_truncated=True), max_tokens, is_truncated=True)


def decode_generated_text(data: bytes, is_raw: bool, is_truncated: bool) -> str:
    """Drop a character that truncation left incomplete. An invalid JSON escape is kept verbatim."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(data, final=not is_truncated)
    if is_raw:
        return text
    complete_text = _INCOMPLETE_ESCAPE.sub(r"\1", text, count=1) if is_truncated else text
    unescaped = _ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), complete_text)
    return unescaped.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
