"""Models that were not trained for decisions. An option's score is the log-likelihood of its text as the reply.

Such a model has a prior toward some replies, especially short ones. For `choice` and `score`, each option's baseline,
its score on an empty state, is therefore subtracted. For `noul` that lowers accuracy, because "no" is the correct
answer for an empty state.
"""

import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from cachetools import LRUCache
from msgspec.json import decode
from msgspec.structs import replace

from decisiond_worker.errors import UnsupportedInputError
from decisiond_worker.families.base import Family, PromptScores, ScoringTask, map_questions
from decisiond_worker.prompt import OutputSpec, Prompt, Scores
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import DEFAULT_INSTRUCTIONS, Question
from decisiond_worker.runners.model_file import ModelFile, MultimodalProcessor
from decisiond_worker.scores import compute_softmax
from decisiond_worker.tokens import Tokens, to_ids

_MAX_BASELINE_CACHE_CHARACTERS = 2_000_000
_BASELINE_OVERHEAD_CHARACTERS = 200


@dataclass(frozen=True, slots=True)
class PromptVariant:
    """One phrasing of a question: its text, and the reply tokens of each option."""

    text: str
    replies: tuple[Tokens, ...]


@dataclass(frozen=True, slots=True)
class ReplyPrompts:
    """One prompt for each reply. The counts include the prompts' common tokens once."""

    prompts: list[Prompt]
    num_prefix_tokens: int
    num_suffix_tokens: int
    truncated_token_counts: dict[str, int]


def create_reply_outputs(reply: Tokens, num_prompt_tokens: int) -> tuple[OutputSpec, ...]:
    return tuple(
        OutputSpec(position, (token_id,)) for position, token_id in enumerate(to_ids(reply), num_prompt_tokens - 1)
    )


def append_options(instructions: str, options: Sequence[str]) -> str:
    return "\n- ".join([f"{instructions}\nOPTIONS:", *options])


class LikelihoodFamily(Family):
    noul_replies: ClassVar[tuple[str, str]]
    supports_null_state = True
    max_levels = 100

    def __init__(self, model: ModelFile, context: int | None, processor: MultimodalProcessor | None = None) -> None:
        super().__init__(model, context, processor)
        self._baselines: LRUCache[tuple[str, tuple[PromptVariant, ...]], tuple[int, Scores]] = LRUCache(
            _MAX_BASELINE_CACHE_CHARACTERS, getsizeof=lambda entry: entry[0]
        )
        self._baselines_lock = threading.Lock()

    @abstractmethod
    def _format_text(self, content: Any) -> str: ...

    @abstractmethod
    def _create_variants(
        self, cache_namespace: str, is_noul: bool, instructions: str, options: list[str]
    ) -> tuple[PromptVariant, ...]:
        """Return the phrasings of a question. An option's score is the mean over them."""

    @abstractmethod
    def _create_prompt_builder(self, request: EngineRequest, state: Any) -> Callable[[PromptVariant], ReplyPrompts]: ...

    def _create_tasks(self, request: EngineRequest) -> Iterator[ScoringTask]:
        self._preprocess_media(request.cache_namespace, request.media)
        state = decode(request.state)
        build_state_prompts = self._create_prompt_builder(request, "" if state is None else state)
        build_baseline_prompts = self._create_prompt_builder(replace(request, media=()), "")

        def create_task(_: str, question: Question) -> ScoringTask:
            variants = self._create_variants(
                request.cache_namespace, question.type == "noul", *self._format_question(question)
            )
            if any(len(set(variant.replies) - {""}) < len(variant.replies) for variant in variants):
                raise UnsupportedInputError(
                    "unreadable_text", "two options have identical tokens in this model, or one has none; reword them"
                )
            if question.type == "noul" and question.keys[0] == "false":
                variants = tuple(PromptVariant(variant.text, variant.replies[::-1]) for variant in variants)
            baseline = [] if question.type == "noul" else list(map(build_baseline_prompts, variants))
            return self._create_task(
                (request.cache_namespace, variants), list(map(build_state_prompts, variants)), baseline
            )

        return map_questions(request, create_task)

    def _create_task(
        self,
        key: tuple[str, tuple[PromptVariant, ...]],
        state_groups: list[ReplyPrompts],
        baseline_groups: list[ReplyPrompts],
    ) -> ScoringTask:
        with self._baselines_lock:
            cached_baseline = self._baselines.get(key) if baseline_groups else None
        shape = (-1, len(state_groups), len(state_groups[0].prompts))

        def read_probabilities(scores: PromptScores) -> list[list[float]]:
            means: Scores = np.reshape([np.concatenate(reply_scores).sum() for reply_scores in scores], shape).mean(
                axis=1
            )
            if len(means) > 1:
                self._cache_baseline(key, means[1])
            baseline = means[1] if len(means) > 1 else cached_baseline[1] if cached_baseline else 0.0
            return [compute_softmax((means[0] - baseline).tolist())]

        num_prefix_tokens = max(group.num_prefix_tokens for group in state_groups)
        # The baseline is counted even on a cache hit, so that usage does not depend on the cache.
        num_suffix_tokens = sum(group.num_suffix_tokens for group in state_groups) + sum(
            group.num_prefix_tokens + group.num_suffix_tokens for group in baseline_groups
        )
        prompts = [
            prompt
            for group in (state_groups if cached_baseline else state_groups + baseline_groups)
            for prompt in group.prompts
        ]
        truncated_token_counts = max(
            (group.truncated_token_counts for group in state_groups),
            key=lambda counts: sum(counts.values()),
        )
        return ScoringTask(prompts, read_probabilities, num_prefix_tokens, num_suffix_tokens, truncated_token_counts)

    def _cache_baseline(self, key: tuple[str, tuple[PromptVariant, ...]], baseline: Scores) -> None:
        size = sum(len(variant.text) for variant in key[1]) + _BASELINE_OVERHEAD_CHARACTERS
        if np.isfinite(baseline).all() and size <= _MAX_BASELINE_CACHE_CHARACTERS:
            with self._baselines_lock:
                self._baselines[key] = size, baseline

    def _format_question(self, question: Question) -> tuple[str, list[str]]:
        """Return the instructions and option texts. A key replaces an empty description and prefixes a duplicate."""
        content = decode(question.instructions)
        instructions = DEFAULT_INSTRUCTIONS[question.type] if content is None else self._format_text(content)
        texts = [self._format_text(decode(description) or "").strip() for description in question.descriptions]
        if question.type == "noul":
            true_first_texts = texts if question.keys[0] == "true" else texts[::-1]
            definitions = [
                f"{word} means: {text}" for word, text in zip(self.noul_replies, true_first_texts, strict=True) if text
            ]
            return "\n".join([instructions, *definitions]), list(self.noul_replies)
        text_counts = Counter(texts)
        return instructions, [
            f"{key}: {text}" if text and text_counts[text] > 1 else text or key
            for key, text in zip(question.keys, texts, strict=True)
        ]
