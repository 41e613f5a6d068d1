"""What a provider's reply means: checked answers, or whose fault it is. No I/O."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from enum import StrEnum
from http import HTTPStatus
from typing import Annotated, Any

import msgspec

from decisiond.decisions import BYTES_PER_TOKEN, DecisionRequest, HostedAnswer, HostedQuestion, Usage
from decisiond_worker.protocol.types import Answer, Question

# TypeSafe rounds to two decimals, so each probability may be off by half of the last.
_ROUNDING, _LEAST_TOLERANCE, _MOST_TOLERANCE = 0.005, 0.03, 0.5
_TIE_BREAK = 1e-9
_SINGLE_PRECISION = 1e-6
_OVERLOADED_529 = 529
_RATE_HEADERS = [(f"x-ratelimit-remaining-{what}", f"x-ratelimit-reset-{what}") for what in ("requests", "tokens")]
_LONGEST_HOLD_S = 300.0
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|$)")
_UNIT_S = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}

Count = Annotated[int, msgspec.Meta(ge=0)]


class Outcome(StrEnum):
    OK = "ok"
    REFUSED = "refused"
    """It cannot take this request."""
    BLOCKED = "blocked"
    """Something in front of it, such as a firewall, turned this request away."""
    BAD_KEY = "bad_key"
    NO_CREDIT = "no_credit"
    OVERLOADED = "overloaded"
    OUTAGE = "outage"
    MALFORMED = "malformed"
    TIMEOUT = "timeout"


class Malformed(Exception):
    """Its message holds nothing of the reply."""


class Declined(Exception):
    """The model would not answer a question."""


class _Usage(msgspec.Struct):
    input_tokens: Count | None = None
    prompt_tokens: Count | None = None
    output_tokens: Count | None = None
    cost: Annotated[float, msgspec.Meta(ge=0, le=10**6)] | None = None


class _Reply(msgspec.Struct):
    answers: dict[str, dict[str, Any]]
    usage: _Usage | None = None


_decode_reply = msgspec.json.Decoder(_Reply, strict=False).decode


def read_reply(body: bytes, request: DecisionRequest, usd_per_token: float | None) -> tuple[list[Answer], Usage]:
    try:
        reply = _decode_reply(body)
    except msgspec.DecodeError, RecursionError, UnicodeDecodeError:
        raise Malformed("it is not a System One response") from None
    if not reply.answers.keys() >= set(request.question_ids):
        raise Malformed("an answer is missing")
    answers = [
        _answer(question, reply.answers[id_])
        for id_, question in zip(request.question_ids, request.questions, strict=True)
    ]
    usage = reply.usage or _Usage()
    tokens = request.text_size // BYTES_PER_TOKEN if usage.input_tokens is None else usage.input_tokens
    cost = usage.cost if usage.cost is not None or usd_per_token is None else tokens * usd_per_token
    return answers, Usage(tokens, usage.prompt_tokens or tokens, 0, usage.output_tokens or 0, cost)


def _answer(question: Question, fields: dict[str, Any]) -> Answer:
    if fields.get("type") == "refusal":
        raise Declined
    if isinstance(question, HostedQuestion):
        if not _answers_hosted(question, fields):
            raise Malformed("an answer is of another type than its question")
        return HostedAnswer((), 0, 0, fields=fields)
    if fields.get("type") != question.type:
        raise Malformed("an answer is of another type than its question")
    if question.type == "noul":
        yes = _probability(fields.get("noul"))
        probabilities = [yes if key == "true" else 1 - yes for key in question.keys]
    else:
        probabilities = _distribution(question, fields)
    cuts = fields.get("x_truncated")
    return Answer(tuple(probabilities), 0, 0, cuts if isinstance(cuts, dict) else {})


def _answers_hosted(question: HostedQuestion, fields: dict[str, Any]) -> bool:
    if question.kind != "multiple":
        return fields.get("type") == question.kind and len(fields) > 1
    options, chosen = msgspec.json.decode(question.descriptions[0]).get("criteria"), fields.get("choices")
    if fields.get("type") != "choice" or not isinstance(chosen, list):
        return False
    return not isinstance(options, dict) or all(isinstance(key, str) and key in options for key in chosen)


def _distribution(question: Question, fields: dict[str, Any]) -> list[float]:
    given = fields.get("probabilities")
    if not isinstance(given, dict) or given.keys() != set(question.keys):
        raise Malformed("an answer's probabilities are for other options")
    masses = [_probability(given[key]) for key in question.keys]
    total, peak = sum(masses), max(masses)
    if abs(total - 1) > min(max(_ROUNDING * len(masses), _LEAST_TOLERANCE), _MOST_TOLERANCE):
        raise Malformed("an answer's probabilities do not add up to 1")
    # Rounding can make a tie of a narrow win, and the provider knows who won.
    choice = fields.get("choice")
    if masses.count(peak) > 1 and choice in question.keys and masses[index := question.keys.index(choice)] == peak:
        masses[index] += _TIE_BREAK
        total += _TIE_BREAK
    return [mass / total for mass in masses]


def _probability(value: object) -> float:
    if not (type(value) is float or type(value) is int) or not 0 <= value <= 1 + _SINGLE_PRECISION:
        raise Malformed("a probability is not a number from 0 to 1")
    return min(float(value), 1.0)


def classify(status: int, body: bytes) -> tuple[Outcome, str]:
    """For a status other than 200. The text is the provider's own explanation, if it gave one."""
    message = _message(body)
    if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE, _OVERLOADED_529):
        return Outcome.OVERLOADED, ""
    if status == HTTPStatus.PAYMENT_REQUIRED:
        return Outcome.NO_CREDIT, ""
    if status == HTTPStatus.UNAUTHORIZED or (status == HTTPStatus.FORBIDDEN and b"authentication_error" in body):
        return Outcome.BAD_KEY, ""
    if status in (HTTPStatus.FORBIDDEN, HTTPStatus.BAD_REQUEST) and message is None:
        return Outcome.BLOCKED, ""
    refusals = (400, 403, 413, 415, 422, HTTPStatus.NOT_IMPLEMENTED)
    return (Outcome.REFUSED, message or "") if status in refusals else (Outcome.OUTAGE, "")


def _message(body: bytes) -> str | None:
    """None if the body is not JSON."""
    try:
        found = msgspec.json.decode(body)
    except msgspec.DecodeError, RecursionError, UnicodeDecodeError:
        return None
    while isinstance(found, dict | list) and found:
        keys = ("error", "detail", "message", "msg", "error_type")
        found = found[0] if isinstance(found, list) else next(filter(None, map(found.get, keys)), "")
    return found if isinstance(found, str) else ""


def hold_s(headers: Mapping[str, str], is_overloaded: bool) -> float:
    """How long the provider asks not to be called."""
    holds = [_duration_s(headers.get(reset, "")) for left, reset in _RATE_HEADERS if headers.get(left) == "0"]
    if is_overloaded and "retry-after-ms" in headers:
        holds.append(_duration_s(headers["retry-after-ms"]) / 1000)
    elif is_overloaded and "Retry-After" in headers:
        holds.append(_retry_after_s(headers["Retry-After"]))
    return min(max(holds, default=0.0), _LONGEST_HOLD_S)


def _duration_s(text: str) -> float:
    return math.fsum(float(number) * _UNIT_S[unit] for number, unit in _DURATION.findall(text[:32]))


def _retry_after_s(text: str) -> float:
    try:
        return (parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds()
    except ValueError, TypeError:
        return _duration_s(text)
