"""Kev. Content is rendered as an outline. An option's score is the last token's attention to the option's end token."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from decisiond_worker.families.base import PromptScores, ScoringTask, map_questions
from decisiond_worker.families.decision import DecisionFamily
from decisiond_worker.families.readouts.markers import find_marker_positions
from decisiond_worker.prompt import OutputSpec, Prompt
from decisiond_worker.prompts.escaping import escape_bars
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import Question
from decisiond_worker.runners.model_file import ModelRequirements, OutputKind

_OPTION_END = "<|box_end|>"
# The threshold that llama-server uses. Python switches to scientific notation at 1e16.
_MIN_SCIENTIFIC_NOTATION = 1e15


class Kev(DecisionFamily):
    name = "kev"
    requirements = ModelRequirements(OutputKind.EMBEDDINGS)

    def _escape_as_trained(self, text: str) -> str:
        return escape_bars(text)

    def _format_content(self, content: Any) -> Any:
        return None if content is None else self._escape_text(_format_outline(content, ""))

    def _create_tasks(self, request: EngineRequest) -> Iterator[ScoringTask]:
        template_context = self._create_template_context(request)
        prefix, marker = (
            self._create_state_prefix(template_context),
            self._caching_tokenizer.tokenize_cached(request.cache_namespace, _OPTION_END),
        )

        def create_task(question_id: str, question: Question) -> ScoringTask:
            template_question = self._create_template_question(question_id, question)
            tokenized = prefix.tokenize_prompt(template_context.render(**template_question.variables))
            outputs = tuple(
                map(
                    OutputSpec,
                    [*find_marker_positions(tokenized.tokens, marker, template_question), len(tokenized.tokens) - 1],
                )
            )

            def read_probabilities(scores: PromptScores) -> list[list[float]]:
                # Each row is a query and then a key.
                queries, keys = np.hsplit(np.array(scores[0]), 2)
                logits = keys[:-1] @ queries[-1] / np.sqrt(keys.shape[1])
                return [self._compute_probabilities(template_context, template_question, logits.tolist())]

            prompt = Prompt(
                tokenized.tokens,
                outputs,
                template_prefix_length=tokenized.template_prefix_length,
                cache_breakpoints=tokenized.cache_breakpoints,
            )
            return ScoringTask(
                [prompt],
                read_probabilities,
                tokenized.num_prefix_tokens,
                len(tokenized.tokens) - tokenized.num_prefix_tokens,
                tokenized.truncated_token_counts,
            )

        return map_questions(request, create_task)


def _format_outline(content: Any, indent: str) -> str:
    if isinstance(content, list):
        items = (_format_outline(item, f"{indent}  ").lstrip(" \t\n\r") for item in content)
        return "\n".join(f"{indent}- {item}" for item in items)
    if isinstance(content, dict):
        return "\n".join(
            f"{indent}{key}:"
            + ("\n" if isinstance(value, dict | list) else " ")
            + _format_outline(value, f"{indent}  ")
            for key, value in content.items()
        )
    if isinstance(content, float) and abs(content) >= _MIN_SCIENTIFIC_NOTATION:
        return np.format_float_scientific(content, trim="-")
    return "" if content is None else str(content)
