"""Families whose outputs are read at one marker token for each option."""

import re

import numpy as np

from decisiond_worker.errors import ModelError
from decisiond_worker.families.base import PromptScores, ScoringTask
from decisiond_worker.families.decision import DecisionFamily, TemplateContext, TemplateQuestion
from decisiond_worker.prompt import OutputSpec, Prompt, locate_media
from decisiond_worker.runners.model_file import ModelFile, ModelRequirements, MultimodalProcessor, OutputKind
from decisiond_worker.tokens import Tokens

_SCORE_INDEX_BY_TYPE = {"choice": 0, "score": 1, "noul": 2}


def find_marker_positions(tokens: Tokens, marker: Tokens, template_question: TemplateQuestion) -> list[int]:
    positions = [match.start() for match in re.finditer(re.escape(marker), tokens)]
    if len(positions) != len(template_question.order):
        raise ModelError("the file's template does not give each option one marker")
    return positions


class MaskFamily(DecisionFamily):
    """A bidirectional model that outputs one score for each question type at each mask token."""

    requirements = ModelRequirements(OutputKind.EMBEDDINGS, requires_single_pass=True)

    def __init__(self, model: ModelFile, context: int | None, processor: MultimodalProcessor | None = None) -> None:
        super().__init__(model, context, processor)
        if not model.tokenizer.mask:
            raise ModelError("the file's vocabulary has no mask token")

    def _create_mask_task(
        self,
        template_context: TemplateContext,
        template_question: TemplateQuestion,
        tokens: Tokens,
        truncated_token_counts: dict[str, int],
    ) -> ScoringTask:
        score_indices = (_SCORE_INDEX_BY_TYPE[template_question.type],)
        outputs = tuple(
            OutputSpec(position, score_indices)
            for position in find_marker_positions(tokens, self._tokenizer.mask, template_question)
        )

        def read_probabilities(scores: PromptScores) -> list[list[float]]:
            return [
                self._compute_probabilities(template_context, template_question, np.concatenate(scores[0]).tolist())
            ]

        return ScoringTask(
            [Prompt(tokens, outputs, media=locate_media(tokens, template_context.media.chunks))],
            read_probabilities,
            0,
            len(tokens),
            truncated_token_counts,
        )
