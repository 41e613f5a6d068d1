"""H2O's Lightning. Its template takes only text, with special tokens written as JSON escapes."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from decisiond_worker.errors import UnsupportedInputError
from decisiond_worker.families.base import ScoringTask
from decisiond_worker.families.readouts.label_logits import LabelLogitFamily
from decisiond_worker.families.readouts.labels import create_file_labeller
from decisiond_worker.prompts import truncation
from decisiond_worker.prompts.content import to_json, to_text_or_json
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import NULL, Question
from decisiond_worker.runners.model_file import ModelFile, MultimodalProcessor

_MAX_STATE_TOKENS = 32_000


class H2oLightning(LabelLogitFamily):
    name = "h2o-lightning"
    labeller = create_file_labeller
    noul_order = "true first"
    has_default_instructions = True
    media = ("image",)
    max_levels = 255

    def __init__(self, model: ModelFile, context: int | None, processor: MultimodalProcessor | None = None) -> None:
        super().__init__(model, context, processor)
        token_strings = [*model.tokenizer.special_token_strings, *model.tokenizer.user_defined_token_strings]
        self._special_token_pattern = re.compile(
            "|".join(map(re.escape, sorted(filter(None, token_strings), key=len, reverse=True)))
        )

    def _escape_as_trained(self, text: str) -> str:
        return self._special_token_pattern.sub(
            lambda match: match[0].replace("<", r"\u003c").replace(">", r"\u003e"), text
        )

    def _format_instructions(self, instructions: Any) -> Any:
        return self._escape_text(
            (instructions if isinstance(instructions, str) else json.dumps(instructions, indent=1)).lstrip()
        )

    def _format_description(self, question: Question, key: str, description: Any) -> Any:
        return None if description is None else self._escape_text(to_text_or_json(description))

    def _create_tasks(self, request: EngineRequest) -> Iterator[ScoringTask]:
        state = "" if request.state == NULL else msgspec.json.decode(request.state)
        text, num_truncated_tokens = self._truncate_middle(
            state if isinstance(state, str) else to_json(state, separators=(",", ":")), request
        )
        for task in super()._create_tasks(msgspec.structs.replace(request, state=msgspec.json.encode(text))):
            if num_truncated_tokens:
                task.truncated_token_counts = {
                    "state": num_truncated_tokens + task.truncated_token_counts.get("state", 0)
                }
            yield task

    def _truncate_middle(self, state: str, request: EngineRequest) -> tuple[str, int]:
        """Return `state` limited to `_MAX_STATE_TOKENS`, and the number of tokens removed from its middle."""
        tokens = self._caching_tokenizer.tokenize(state) if len(state.encode()) > _MAX_STATE_TOKENS else ""
        if len(tokens) <= _MAX_STATE_TOKENS:
            return state, 0
        if not request.truncate:
            reason = f"the state has {len(tokens)} tokens and the limit is {_MAX_STATE_TOKENS}"
            raise UnsupportedInputError(
                "max_tokens_exceeded",
                f"{reason}; shorten it, or send `truncate: true` to drop its middle",
                truncation.STATE,
            )
        ends = (tokens[: _MAX_STATE_TOKENS // 2], tokens[-_MAX_STATE_TOKENS // 2 :])
        head, tail = (b"".join(map(self._tokenizer.decode_token, end)).decode(errors="replace") for end in ends)
        return f"{head}\n...\n{tail}", len(tokens) - _MAX_STATE_TOKENS
