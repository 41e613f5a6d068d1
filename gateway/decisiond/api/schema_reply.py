"""Filled forms as the response of `POST /v1/decision`."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal, NotRequired

from msgspec.json import decode
from typing_extensions import TypedDict

from decisiond.decisions import Decision
from decisiond_worker.protocol.types import OutputSchema, ScoredField, ScoredValue, StructuredOutput

Value = str | bool | int | float


class ClosedEntry(TypedDict):
    value: Value
    probability: float
    scored_nodes: int
    tree: bool
    probabilities: NotRequired[dict[str, float]]
    interval_p10_p90: NotRequired[list[float]]


class OpenEntry(TypedDict):
    value: str
    generated: Literal[True]
    tokens: int
    truncated: bool


class Result(TypedDict):
    decision: dict[str, Value]
    fields: dict[str, ClosedEntry | OpenEntry]
    usage: dict[str, int]
    x_model: NotRequired[str]
    x_escalation_failed: NotRequired[str]


class Reply(TypedDict):
    object: Literal["decision"]
    model: str
    created: int
    results: list[Result]
    usage: dict[str, int]
    timings: dict[str, float]


def reply_body(field_names: Sequence[str], form: OutputSchema, decisions: Sequence[Decision], seconds: float) -> Reply:
    answers = [decision.answers[0] for decision in decisions]
    filled = [answer.structured_output for answer in answers if answer.structured_output]
    results = [_result(field_names, form, each) for each in filled]
    for result, decision in zip(results, decisions, strict=True):
        if (model := decision.other_models.get(0, decision.model)) != decisions[0].model:
            result["x_model"] = model
        if reason := decision.failed_escalations.get(0):
            result["x_escalation_failed"] = reason
    sums = {name: sum(result["usage"][name] for result in results) for name in results[0]["usage"]}
    shared = max(answer.num_prefix_tokens for answer in answers)
    ran = [each for each, decision in zip(filled, decisions, strict=True) if decision.usage.computed_tokens]
    usage = {
        "prompt_tokens": shared + sums["context_tokens"],
        "cached_tokens": min([shared, *(each.num_cached_tokens for each in ran)]),
        **sums,
        "computed_tokens": sum(decision.usage.computed_tokens for decision in decisions),
    }
    timings = _timings(filled, usage, 1000 * seconds)
    return Reply(
        object="decision",
        model=decisions[0].model,
        created=int(time.time()),
        results=results,
        usage=usage,
        timings=timings,
    )


def _result(field_names: Sequence[str], form: OutputSchema, filled: StructuredOutput) -> Result:
    entries: dict[str, ClosedEntry | OpenEntry] = {
        field.name: _closed_entry(field, chosen)
        for field, chosen in zip(form.scored_fields, filled.scored_values, strict=True)
    }
    usage = {"context_tokens": filled.context_tokens, "scored_rows": filled.scored_tokens}
    if form.generated_field and (generated := filled.generated_text):
        entries[form.generated_field.name] = OpenEntry(
            value=generated.text, generated=True, tokens=generated.tokens, truncated=generated.is_truncated
        )
        usage["generated_tokens"] = generated.tokens
    fields = {name: entries[name] for name in field_names}
    return Result(decision={name: entry["value"] for name, entry in fields.items()}, fields=fields, usage=usage)


def _closed_entry(field: ScoredField, chosen: ScoredValue) -> ClosedEntry:
    entry = ClosedEntry(
        value=decode(field.values[chosen.index]),
        probability=chosen.probability,
        scored_nodes=chosen.scored_nodes,
        tree=not field.is_greedy,
    )
    if chosen.probabilities:
        names = (decode(value) if value.startswith('"') else value for value in field.values)
        entry["probabilities"] = dict(zip(names, chosen.probabilities, strict=True))
    if chosen.probabilities and field.is_numeric:
        cumulative = list(accumulate(chosen.probabilities))
        entry["interval_p10_p90"] = [decode(field.values[bisect_left(cumulative, share)]) for share in (0.1, 0.9)]
    return entry


def _timings(filled: Sequence[StructuredOutput], usage: dict[str, int], total_ms: float) -> dict[str, float]:
    """The stages share batches, so only the total is timed. It is divided by workers' time, and then by tokens."""
    open_s = sum(each.generation_seconds for each in filled if each.generated_text)
    generation_ms = total_ms * open_s / (open_s + sum(each.scoring_seconds for each in filled)) if open_s else 0.0
    prefilled = usage["prompt_tokens"] - usage["cached_tokens"]
    scoring_ms = (total_ms - generation_ms) * usage["scored_rows"] / max(usage["scored_rows"] + prefilled, 1)
    timings = {
        "prefill_ms": total_ms - generation_ms - scoring_ms,
        "scoring_ms": scoring_ms,
        **({"generation_ms": generation_ms} if filled[0].generated_text else {}),
        "total_ms": total_ms,
        "rounds": max(each.rounds for each in filled),
        "per_decision_ms": total_ms / len(filled),
    }
    return {name: round(value, 3) for name, value in timings.items()}
