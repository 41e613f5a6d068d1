"""The input file, read a row at a time."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import file_digest
from itertools import chain, islice
from pathlib import Path

import jiter
import msgspec

from decisiond.commands.batch.csv_layout import Layout, UnclearLayout, filled_positions, find_layout
from decisiond.commands.batch.rows import Row, Value, is_jsonl
from decisiond.errors import StartupError
from decisiond.limits import MAX_BODY_BYTES

_SAMPLE_LINES = 200
_MOST_COLUMNS = 16_384
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n?', re.IGNORECASE)
_EMPTY_JSON = re.compile(rb'null|"(?: |\\[nrt])*"')
_json_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(frozen=True)
class Reading:
    """The options that decide what the rows and their states are."""

    columns: Sequence[str]
    encoding: str
    delimiter: str | None
    header_row: int | None


class Source:
    """Reads the whole file once at the start, so that a fault in it shows before anything is spent."""

    def __init__(self, path: Path, reading: Reading) -> None:
        if not path.is_file():
            raise StartupError(f"there is no file at {path}; the input is read twice, so it cannot be a pipe")
        self.path, self._reading = path, reading
        self._stamp = self._current_stamp()
        self.layout = None if is_jsonl(path) else self._find_layout()
        columns = dict.fromkeys(self.layout.names.values() if self.layout else ())
        self.row_count = 0
        for row in self.rows():
            self.row_count += 1
            if not self.layout:
                columns.update(dict.fromkeys(row.fields))
            if len(columns) > _MOST_COLUMNS:
                raise StartupError(f"{path} has more than {_MOST_COLUMNS} different columns; nest some in a field")
        self.columns = list(columns)
        if not self.row_count:
            raise StartupError(f"{path} has no rows{' below its header' if self.layout else ''}")
        if missing := [name for name in reading.columns if name not in columns]:
            raise StartupError(f"{path} has no column {missing[0]!r}; it has {', '.join(map(repr, columns))}")
        with path.open("rb") as file:
            self.digest = file_digest(file, "sha256").hexdigest()

    def rows(self) -> Iterator[Row]:
        return self._csv_rows(self.layout) if self.layout else self._json_rows()

    def require_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise StartupError(f"{self.path} changed while it was being read; work from a copy that nothing writes to")

    def _current_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _lines(self) -> Iterator[str]:
        remedy = (
            "save it as UTF-8 (Excel's `CSV UTF-8`), or name its encoding with --encoding, such as cp1252 or utf-16"
        )
        try:
            with self.path.open(encoding=self._reading.encoding) as file:
                for line in chain([file.readline().removeprefix("\ufeff")], file):
                    if "\0" in line:
                        raise StartupError(f"{self.path} has NUL bytes, as UTF-16 and workbooks do; {remedy}")
                    yield line
        except UnicodeError:
            raise StartupError(f"{self.path} is not text in {self._reading.encoding}; {remedy}") from None

    def _csv_lines(self) -> tuple[str | None, Iterator[str]]:
        """The delimiter that Excel's `sep=` line declares, and the lines after that one."""
        lines = self._lines()
        declared = _SEPARATOR_LINE.fullmatch(first := next(lines))
        return (declared[1], lines) if declared else (None, chain([first], lines))

    def _find_layout(self) -> Layout:
        csv.field_size_limit(MAX_BODY_BYTES)
        (declared, lines), header_row = self._csv_lines(), self._reading.header_row
        sample = list(islice(lines, _SAMPLE_LINES + (header_row or 0)))
        try:
            return find_layout(sample, self._reading.delimiter or declared, header_row)
        except (UnclearLayout, csv.Error) as error:
            raise StartupError(f"{self.path}: {error}") from None

    def _csv_rows(self, layout: Layout) -> Iterator[Row]:
        number = 0
        try:
            for number, cells in enumerate(
                csv.reader(self._csv_lines()[1], delimiter=layout.delimiter, strict=True), 1
            ):
                if number <= layout.header_row or not (filled := filled_positions(cells)):
                    continue
                fields = {name: cells[at] if at < len(cells) else "" for at, name in layout.names.items()}
                if stray := [at for at in filled if at not in layout.names]:
                    cause = f"column {stray[0] + 1} has a value but no name"
                    yield Row(number, fields, error=f"{cause}; put quotes round a cell that holds {layout.delimiter!r}")
                else:
                    yield self._row(number, fields)
        except csv.Error as error:
            # Where this row ends is unknown, and so is where every later one begins.
            raise StartupError(
                f"{self.path}: the quotes in row {number + 1} are not in pairs ({error}); "
                "close each quoted cell, and double the quotes inside it"
            ) from None

    def _json_rows(self) -> Iterator[Row]:
        for number, line in enumerate(self._lines(), 1):
            if not (text := line.strip().encode()):
                continue
            try:
                value = jiter.from_json(text, allow_inf_nan=False, catch_duplicate_keys=True)
                fields = _json_fields(text) if isinstance(value, dict) else {"state": msgspec.Raw(text)}
            except ValueError as error:
                yield Row(number, {}, error=f"the line is not valid JSON: {str(error).replace('line 1 ', '')}")
                continue
            is_bare = not (isinstance(value, dict) or self._reading.columns)
            yield Row(number, fields, text) if is_bare and not _is_empty(fields["state"]) else self._row(number, fields)

    def _row(self, number: int, fields: Mapping[str, Value]) -> Row:
        columns = self._reading.columns
        if missing := [name for name in columns if name not in fields]:
            return Row(number, fields, error=f"there is no field {missing[0]!r}")
        shown = {name: fields[name] for name in columns} if columns else fields
        if all(map(_is_empty, shown.values())):
            return Row(number, fields, error="there is nothing to show the model")
        return Row(number, fields, msgspec.json.encode(shown[columns[0]] if len(columns) == 1 else shown))


def _is_empty(value: Value) -> bool:
    return not value.strip() if isinstance(value, str) else bool(_EMPTY_JSON.fullmatch(memoryview(value)))
