"""Any chat model: the state and the question are one user message, in the file's chat template."""

from collections.abc import Callable
from functools import partial
from typing import Any

from decisiond_worker.families.base import Rounds
from decisiond_worker.families.readouts.likelihood import (
    LikelihoodFamily,
    PromptVariant,
    ReplyPrompts,
    append_options,
    create_reply_outputs,
)
from decisiond_worker.prompt import Prompt, locate_media
from decisiond_worker.prompts import sentinels
from decisiond_worker.prompts.chat import ChatFormatter
from decisiond_worker.prompts.content import to_text_or_json
from decisiond_worker.prompts.state_prefix import StatePrefix, TemplateAffixes
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import Answer, OutputSchema
from decisiond_worker.runners.model_file import ModelFile, MultimodalProcessor
from decisiond_worker.structured_output.decoder import StructuredDecoder


class Instruct(LikelihoodFamily):
    name = "instruct"
    description = "A chat model, not trained to decide: each option is scored as its reply"
    noul_replies = ("Yes", "No")
    media = ("image",)

    def __init__(self, model: ModelFile, context: int | None, processor: MultimodalProcessor | None = None) -> None:
        super().__init__(model, context, processor)
        self._chat = ChatFormatter(model)
        self._structured_decoder = StructuredDecoder(self._chat, self.context, self._unknown_token_checker)
        self._end_of_turn = model.tokenizer.end_of_turn or model.tokenizer.eos
        self._affixes_by_media_count: dict[int, TemplateAffixes] = {}

    def generate_structured_output(self, request: EngineRequest, output_schema: OutputSchema) -> Rounds[Answer]:
        return self._structured_decoder.decode(
            request, output_schema, self._preprocess_media(request.cache_namespace, request.media)
        )

    def _format_text(self, content: Any) -> str:
        return to_text_or_json(content)

    def _create_variants(
        self, cache_namespace: str, is_noul: bool, instructions: str, options: list[str]
    ) -> tuple[PromptVariant, ...]:
        replies = tuple(self._chat.tokenize_reply(cache_namespace, option) for option in options)
        if is_noul:
            return (PromptVariant(f"{instructions}\nAnswer Yes or No.", replies),)
        # A model needs the option list to compare options, but a small model only copies from it, so both are used.
        terminated_replies = tuple(start + self._end_of_turn for start in replies)
        return (
            PromptVariant(append_options(instructions, options), terminated_replies),
            PromptVariant(f"{instructions} Answer in a few words.", replies),
        )

    def _create_prompt_builder(self, request: EngineRequest, state: Any) -> Callable[[PromptVariant], ReplyPrompts]:
        media, num_images = self._preprocess_media(request.cache_namespace, request.media), len(request.media)
        if num_images not in self._affixes_by_media_count:
            self._affixes_by_media_count[num_images] = TemplateAffixes.from_template(
                lambda _: self._render_prompt(num_images, sentinels.STATE, sentinels.QUESTION)
            )
        render = partial(self._render_prompt, num_images, self._chat.escape_text(to_text_or_json(state, indent=2)))
        prefix = StatePrefix(
            self._chat.caching_tokenizer,
            self.context,
            request,
            self._affixes_by_media_count[num_images],
            render(sentinels.QUESTION),
            media,
        )

        def build_prompts(variant: PromptVariant) -> ReplyPrompts:
            # A reply's last token is scored but is not an input.
            reply_inputs = [reply[:-1] for reply in variant.replies]
            tokenized = prefix.tokenize_prompt(
                render(self._chat.escape_text(variant.text)), num_reserved_tokens=max(map(len, reply_inputs))
            )
            located_media = locate_media(tokenized.tokens, media.chunks)
            prompts = [
                Prompt(
                    tokenized.tokens + tokens,
                    create_reply_outputs(reply, len(tokenized.tokens)),
                    log_probabilities=True,
                    template_prefix_length=tokenized.template_prefix_length,
                    cache_breakpoints=tokenized.cache_breakpoints,
                    media=located_media,
                )
                for tokens, reply in zip(reply_inputs, variant.replies, strict=True)
            ]
            num_suffix_tokens = len(tokenized.tokens) - tokenized.num_prefix_tokens + sum(map(len, reply_inputs))
            return ReplyPrompts(
                prompts, tokenized.num_prefix_tokens, num_suffix_tokens, tokenized.truncated_token_counts
            )

        return build_prompts

    def _render_prompt(self, num_images: int, state: str, question: str) -> str:
        return self._chat.render(None, f"{sentinels.MEDIA * num_images}{state}\n\nQuestion:\n{question}")
