"""The decisions of a route, as plain functions."""

from collections.abc import Sequence
from hashlib import blake2b

from msgspec.structs import replace

from decisiond import formulas
from decisiond.decisions import Decision, DecisionRequest
from decisiond.errors import BudgetSpent, CannotTake, DeadlineExceeded, GatewayError, Overloaded, Unavailable
from decisiond_worker.protocol.types import Answer, Question


def is_sampled(purpose: str, request: DecisionRequest, share: float) -> bool:
    """The same for one state on every replica and after a restart. Raising the share only adds states."""
    digest = blake2b(
        b"".join([purpose.encode(), request.state, *(item.digest for item in request.media)]), digest_size=8
    )
    return int.from_bytes(digest.digest()) < share * 2**64


def attempt_seconds(seconds_left: float, targets_left: int) -> float:
    """An even share, so that time is left for the last target. One that fails fast passes its share on."""
    return seconds_left / targets_left


def was_impatience(error: GatewayError, is_local: bool) -> bool:
    """Whether the target might have answered, had it not been told that there was an alternative."""
    return isinstance(error, DeadlineExceeded) or (is_local and isinstance(error, Overloaded | Unavailable))


def most_useful(errors: Sequence[GatewayError]) -> GatewayError:
    """When every target has failed: a reason to try again if there is one, and else what to change."""
    passing = [error for error in errors if not isinstance(error, CannotTake | BudgetSpent)]
    if passing or (passing := [error for error in errors if isinstance(error, BudgetSpent)]):
        return next((error for error in passing if error.retry_after_s is not None), passing[0])
    return CannotTake([fault for error in errors if isinstance(error, CannotTake) for fault in error.faults])


def unsure_questions(request: DecisionRequest, decision: Decision, below_confidence: float) -> list[int]:
    return [
        index
        for index, (question, answer) in enumerate(zip(request.questions, decision.answers, strict=True))
        if _confidence(question, answer) < below_confidence
    ]


def _confidence(question: Question, answer: Answer) -> float:
    """A form is as sure as its least sure field, and is asked again whole, since its open field depends on them all."""
    if question.output_schema and answer.structured_output:
        fields = zip(question.output_schema.scored_fields, answer.structured_output.scored_values, strict=True)
        peaks = ((max(chosen.probabilities, default=chosen.probability), len(field.values)) for field, chosen in fields)
        return min((formulas.above_chance(*peak) for peak in peaks), default=1.0)
    return formulas.confidence(question.type, answer.probabilities) if question.keys else 1.0


def with_escalated(first: Decision, indices: Sequence[int], second: Decision) -> Decision:
    better = dict(zip(indices, second.answers, strict=True))
    answers = [better.get(index, answer) for index, answer in enumerate(first.answers)]
    return replace(
        first, answers=answers, usage=first.usage + second.usage, other_models=dict.fromkeys(indices, second.model)
    )


def agreements(served: Decision, shadow: Decision) -> list[bool]:
    """For each question that had a choice, whether both models have the same winner."""
    pairs = zip(served.answers, shadow.answers, strict=True)
    return [one == other for ours, theirs in pairs for one, other in zip(_winners(ours), _winners(theirs), strict=True)]


def _winners(answer: Answer) -> list[int]:
    if answer.structured_output:
        return [chosen.index for chosen in answer.structured_output.scored_values]
    return [formulas.winner(answer.probabilities)] if len(answer.probabilities) > 1 else []
