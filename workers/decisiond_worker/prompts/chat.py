"""Renders and tokenizes messages with a chat model's template."""

import re
from functools import partial

from decisiond_worker.errors import ModelError
from decisiond_worker.prompts import sentinels
from decisiond_worker.prompts.caching_tokenizer import CachingTokenizer
from decisiond_worker.prompts.escaping import SpecialTokenEscaper
from decisiond_worker.prompts.templates import compile_template
from decisiond_worker.runners.model_file import ModelFile
from decisiond_worker.tokens import Tokens

_OPEN_THINK_TAG = re.compile(r"<((?:\w+\|)?think)>\s*\Z")


class ChatFormatter:
    def __init__(self, model: ModelFile) -> None:
        template = model.get_template(None)
        if template is None:
            raise ModelError("the file has neither a decision type nor a chat template; use a decision or a chat model")
        self.tokenizer = tokenizer = model.tokenizer
        self.caching_tokenizer = CachingTokenizer(tokenizer, parse_special=True)
        self.escape_text = SpecialTokenEscaper(tokenizer.special_token_strings).escape_text
        bos, eos = (tokenizer.decode_token(token).decode() if token else "" for token in (tokenizer.bos, tokenizer.eos))
        self._template = partial(
            compile_template(template), bos_token=bos, eos_token=eos, add_generation_prompt=True, enable_thinking=False
        )
        self._required_bos = bos if tokenizer.adds_bos else ""
        # Some vision models' templates drop a message whose content is a string, and some have no system role.
        self._supports_string_content = self._is_sentinel_rendered(sentinels.STATE, None, as_strings=True)
        self._supports_system_role = self._is_sentinel_rendered(
            sentinels.QUESTION, sentinels.QUESTION, self._supports_string_content
        )
        self._think_end_tag = get_think_end_tag(
            self._render_messages(None, sentinels.STATE, self._supports_string_content)
        )
        adds_space = tokenizer.decode_token(self.caching_tokenizer.tokenize("a")[:1]).startswith(b" ")
        self._reply_prefix = " " if self.render(None, sentinels.STATE).endswith(":") and not adds_space else ""

    def render(self, system: str | None, user: str) -> str:
        """Return the prompt up to the start of the assistant's reply."""
        if system is not None and not self._supports_system_role:
            system, user = None, f"{system}\n\n{user}"
        text = self._render_messages(system, user, self._supports_string_content) + self._think_end_tag
        return text if text.startswith(self._required_bos) else self._required_bos + text

    def tokenize_reply(self, cache_namespace: str, text: str) -> Tokens:
        return self.caching_tokenizer.tokenize_cached(cache_namespace, self._reply_prefix + self.escape_text(text))

    def _render_messages(self, system: str | None, user: str, as_strings: bool) -> str:
        messages = [
            {"role": role, "content": text if as_strings else [{"type": "text", "text": text}]}
            for role, text in (("system", system), ("user", user))
            if text is not None
        ]
        return self._template(messages=messages)

    def _is_sentinel_rendered(self, sentinel: str, system: str | None, as_strings: bool) -> bool:
        try:
            return sentinel in self._render_messages(system, sentinels.STATE, as_strings)
        except ModelError:
            return False


def get_think_end_tag(prompt: str) -> str:
    """Return the tag that closes a think block left open at the end of `prompt`, or an empty string.

    Some templates ignore `enable_thinking=False`. A reply would then be scored as the start of the reasoning.
    """
    match = _OPEN_THINK_TAG.search(prompt)
    return f"</{match[1]}>" if match else ""
