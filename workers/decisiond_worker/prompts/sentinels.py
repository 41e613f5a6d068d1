"""Sentinel strings that mark positions in a rendered prompt. They are random, so client text cannot contain them."""

import secrets

_NONCE = secrets.token_hex(8)

STATE, QUESTION, OPTION, MEDIA, SEPARATOR = (
    f"{_NONCE}{name}" for name in ("state", "question", "option", "media", "sep")
)


def split_sentinel(segment: str) -> tuple[str | None, str]:
    """Return the sentinel that `segment` starts with, or None, and the remaining text."""
    sentinel = next(filter(segment.startswith, (STATE, QUESTION, OPTION)), None)
    return sentinel, segment.removeprefix(sentinel or "")
