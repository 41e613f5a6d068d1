"""What a job has come to so far, over all its runs."""

from collections.abc import Mapping
from typing import Any

import msgspec

from decisiond.commands.batch.rows import Row
from decisiond.commands.terminal import printable

_BAD_ROWS_LISTED = 20
_OUTCOMES_LISTED = 10


class Tally(msgspec.Struct):
    answered: int = 0
    bad: int = 0
    truncated: int = 0
    first_bad_rows: list[int] = []
    outcomes: dict[str, dict[str, int]] = {}
    """How often each outcome was the likeliest, by question."""
    input_tokens: int = 0
    computed_tokens: int = 0
    cost: float | None = None

    @property
    def rows(self) -> int:
        return self.answered + self.bad

    def add(self, row: Row) -> None:
        if row.response is None:
            self.bad += 1
            if len(self.first_bad_rows) < _BAD_ROWS_LISTED:
                self.first_bad_rows.append(row.number)
            return
        answers, usage = row.response["answers"], row.response["usage"]
        self.answered += 1
        self.truncated += any("x_truncated" in answer for answer in answers.values())
        self.input_tokens += usage["input_tokens"]
        self.computed_tokens += usage["computed_tokens"]
        if "cost" in usage:
            self.cost = (self.cost or 0) + usage["cost"]
        for id_, answer in answers.items():
            counts, outcome = self.outcomes.setdefault(id_, {}), _likeliest(answer)
            counts[outcome] = counts.get(outcome, 0) + 1

    def summary(self) -> str:
        lines = [f"Rows: {self.answered:,} answered, {self.bad:,} bad"]
        if self.bad:
            more = ", ..." if self.bad > len(self.first_bad_rows) else ""
            lines.append(f"Bad rows: {', '.join(map(str, self.first_bad_rows))}{more}")
        if self.truncated:
            lines.append(f"Rows cut to fit: {self.truncated:,}")
        for id_, counts in self.outcomes.items():
            commonest = sorted(counts.items(), key=lambda item: -item[1])
            shown = [f"{key} {count:,} ({count / self.answered:.0%})" for key, count in commonest[:_OUTCOMES_LISTED]]
            lines.append(f"  {id_}: {', '.join(shown)}{', ...' if len(commonest) > len(shown) else ''}")
        lines.append(f"Tokens: {self.input_tokens:,} input, {self.computed_tokens:,} computed")
        lines.append("Cost: no priced model took part" if self.cost is None else f"Cost: ${self.cost:.6f}")
        return "\n".join(map(printable, lines))


def _likeliest(answer: Mapping[str, Any]) -> str:
    match answer:
        case {"type": "noul", "noul": probability}:
            return "yes" if probability >= 0.5 else "no"
        case {"type": "choice", "choice": str(key)}:
            return key
        case {"type": "score", "probabilities": probabilities}:
            return f"level {max(probabilities, key=probabilities.get)}"
    return "answered"
