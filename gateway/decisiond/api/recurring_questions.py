"""Callers ask the same questions of state after state, so each set is checked and read once."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jiter
import msgspec
from pydantic import TypeAdapter, ValidationError

from decisiond.api.content import ContentReader
from decisiond.errors import InvalidRequest
from decisiond.questions import WireQuestions
from decisiond_worker.protocol.types import Question

_LARGEST_BYTES = 16 * 1024
_SETS_KEPT = 256
_checker: TypeAdapter[Any] = TypeAdapter(WireQuestions)


def recurring(tenant: str, questions: object) -> Mapping[str, Question] | None:
    """None if they must be read with their request: they are large, hold media, or have a fault to report."""
    text = msgspec.json.encode(questions)
    # A number too large for a double was read as infinity, which is written as null.
    if len(text) > _LARGEST_BYTES or (b"null" in text and jiter.from_json(text) != questions):
        return None
    return _read(tenant, text)


@lru_cache(_SETS_KEPT)
def _read(tenant: str, text: bytes) -> Mapping[str, Question] | None:
    reader = ContentReader({})
    try:
        written = _checker.validate_python(jiter.from_json(text), strict=True)
        _, questions = reader.read_content(None, written)
    except ValidationError, InvalidRequest:
        return None
    has_media = reader.media or any(question.speech for question in questions)
    return None if has_media else dict(zip(written, questions, strict=True))
