"""The scores that the engine returns for prompts, and their conversion to probabilities."""

import math
from collections.abc import Generator, Sequence

from decisiond_worker.errors import ModelError
from decisiond_worker.prompt import Prompt, Scores

type PromptScores = Sequence[Sequence[Scores]]
"""Indexed by prompt, and then by the prompt's outputs."""
type Rounds[Result] = Generator[Sequence[Prompt], PromptScores, Result]
"""A generator that yields prompts and is sent their scores, once for each round."""


def check_finite(score: float) -> None:
    """To check many scores, pass a reduction that propagates NaN, such as their sum."""
    if not math.isfinite(score):
        raise ModelError("the model gave scores that are not finite numbers")


def compute_softmax(logits: Sequence[float]) -> list[float]:
    """For the few logits of one question, plain floats are faster than numpy's per-call overhead."""
    check_finite(sum(logits))
    max_logit = max(logits)
    weights = [math.exp(logit - max_logit) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]
