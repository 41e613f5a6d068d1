"""A row of the input, and what became of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from decisiond.errors import StartupError

# A CSV's cell, or a JSON value as it was written, so that no number is rounded on its way to the output.
Value = str | msgspec.Raw

_JSONL_SUFFIXES, _CSV_SUFFIXES = (".jsonl", ".ndjson"), (".csv", ".tsv", ".txt")


@dataclass(slots=True)
class Row:
    """It is settled once it has a response or an error."""

    number: int
    fields: Mapping[str, Value]
    state: bytes = b""
    response: dict[str, Any] | None = None
    error: str | None = None

    @property
    def is_settled(self) -> bool:
        return self.response is not None or self.error is not None


def is_jsonl(path: Path) -> bool:
    if path.suffix.lower() not in _JSONL_SUFFIXES + _CSV_SUFFIXES:
        raise StartupError(f"{path} must be CSV or JSON Lines, with a name that ends in .csv, .tsv or .jsonl")
    return path.suffix.lower() in _JSONL_SUFFIXES
