"""Encoder-decoder models such as Flan-T5: the encoder reads the state and question, and the decoder scores options."""

import unicodedata
from collections.abc import Callable
from typing import Any

from decisiond_worker.families.readouts.likelihood import (
    LikelihoodFamily,
    PromptVariant,
    ReplyPrompts,
    append_options,
    create_reply_outputs,
)
from decisiond_worker.prompt import Prompt
from decisiond_worker.prompts import truncation
from decisiond_worker.prompts.caching_tokenizer import CachingTokenizer
from decisiond_worker.prompts.content import to_plain_lines
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.runners.model_file import ModelFile, ModelRequirements, MultimodalProcessor


class EncoderDecoder(LikelihoodFamily):
    name = "encoder-decoder"
    description = "A text-to-text model, not trained to decide: each option is scored as its reply. Poor at `score`"
    requirements = ModelRequirements(requires_single_pass=True)
    noul_replies = ("yes", "no")

    def __init__(self, model: ModelFile, context: int | None, processor: MultimodalProcessor | None = None) -> None:
        super().__init__(model, context, processor)
        self._tokenizer = model.tokenizer
        self._decoder_start = model.decoder_start
        # There is no template, so no text needs to be parsed as a special token.
        self._caching_tokenizer = CachingTokenizer(model.tokenizer, parse_special=False)

    def _format_text(self, content: Any) -> str:
        text = to_plain_lines(content)
        # Otherwise opposite symbols, such as "<" and ">", would map to the same unknown token.
        symbols = (character for character in set(text) if unicodedata.category(character)[0] == "S")
        names = {
            ord(character): f" {unicodedata.name(character).lower()} "
            for character in symbols
            if self._unknown_token_checker.is_unknown(character)
        }
        return text.translate(names) if names else text

    def _create_variants(
        self, cache_namespace: str, is_noul: bool, instructions: str, options: list[str]
    ) -> tuple[PromptVariant, ...]:
        replies = tuple(
            self._caching_tokenizer.tokenize_cached(cache_namespace, option) + self._tokenizer.eos for option in options
        )
        return (PromptVariant(append_options(instructions, options), replies),)

    def _create_prompt_builder(self, request: EngineRequest, state: Any) -> Callable[[PromptVariant], ReplyPrompts]:
        tokenizer, truncate = self._tokenizer, request.truncate
        text = self._format_text(state)
        # No token of this vocabulary spans whitespace, so the state and the question can be tokenized separately.
        state_tokens = self._caching_tokenizer.tokenize(text)

        def build_prompts(variant: PromptVariant) -> ReplyPrompts:
            question = self._caching_tokenizer.tokenize_cached(request.cache_namespace, variant.text) + tokenizer.eos
            num_truncated_tokens = truncation.count_tokens_to_truncate(
                len(state_tokens) + len(question), len(state_tokens), self.context, truncate
            )
            encoder_tokens = state_tokens[: len(state_tokens) - num_truncated_tokens] + question
            prompts = [
                Prompt(
                    self._decoder_start + reply[:-1],
                    create_reply_outputs(reply, 1),
                    log_probabilities=True,
                    encoder_tokens=encoder_tokens,
                )
                for reply in variant.replies
            ]
            return ReplyPrompts(
                prompts,
                0,
                len(encoder_tokens) + sum(map(len, variant.replies)),
                truncation.collect_truncations(state=num_truncated_tokens),
            )

        return build_prompts
