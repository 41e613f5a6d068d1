"""Finds a CSV's delimiter and header from its first lines. Where there are two readings it asks. No I/O."""

import csv
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"\s*[+-]?\d[\d.,]*\s*")
_REGULAR_SHARE = 0.9
_MOST_TITLE_CELLS = 2
_SAY_WHICH = "say which row is the header with --header-row, and what parts the cells with --delimiter"


class UnclearLayout(Exception):
    pass


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header_row: int
    names: Mapping[int, str]
    """By position. A column with neither a name nor values is left out."""


class _Record(NamedTuple):
    number: int
    cells: list[str]
    filled: list[int]


@dataclass(frozen=True)
class _Reading:
    delimiter: str
    records: list[_Record]
    header: _Record

    @property
    def agreeing(self) -> int:
        return sum(len(record.cells) == len(self.header.cells) for record in self.records)

    @property
    def titles(self) -> list[_Record]:
        return [record for record in self.records if record.number < self.header.number]

    @property
    def body(self) -> list[_Record]:
        return [record for record in self.records if record.number > self.header.number]

    @property
    def is_table(self) -> bool:
        """Otherwise the delimiter is only punctuation in some rows of a single column."""
        divided = sum(len(record.cells) > 1 for record in self.records)
        return len(self.header.cells) > 1 and (not self.titles or 2 * divided >= len(self.records))


def filled_positions(cells: Sequence[str]) -> list[int]:
    return [position for position, cell in enumerate(cells) if cell.strip()]


def find_layout(lines: Sequence[str], delimiter: str | None, header_row: int | None) -> Layout:
    readings = [found for each in delimiter or _DELIMITERS if (found := _read(lines, each, header_row))]
    if not readings:
        raise UnclearLayout(f"row {header_row} is empty, so it is no header" if header_row else "it has no rows")
    tables = sorted((each for each in readings if each.is_table), key=lambda each: -each.agreeing)
    if len(tables) > 1 and tables[0].agreeing == tables[1].agreeing:
        both = f"{tables[0].delimiter!r} or by {tables[1].delimiter!r}"
        raise UnclearLayout(f"its cells may be parted by {both}; say which with --delimiter")
    reading = tables[0] if tables else readings[0]
    if not header_row:
        reading = reading if tables else _Reading(reading.delimiter, reading.records, reading.records[0])
        _require_plain_header(reading)
    return Layout(reading.delimiter, reading.header.number, _names(reading))


def _read(lines: Sequence[str], delimiter: str, header_row: int | None) -> _Reading | None:
    numbered = enumerate(csv.reader(lines, delimiter=delimiter), 1)
    records = [_Record(number, cells, filled) for number, cells in numbered if (filled := filled_positions(cells))]
    if header_row:
        header = next((record for record in records if record.number == header_row), None)
    else:
        header = next((record for record in records if len(record.filled) > 1), records[0] if records else None)
    return _Reading(delimiter, records, header) if header else None


def _require_plain_header(reading: _Reading) -> None:
    """Taking a header for a title would lose a row, and taking a title for a header would add one."""
    header, body = reading.header, reading.body
    if reading.titles:
        looks_like_data = any(_NUMBER.fullmatch(cell) or (cell[:1] == " " and cell.strip()) for cell in header.cells)
        is_regular = sum(len(record.cells) == len(header.cells) for record in body) >= _REGULAR_SHARE * len(body)
        is_aside = any(title.filled[0] > header.filled[0] for title in reading.titles)
        if looks_like_data or is_aside or not (body and is_regular):
            raise UnclearLayout(
                f"row {reading.titles[0].number} or row {header.number} may be the header; {_SAY_WHICH}"
            )
    is_set_apart = len(body) > 1 and body[0].number > header.number + 1 and body[1].number == body[0].number + 1
    is_as_short_as_a_title = not reading.titles and len(header.filled) <= _MOST_TITLE_CELLS
    could_be_header = bool(body) and not any(map(_NUMBER.fullmatch, body[0].cells))
    is_followed_by_wider = bool(body) and all(len(record.cells) > len(header.cells) for record in body[:2])
    if could_be_header and ((is_set_apart and is_as_short_as_a_title) or is_followed_by_wider):
        raise UnclearLayout(
            f"row {header.number} may be the header, or a title above row {body[0].number}; {_SAY_WHICH}"
        )


def _names(reading: _Reading) -> dict[int, str]:
    header, body = reading.header, reading.body
    names = {position: header.cells[position].strip() for position in header.filled}
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise UnclearLayout(f"the header in row {header.number} has two columns named {repeated[0]!r}; rename one")
    strays = [(record.number, at) for record in body for at in record.filled if at not in names]
    is_usual = 2 * len({number for number, _ in strays}) > len(body)
    for number, position in strays:
        if is_usual or position < len(header.cells):
            raise UnclearLayout(
                f"row {number} has a value in column {position + 1}, which has no name in row {header.number}; "
                f"name the column, put quotes round cells that hold {reading.delimiter!r}, or {_SAY_WHICH}"
            )
    return names
