"""Pydantic's complaints in an operator's words. Values are never repeated, since any of them may be an API key."""

import re
from difflib import get_close_matches

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from decisiond.config.document import Document, Location, Mistake
from decisiond.config.schema import (
    AnswerCacheConfig,
    Budget,
    Config,
    Escalation,
    HostedConfig,
    KnownAnswer,
    ModelConfig,
    QueueConfig,
    RouteConfig,
    Sample,
    StoreConfig,
    TenantConfig,
)
from decisiond.questions import Noul

_MAPPING = "not a mapping; write indented `key: value` lines under it"
_QUESTION_TYPE = "the question's type is missing or unknown; write `type:` noul, choice or score"
_BY_TYPE = {
    "model_type": _MAPPING,
    "model_attributes_type": _MAPPING,
    "dict_type": _MAPPING,
    "list_type": "not a list; write it as [first, second]",
    "too_short": "empty; give at least one entry",
    "content_type": "not text, a mapping or a list; put it in quotes",
    "union_tag_invalid": _QUESTION_TYPE,
    "union_tag_not_found": _QUESTION_TYPE,
}
_BY_KIND = {
    "int": "not a whole number; write one in digits",
    "float": "not a number; write one in digits, with no unit",
    "bool": "not a boolean; write true or false",
    "byte": "not a size; write one such as 512MiB or 24GiB",
    "date": "not a date; write it as 2026-01-31",
    "string": "not text; write a value, in quotes if need be",
}


def explain(error: ErrorDetails, document: Document) -> Mistake:
    location, kind = error["loc"], error["type"]
    if kind == "extra_forbidden":
        line = document.mistake_at(location, "").line
        return Mistake(line, document.mistake_at(location[:-1], _unknown_key(location, document)).message)
    if kind == "missing":
        return document.mistake_at(location[:-1], f"{location[-1]!r} is missing; add it")
    if kind == "value_error":
        return document.mistake_at(location, str(error["ctx"]["error"]))
    general = "not allowed; " + error["msg"].replace("Input should be", "it must be")
    return document.mistake_at(location, _BY_TYPE.get(kind) or _BY_KIND.get(kind.partition("_")[0], general))


def _unknown_key(location: Location, document: Document) -> str:
    key, known = str(location[-1]), list(_section_at(location[:-1], document).model_fields)
    # With no space after its colon, `api_key_env:SECRET` is all one key.
    shown = f" {key!r}" if re.fullmatch(r"[A-Za-z_ -]{1,20}", key) else ""
    close = get_close_matches(key, known, n=1)
    remedy = f"did you mean {close[0]!r}?" if close else f"the keys here are {', '.join(known)}"
    return f"unknown key{shown}; {remedy}"


def _section_at(location: Location, document: Document) -> type[BaseModel]:
    match location:
        case ("tenants", _):
            return TenantConfig
        case ("tenants", _, "budget"):
            return Budget
        case ("routes", _):
            return RouteConfig
        case ("routes", _, part):
            return Escalation if part == "escalate" else Sample
        case ("answer_cache",):
            return AnswerCacheConfig
        case ("store",):
            return StoreConfig
        case ("models", _):
            return HostedConfig if (*location, "provider") in document.lines else ModelConfig
        case ("models", _, "queue"):
            return QueueConfig
        case ("models", _, "known_answers", _):
            return KnownAnswer
        case (*_, "question", _):
            # Every type of question has the same keys.
            return Noul
    return Config
