"""Families that assign a label token to each option, and read the labels' logits at the end of the prompt."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean
from typing import ClassVar

from msgspec import Struct

from decisiond_worker.families.base import PromptScores, ScoringTask, map_questions
from decisiond_worker.families.decision import DecisionFamily, TemplateContext, TemplateQuestion
from decisiond_worker.families.readouts.labels import Labeller, Labels
from decisiond_worker.prompt import OutputSpec, Prompt, locate_media
from decisiond_worker.prompts.lru_cache import LruCache, estimate_bytes
from decisiond_worker.prompts.state_prefix import StatePrefix
from decisiond_worker.protocol.messages import EngineRequest
from decisiond_worker.protocol.types import Question
from decisiond_worker.runners.model_file import ModelFile, MultimodalProcessor

_MAX_QUESTION_CACHE_BYTES = 32 * 2**20


class PreparedQuestion(Struct, frozen=True):
    """Everything about one variant of a question that is independent of the state. Requests share it read-only."""

    template_question: TemplateQuestion
    labels: Labels
    question_part: str | None
    """The rendered question part of a split template. None if the template is not split."""

    def render_prompt(self, template_context: TemplateContext) -> str:
        if self.question_part is None:
            return template_context.render(**self.template_question.variables)
        return template_context.state_part + self.question_part


class LabelLogitFamily(DecisionFamily):
    labeller: ClassVar[Callable[[ModelFile], Labeller]]
    splits_template = True

    def __init__(self, model: ModelFile, context: int | None, processor: MultimodalProcessor | None = None) -> None:
        super().__init__(model, context, processor)
        self._labeller = type(self).labeller(model)
        self.max_options = self._labeller.max_options
        self._question_cache: LruCache[tuple[str, str, Question], list[PreparedQuestion]] = LruCache(
            _MAX_QUESTION_CACHE_BYTES
        )

    def _create_tasks(self, request: EngineRequest) -> Iterator[ScoringTask]:
        template_context = self._create_template_context(request)
        prefix = self._create_state_prefix(template_context)
        return map_questions(request, partial(self._create_task, template_context, prefix))

    def _create_variants(self, template_question: TemplateQuestion) -> list[TemplateQuestion]:
        """Return one variant for each prompt of the question. Their probabilities are averaged."""
        return [template_question]

    def _assign_labels(self, question: Question, template_question: TemplateQuestion) -> Labels:
        """Set `label` on each option of `template_question`."""
        labels = self._labeller(question.type, tuple(question.keys[index] for index in template_question.order))
        for option, text in zip(template_question.variables["options"], labels.texts, strict=False):
            option["label"] = text
        return labels

    def _prepare_question(self, cache_namespace: str, question_id: str, question: Question) -> list[PreparedQuestion]:
        """Return the question's variants, from the cache if possible. `question` must not be spoken."""
        key = cache_namespace, question_id, question
        variants = self._question_cache.get(key)
        if variants is None:
            variants, num_bytes = [], estimate_bytes(key)
            for template_question in self._create_variants(self._create_template_question(question_id, question)):
                labels, variables = self._assign_labels(question, template_question), template_question.variables
                question_part = self._split_template.render_question_part(**variables) if self._split_template else None
                variants.append(PreparedQuestion(template_question, labels, question_part))
                num_bytes += estimate_bytes((variables, template_question.order, labels.token_ids, question_part))
            self._question_cache.put(key, variants, num_bytes)
        return variants

    def _create_task(
        self, template_context: TemplateContext, prefix: StatePrefix, question_id: str, question: Question
    ) -> ScoringTask:
        variants = self._prepare_question(template_context.request.cache_namespace, question_id, question)
        chunks = template_context.media.chunks
        tokenized_prompts, prompts, num_tokens = [], [], 0
        for variant in variants:
            tokenized = prefix.tokenize_prompt(variant.render_prompt(template_context))
            tokens = tokenized.tokens
            prompt = Prompt(
                tokens,
                (OutputSpec(len(tokens) - 1, variant.labels.token_ids),),
                template_prefix_length=tokenized.template_prefix_length,
                cache_breakpoints=tokenized.cache_breakpoints,
                media=locate_media(tokens, chunks) if chunks else (),
            )
            tokenized_prompts.append(tokenized)
            prompts.append(prompt)
            num_tokens += len(tokens)
        first = tokenized_prompts[0]
        num_prefix_tokens = 0 if self.requirements.requires_single_pass else first.num_prefix_tokens
        return ScoringTask(
            prompts,
            partial(self._read_label_logits, template_context, variants),
            num_prefix_tokens,
            num_tokens - num_prefix_tokens * len(prompts),
            first.truncated_token_counts,
            len(prompts),
        )

    def _read_label_logits(
        self, template_context: TemplateContext, variants: list[PreparedQuestion], scores: PromptScores
    ) -> list[list[float]]:
        distributions = [
            self._compute_probabilities(
                template_context, variant.template_question, variant.labels.select_best_forms(logits)
            )
            for variant, (logits,) in zip(variants, scores, strict=True)
        ]
        return distributions if len(distributions) == 1 else [list(map(fmean, zip(*distributions, strict=True)))]
