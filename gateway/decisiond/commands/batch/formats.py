"""Settled rows as the output's text. No I/O."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import msgspec

from decisiond.commands.batch.rows import Row, is_jsonl
from decisiond.errors import StartupError
from decisiond.questions import AnyWireQuestion, HostedOnly

# Spreadsheets skip leading space, and some take the full-width signs for the plain ones.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r" *[+-]?(\d+([.,]\d+)*|[.,]\d+)([eE][+-]?\d+)?%? *", re.ASCII)
_NOTES = ("x_truncated", "x_model", "x_escalation_failed")


class Format(Protocol):
    header: str

    def lines(self, rows: Sequence[Row]) -> str: ...


def output_format(path: Path, columns: Sequence[str], questions: Mapping[str, AnyWireQuestion], prefix: str) -> Format:
    if is_jsonl(path):
        _require_distinct([*columns, prefix])
        return _JsonLines(prefix)
    return _Csv("\t" if path.suffix.lower() == ".tsv" else ",", columns, questions, prefix)


def without_formula(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


class _JsonLines:
    header = ""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def lines(self, rows: Sequence[Row]) -> str:
        objects = [
            {**row.fields, self._prefix: row.response or {"row": row.number, "error": row.error}} for row in rows
        ]
        return msgspec.json.Encoder().encode_lines(objects).decode()


class _Csv:
    def __init__(
        self, delimiter: str, columns: Sequence[str], questions: Mapping[str, AnyWireQuestion], prefix: str
    ) -> None:
        self._delimiter, self._columns = delimiter, columns
        added = [(f"{prefix}.{name}", path) for id_ in questions for name, path in _answer_columns(id_, questions[id_])]
        self._paths = [path for _, path in added]
        names = [*columns, *(name for name, _ in added), f"{prefix}_model", f"{prefix}_notes", f"{prefix}_error"]
        _require_distinct(names)
        self.header = self._text([names])

    def lines(self, rows: Sequence[Row]) -> str:
        return self._text([*map(row.fields.get, self._columns), *self._added_cells(row)] for row in rows)

    def _added_cells(self, row: Row) -> list[object]:
        if row.response is None:
            return [*[None] * len(self._paths), None, None, f"row {row.number}: {row.error}"]
        answers = row.response["answers"]
        notes = {f"{id_}.{note}": answer[note] for id_, answer in answers.items() for note in _NOTES if note in answer}
        return [*(_at(answers, path) for path in self._paths), row.response["model"], notes or None, None]

    def _text(self, records: Iterable[Sequence[object]]) -> str:
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter).writerows(map(_cell, record) for record in records)
        return text.getvalue()


def _answer_columns(id_: str, question: AnyWireQuestion) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each column's name, and the path to its value in the answers."""
    if isinstance(question, HostedOnly):
        yield id_, (id_,)
        return
    yield id_, (id_, question.type)
    if question.type != "noul":
        yield f"{id_}.confidence", (id_, "confidence")
        yield from ((f"{id_}.p.{key}", (id_, "probabilities", key)) for key in question.options())


def _at(value: Any, path: Sequence[str]) -> object:
    for key in path:
        value = value[key]
    return value


def _cell(value: object) -> str:
    if isinstance(value, msgspec.Raw):
        written = bytes(value).decode()
        value = msgspec.json.decode(written) if written.startswith('"') or written == "null" else written
    if value is None:
        return ""
    return without_formula(value if isinstance(value, str) else msgspec.json.encode(value).decode())


def _require_distinct(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise StartupError(
            f"the output would have two columns named {repeated[0]!r}; choose another --prefix, or rename the question"
        )
